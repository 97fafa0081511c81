"""
`generate` beside stock `model.generate` on left-padded batches of its best size: the same weights, prompts and dtype.

    python benchmarks/generation.py [WORKLOAD ...] [--model NAME | --paper-shape] [--dtype DTYPE] [--only-ours]

The default is random weights in the default model's shape, which needs no download. For Chain-of-Description, the
baseline describes each distinct image once, then answers in a second call.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import workloads
from measuring import Measurement, in_own_process, measured, print_setting
from transformers import PreTrainedModel, ProcessorMixin

import transformers_vilamr as vilamr


@dataclasses.dataclass
class Workload:
    title: str
    rows: list[dict]
    strategy: str
    max_new_tokens: int = 16
    max_description_tokens: int = 192
    model: str = "default-shape"
    dtype: str = "bfloat16"


def make_workloads(folder: Path, squares: int) -> dict[str, Workload]:
    photos = workloads.photo_files(48, folder)
    one_each = workloads.questions(photos, 1)
    three_each = workloads.questions(workloads.photo_files(squares, folder, side=512), 3)
    title = f"CoD, {squares} images of 256 tokens, three questions each"
    return {
        "cod": Workload("CoD, 48 images, one question each", one_each, "cod"),
        "shared": Workload("CoD, 16 images, three questions each", workloads.questions(photos[:16], 3), "cod"),
        "cot": Workload("CoT, 128 replies", workloads.puzzles(128, folder)[1], "cot", max_new_tokens=96),
        "single": Workload("One CoD request", one_each[:1], "cod"),
        "direct": Workload("Direct answers, 16 images", one_each[:16], "direct"),
        "qwen3.5": Workload(f"Qwen3.5, {title}", three_each, "cod", model="qwen3.5-shape"),
        "gemma4": Workload(f"Gemma 4, {title}", three_each, "cod", model="gemma4-shape"),
    }


def run_ours(workload: Workload) -> Measurement:
    model, processor = workloads.load(workload.model, workload.dtype)
    our_replies(model, processor, warm_up(workload))
    with measured() as measurement:
        measurement.result = our_replies(model, processor, workload)
    return measurement


def run_stock(workload: Workload, batch_size: int) -> Measurement:
    model, processor = workloads.load(workload.model, workload.dtype)
    stock_replies(model, processor, warm_up(workload), batch_size)
    with measured() as measurement:
        measurement.result = stock_replies(model, processor, workload, batch_size)
    return measurement


def warm_up(workload: Workload) -> Workload:
    """A short run that loads the kernels, which a process pays for only once."""
    return dataclasses.replace(workload, rows=workload.rows[-1:], strategy="direct", max_new_tokens=2)


def our_replies(model: PreTrainedModel, processor: ProcessorMixin, workload: Workload) -> int:
    """Returns the number of generated tokens."""
    limits = {"max_new_tokens": workload.max_new_tokens, "max_description_tokens": workload.max_description_tokens}
    replies = vilamr.generate(model, processor, workload.rows, workload.strategy, thinking=False, **limits)
    by_image = {row["images"][0]: reply.description_tokens for row, reply in zip(workload.rows, replies, strict=True)}
    return sum(reply.new_tokens for reply in replies) + sum(by_image.values())


def stock_replies(model: PreTrainedModel, processor: ProcessorMixin, workload: Workload, batch_size: int) -> int:
    """Returns the number of generated tokens."""
    counts: list[int] = []

    def complete(chats: list[list[dict]], max_new_tokens: int) -> list[str]:
        texts = []
        for start in range(0, len(chats), batch_size):
            inputs = processor.apply_chat_template(
                chats[start : start + batch_size],
                add_generation_prompt=True,
                enable_thinking=False,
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

    images = [row["images"][0] for row in workload.rows]
    questions = [workloads.question_text(row, reason=workload.strategy == "cot") for row in workload.rows]
    if workload.strategy == "cod":
        requests = {image: [message("user", vilamr.Prompts().describe_image, image)] for image in images}
        descriptions = complete(list(requests.values()), workload.max_description_tokens)
        for request, description in zip(requests.values(), descriptions, strict=True):
            request.append(message("assistant", description))
        chats = [[*requests[image], message("user", text)] for image, text in zip(images, questions, strict=True)]
    else:
        chats = [[message("user", text, image)] for image, text in zip(images, questions, strict=True)]
    complete(chats, workload.max_new_tokens)
    return sum(counts)


def message(role: str, text: str, *images: Path) -> dict:
    parts = [{"type": "image", "image": str(image)} for image in images]
    return {"role": role, "content": [*parts, {"type": "text", "text": text}]}


def cell(measurement: Measurement | None) -> str:
    if measurement is None:
        return "out of memory"
    return f"{measurement.seconds:.2f} s, {measurement.peak_gb:.1f} GB, {measurement.result:,} tokens"


def compare(workload: Workload, batch_sizes: list[int]) -> list[str]:
    ours = in_own_process(run_ours, workload)
    sizes = sorted({min(size, len(workload.rows)) for size in batch_sizes})
    trials = {size: trial for size in sizes if (trial := in_own_process(run_stock, workload, size))}
    if not trials:
        return [cell(ours), cell(None), ""]
    best = min(trials, key=lambda size: trials[size].seconds)
    ratio = f"{trials[best].seconds / ours.seconds:.2f}x" if ours else ""
    return [cell(ours), f"{cell(trials[best])}, batch {best}", ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = ["cod", "shared", "cot", "single", "direct", "qwen3.5", "gemma4"]
    parser.add_argument("workloads", nargs="*", choices=names, help="or all")
    parser.add_argument("--images", type=int, default=6, help="for the workloads qwen3.5 and gemma4")
    workloads.add_model_arguments(parser)
    parser.add_argument("--tuned", help="a tuned model's folder for the CoT workload, whose replies end by themselves")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 64], help="for the baseline to try")
    arguments = parser.parse_args()
    print_setting()
    columns = ["Ours"] * arguments.repeats if arguments.only_ours else ["Ours", "Stock", "Ratio"]
    print(f"| Workload | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    with tempfile.TemporaryDirectory() as folder:
        by_name = make_workloads(Path(folder), arguments.images)
        for name in arguments.workloads or by_name:
            workload = by_name[name]
            workload.dtype, workload.model = arguments.dtype, arguments.model or workload.model
            if name == "cot" and arguments.tuned:
                workload.model, workload.max_new_tokens = arguments.tuned, 256
            if arguments.only_ours:
                cells = [cell(in_own_process(run_ours, workload)) for _ in columns]
            else:
                cells = compare(workload, arguments.batch_sizes)
            print(f"| {workload.title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
