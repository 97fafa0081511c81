"""
`ViLaMRTrainer` beside TRL's `SFTTrainer`: the same weights, rows, order, dtype and step size.

    python benchmarks/training.py [WORKLOAD ...] [--model NAME | --paper-shape] [--dtype DTYPE] [--only-ours]

The default is random weights, which need no download. The time runs from making the trainer to the end of `train`, so
ours pays for its checks and its empty cache.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path
from typing import Literal

import datasets
import workloads
from measuring import DEVICE, Measurement, in_own_process, measured, print_setting
from peft import LoraConfig
from transformers import PreTrainedModel, ProcessorMixin
from trl import SFTConfig, SFTTrainer

import transformers_vilamr as vilamr
from transformers_vilamr.registration import GRAFT_LORA_TARGETS

TRL_DEFAULT_BATCH_SIZE = 8


@dataclasses.dataclass
class Workload:
    title: str
    model: str
    rows: list[dict]
    trains: Literal["lora", "all", "connector"] = "lora"
    step_size: int = 4
    round_size: int | None = None
    dtype: str = "bfloat16"


def make_workloads(folder: Path, scale: int) -> dict[str, Workload]:
    photos = workloads.photo_files(24 * scale, folder)
    distinct, shared = workloads.questions(photos, 1), workloads.questions(photos[: 8 * scale], 3)
    # Three rounds of 20 rows see each of 16 images 3.75 times.
    captions, questions = workloads.puzzles(16 * scale, folder)
    pools = in_pools(captions, questions)
    # Three rounds of 4 rows see each of 4 images three times.
    squares = workloads.photo_files(4 * scale, folder, side=512)
    described = in_pools(workloads.descriptions(squares, 192), workloads.questions(squares, 1))
    title, sizes = "LoRA, three rounds, 256 tokens an image", {"step_size": 2, "round_size": 4 * scale}
    return {
        "rounds": Workload("LoRA, three rounds of puzzles", "default-shape", pools, round_size=20 * scale),
        "shared": Workload("LoRA, 600 tokens an image, three questions each", "assembled-shape", shared, step_size=3),
        "distinct": Workload("LoRA, one pass, every image different", "default-shape", distinct),
        "full": Workload("Full fine-tuning", "default-shape", distinct[: 16 * scale], trains="all"),
        "stage1": Workload("Stage I", "assembled-shape", distinct[: 12 * scale], trains="connector"),
        "qwen3.5": Workload(f"Qwen3.5, {title}", "qwen3.5-shape", described, **sizes),
        "gemma4": Workload(f"Gemma 4, {title}", "gemma4-shape", described, **sizes),
    }


def in_pools(captions: list[dict], questions: list[dict]) -> list[dict]:
    return [row | {"pool": "understanding"} for row in captions] + [row | {"pool": "reasoning"} for row in questions]


def load(workload: Workload) -> tuple[PreTrainedModel, ProcessorMixin]:
    """Weights that train are kept in float32, as mixed precision needs."""
    return workloads.load(workload.model, "float32" if workload.trains == "all" else workload.dtype)


def is_paper_form(model: PreTrainedModel) -> bool:
    return isinstance(model, vilamr.ViLaMRForConditionalGeneration)


def common_settings(workload: Workload, folder: str, batch_size: int) -> dict:
    return {
        "output_dir": folder,
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": max(workload.step_size // batch_size, 1),
        "num_train_epochs": 1,
        "learning_rate": 1e-4,
        "bf16": workload.dtype == "bfloat16",
        "fp16": workload.dtype == "float16",
        "use_cpu": DEVICE.type == "cpu",
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def run_ours(workload: Workload, batch_size: int) -> Measurement:
    """The result is the order in which the rows were trained."""
    model, processor = load(workload)
    with tempfile.TemporaryDirectory() as folder, measured() as measurement:
        args = vilamr.ViLaMRTrainingConfig(
            **common_settings(workload, folder, batch_size),
            round_size=workload.round_size,
            thinking=False,
            freeze_language_model=workload.trains == "connector",
            feature_cache_dir=f"{folder}/features",
        )
        targets = None if is_paper_form(model) else GRAFT_LORA_TARGETS
        lora = LoraConfig(r=16, lora_alpha=32, target_modules=targets) if workload.trains == "lora" else None
        trainer = vilamr.ViLaMRTrainer(
            model, args, train_dataset=workload.rows, processing_class=processor, peft_config=lora
        )
        trainer.train()
    measurement.result = list(trainer.schedule.sampler)
    return measurement


def run_trl(
    workload: Workload, order: list[int], batch_size: int, checkpointing: bool = False, attention: str = "sdpa"
) -> Measurement:
    """The result is `order`."""
    model, processor = load(workload)
    model.set_attn_implementation({"text_config": attention})
    model.get_encoder("image").requires_grad_(False)
    if hasattr(model.model, "conv_tower"):
        model.model.conv_tower.requires_grad_(False)
    if workload.trains == "connector":
        model.requires_grad_(False).model.connector.requires_grad_(True)
    targets = {"target_modules": r".*language_model.*_proj", "modules_to_save": ["connector"]}
    lora = LoraConfig(
        r=16, lora_alpha=32, **targets if is_paper_form(model) else {"target_modules": GRAFT_LORA_TARGETS}
    )
    rows = datasets.Dataset.from_list([as_trl_row(workload.rows[index]) for index in order])
    rows = rows.cast_column("images", datasets.List(datasets.Image()))
    with tempfile.TemporaryDirectory() as folder, measured() as measurement:
        args = SFTConfig(
            **common_settings(workload, folder, batch_size),
            activation_checkpointing=checkpointing,
            train_sampling_strategy="sequential",
            max_length=None,
        )
        lora = lora if workload.trains == "lora" else None
        SFTTrainer(model, args, train_dataset=rows, processing_class=processor, peft_config=lora).train()
    measurement.result = order
    return measurement


def as_trl_row(row: dict) -> dict:
    reply = row["answer"]
    if "rationale" in row:
        reply = row["rationale"] + vilamr.Prompts().answer_prefix + row["choices"]["ABCD".index(reply)]
    return {
        "images": [str(image) for image in row["images"]],
        "prompt": [{"role": "user", "content": workloads.question_text(row, reason=True)}],
        "completion": [{"role": "assistant", "content": reply}],
        "chat_template_kwargs": {"enable_thinking": False},
    }


def seconds_per_row(measurement: Measurement) -> float:
    return measurement.seconds / len(measurement.result)


def cell(measurement: Measurement | None, batch_size: int) -> str:
    if measurement is None:
        return "out of memory"
    return f"{seconds_per_row(measurement):.4f} s, {measurement.peak_gb:.1f} GB, batch {batch_size}"


def ratio(trl: Measurement | None, ours: Measurement) -> str:
    return f"{seconds_per_row(trl) / seconds_per_row(ours):.2f}x" if trl else ""


def tune_trl(workload: Workload, order: list[int], batch_sizes: list[int]) -> tuple[int, str]:
    """TRL's fastest batch size and attention, tried on the first two steps. One batch size alone is not tuned."""
    if len(batch_sizes) == 1:
        return batch_sizes[0], "sdpa"

    def seconds(batch_size: int, attention: str) -> float:
        trial = in_own_process(run_trl, workload, order[: 2 * workload.step_size], batch_size, False, attention)
        return trial.seconds if trial else float("inf")

    sdpa_seconds, best = min((seconds(size, "sdpa"), size) for size in batch_sizes)
    return best, "eager" if seconds(best, "eager") < sdpa_seconds else "sdpa"


