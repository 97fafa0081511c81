"""
`generate` beside stock `model.generate` on left-padded batches of its best size: the same weights, prompts and dtype.

    python benchmarks/generation.py [WORK ...] [--model NAME] [--tuned FOLDER] [--paper-shape]

For Chain-of-Description, the stock side describes each distinct image once, then answers in a second call.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path
from unittest import mock

import torch
import workloads
from measuring import Measurement, in_own_process, measured, print_setting
from transformers import PreTrainedModel, ProcessorMixin
from workloads import puzzlevqa

import transformers_vilamr as vilamr
from transformers_vilamr.chat.messages import description_request, to_messages
from transformers_vilamr.data.record import to_record
from transformers_vilamr.generation.drafts import Drafter

DESCRIPTION_TOKENS = 192


@dataclasses.dataclass
class Work:
    title: str
    model: str
    rows: list[dict]
    strategy: str
    max_new_tokens: int = 16


def make_works(folder: Path, model: str, tuned: str) -> dict[str, Work]:
    crops = workloads.photo_crops(48, folder)
    one_each = workloads.released_questions(crops, 1)
    puzzles = [puzzlevqa.as_question(puzzle) for puzzle in workloads.puzzles(128, held_out=True)]
    return {
        "cod": Work("CoD, 48 images, one question each", model, one_each, "cod"),
        "shared": Work(
            "CoD, 16 images, three questions each", model, workloads.released_questions(crops[:16], 3), "cod"
        ),
        "cot": Work("CoT, 128 replies", tuned, puzzles, "cot", max_new_tokens=256),
        "single": Work("One CoD request", model, one_each[:1], "cod"),
        "direct": Work("Direct answers, 16 images", model, one_each[:16], "direct"),
    }


def load(work: Work) -> tuple[PreTrainedModel, ProcessorMixin]:
    """With the kernels warm, which a process pays for only once."""
    model, processor = workloads.load(work.model)
    warm_up = dataclasses.replace(work, rows=work.rows[-1:], strategy="direct", max_new_tokens=2)
    stock_replies(model, processor, warm_up, 1)
    vilamr.generate(model, processor, warm_up.rows, "direct", max_new_tokens=2)
    return model, processor


def run_ours(work: Work, drafts: bool) -> Measurement:
    model, processor = load(work)
    limits = {"max_new_tokens": work.max_new_tokens, "max_description_tokens": DESCRIPTION_TOKENS}
    no_drafts = {} if drafts else {"draft": lambda *_: iter(()), "learn": lambda *_, **__: None}
    with mock.patch.multiple(Drafter, __doc__=None, **no_drafts), measured() as measurement:
        replies = vilamr.generate(model, processor, work.rows, work.strategy, **limits)
    descriptions = {str(row["images"]): reply.description_tokens for row, reply in zip(work.rows, replies, strict=True)}
    measurement.result = sum(reply.new_tokens for reply in replies) + sum(descriptions.values())
    return measurement


def run_stock(work: Work, batch_size: int) -> Measurement:
    model, processor = load(work)
    with measured() as measurement:
        measurement.result = stock_replies(model, processor, work, batch_size)
    return measurement


def stock_replies(model: PreTrainedModel, processor: ProcessorMixin, work: Work, batch_size: int) -> int:
    """Returns the number of generated tokens."""
    counts: list[int] = []

    def complete(chats: list[list[dict]], max_new_tokens: int) -> list[str]:
        texts = []
        for start in range(0, len(chats), batch_size):
            inputs = processor.apply_chat_template(
                chats[start : start + batch_size],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs={"padding": True, "padding_side": "left"},
            ).to(model.device, model.dtype)
            output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
            new_tokens = output[:, inputs["input_ids"].shape[1] :]
            counts.append(int((new_tokens != model.generation_config.pad_token_id).sum()))
            texts += [text.strip() for text in processor.batch_decode(new_tokens, skip_special_tokens=True)]
        return texts

    prompts = vilamr.Prompts.from_processor(processor)
    records = [to_record(row, position) for position, row in enumerate(work.rows)]
    descriptions = {}
    if work.strategy == "cod":
        requests = {record["images"][0]: description_request(record, prompts) for record in records}
        descriptions = dict(zip(requests, complete(list(requests.values()), DESCRIPTION_TOKENS), strict=True))
    reason = work.strategy == "cot"
    chats = [
        to_messages(row, prompts, reason=reason, description=descriptions.get(row["images"][0])) for row in records
    ]
    complete(chats, work.max_new_tokens)
    return sum(counts)


def compare(work: Work, batch_sizes: list[int]) -> str:
    sizes = sorted({min(size, len(work.rows)) for size in batch_sizes})
    trials = {size: in_own_process(run_stock, work, size) for size in sizes}
    best = min((size for size in sizes if trials[size]), key=lambda size: trials[size].seconds)
    stock, ours, undrafted = trials[best], in_own_process(run_ours, work, True), in_own_process(run_ours, work, False)

    def cell(measurement: Measurement) -> str:
        return f"{measurement.seconds:.1f} s, {measurement.peak_gb:.1f} GB, {measurement.result:,} tokens"

    ratios = f"{stock.seconds / ours.seconds:.2f}x | {stock.seconds / undrafted.seconds:.2f}x"
    return f"| {work.title} | {cell(ours)} | {cell(stock)}, batch {best} | {ratios} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", help="cod, shared, cot, single or direct; by default all")
    parser.add_argument("--model", default="graft", help="graft, smolvlm, or a folder")
    parser.add_argument("--tuned", default="outputs/puzzlevqa", help="what recipes/puzzlevqa.yaml wrote")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 64], help="for the stock side to try")
    parser.add_argument("--paper-shape", action="store_true", help="the 13B model with random weights, on a GPU")
    arguments = parser.parse_args()
    if arguments.paper_shape and not torch.cuda.is_available():
        parser.error("--paper-shape needs a GPU of 80 GB")
    models = [workloads.PAPER_SHAPE] * 2 if arguments.paper_shape else [arguments.model, arguments.tuned]
    print_setting()
    print("| Work | Ours | Stock | Ratio | Without drafts |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        works = make_works(Path(folder), *models)
        for name in arguments.works or works:
            print(compare(works[name], arguments.batch_sizes), flush=True)


if __name__ == "__main__":
    main()