def compare(workload: Workload, batch_sizes: list[int], with_default: bool) -> list[str]:
    """Ours takes the largest batch size at which it needs no more memory than tuned TRL."""
    larger_first = iter(sorted(batch_sizes, reverse=True))
    for our_size in larger_first:
        if ours := in_own_process(run_ours, workload, our_size):
            break
    else:
        return [cell(None, our_size), "", "", "", ""]
    order = ours.result
    trl_size, attention = tune_trl(workload, order, batch_sizes)
    tuned = in_own_process(run_trl, workload, order, trl_size, False, attention)
    while tuned and ours.peak_gb > tuned.peak_gb and our_size > trl_size:
        our_size = next(larger_first)
        ours = in_own_process(run_ours, workload, our_size)
    cells = [cell(ours, our_size), cell(tuned, trl_size)]
    if not with_default:
        return [*cells, "", ratio(tuned, ours), ""]
    # Default TRL is slow, so it is timed on about a quarter of the rows.
    default_rows = max(len(order) // 4 // TRL_DEFAULT_BATCH_SIZE, 1) * TRL_DEFAULT_BATCH_SIZE
    default = in_own_process(run_trl, workload, order[:default_rows], TRL_DEFAULT_BATCH_SIZE, True)
    return [*cells, cell(default, TRL_DEFAULT_BATCH_SIZE), ratio(tuned, ours), ratio(default, ours)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = ["rounds", "shared", "distinct", "full", "stage1", "qwen3.5", "gemma4"]
    parser.add_argument("workloads", nargs="*", choices=names, help="or all")
    workloads.add_model_arguments(parser)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of rows")
    parser.add_argument("--batch-size", type=int, help="rows a batch and a step for both sides, in place of a search")
    parser.add_argument("--only-tuned", action="store_true", help="do not time TRL's default settings")
    arguments = parser.parse_args()
    print_setting()
    columns = ["Ours, a row", "Tuned TRL", "Default TRL", "Against tuned", "Against default"]
    columns = columns[:1] * arguments.repeats if arguments.only_ours else columns
    print(f"| Workload | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    with tempfile.TemporaryDirectory() as folder:
        by_name = make_workloads(Path(folder), arguments.scale)
        for name in arguments.workloads or by_name:
            workload = by_name[name]
            workload.dtype, workload.model = arguments.dtype, arguments.model or workload.model
            step_size = workload.step_size = arguments.batch_size or workload.step_size
            if arguments.only_ours:
                cells = [cell(in_own_process(run_ours, workload, step_size), step_size) for _ in columns]
            else:
                divisors = [size for size in range(1, step_size + 1) if step_size % size == 0]
                cells = compare(workload, [step_size] if arguments.batch_size else divisors, not arguments.only_tuned)
            print(f"| {workload.title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
