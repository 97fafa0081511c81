"""
`ViLaMRTrainer` beside TRL's `SFTTrainer`: the same weights, rows, order, dtype and step size.

    python benchmarks/training.py [WORK ...] [--paper-shape]

The time runs from making the trainer to the end of `train`, so ours pays for its checks and its empty cache.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path

import datasets
import torch
import workloads
from measuring import Measurement, in_own_process, measured, print_setting
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer
from workloads import puzzlevqa

import transformers_vilamr as vilamr
from transformers_vilamr.chat.messages import to_training_messages
from transformers_vilamr.data.record import to_record
from transformers_vilamr.runtime.devices import default_device, has_fast_bfloat16


@dataclasses.dataclass
class Work:
    title: str
    model: str
    rows: list[dict]
    trains: str = "lora"  # Or "all", or "connector".
    step_size: int = 4
    round_size: int | None = None


def make_works(folder: Path, scale: int) -> dict[str, Work]:
    crops = workloads.photo_crops(24 * scale, folder)
    distinct = workloads.released_questions(crops, 1)
    # Three rounds of 20 rows see each of 16 images 3.75 times.
    puzzles = puzzlevqa.as_training_rows(workloads.puzzles(16 * scale))
    shared = workloads.released_questions(crops[: 8 * scale], 3)
    return {
        "rounds": Work("LoRA, three rounds of PuzzleVQA", "graft", puzzles, round_size=20 * scale),
        "shared": Work("LoRA, 600 tokens an image, three questions each", "assembled", shared, step_size=3),
        "distinct": Work("LoRA, one pass, every image different", "graft", distinct),
        "full": Work("Full fine-tuning", "graft", distinct[: 16 * scale], trains="all"),
        "stage1": Work("Stage I", "assembled", distinct[: 12 * scale], trains="connector"),
    }


def load(work: Work) -> tuple:
    model, processor = workloads.load(work.model)
    return model.float() if work.trains == "all" else model, processor


def common_settings(work: Work, folder: str, batch_size: int) -> dict:
    device = default_device()
    return {
        "output_dir": folder,
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": max(work.step_size // batch_size, 1),
        "num_train_epochs": 1,
        "learning_rate": 1e-4,
        "bf16": has_fast_bfloat16(device),
        "use_cpu": device.type == "cpu",
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def run_ours(work: Work, batch_size: int) -> Measurement:
    model, processor = load(work)
    with tempfile.TemporaryDirectory() as folder, measured() as measurement:
        args = vilamr.ViLaMRTrainingConfig(
            **common_settings(work, folder, batch_size),
            round_size=work.round_size,
            freeze_language_model=work.trains == "connector",
            feature_cache_dir=f"{folder}/features",
        )
        lora = LoraConfig(r=16, lora_alpha=32) if work.trains == "lora" else None
        trainer = vilamr.ViLaMRTrainer(
            model, args, train_dataset=work.rows, processing_class=processor, peft_config=lora
        )
        trainer.train()
    measurement.result = list(trainer.schedule.sampler)
    return measurement


def run_trl(work: Work, order: list[int], batch_size: int, checkpointing: bool, attention: str = "sdpa") -> Measurement:
    model, processor = load(work)
    model.set_attn_implementation({"text_config": attention})
    model.model.vision_tower.requires_grad_(False)
    model.model.conv_tower.requires_grad_(False)
    if work.trains == "connector":
        model.requires_grad_(False).model.connector.requires_grad_(True)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules=r".*language_model.*_proj", modules_to_save=["connector"])
    rows = datasets.Dataset.from_list([as_trl_row(work.rows[index]) for index in order])
    rows = rows.cast_column("images", datasets.List(datasets.Image()))
    with tempfile.TemporaryDirectory() as folder, measured() as measurement:
        args = SFTConfig(
            **common_settings(work, folder, batch_size),
            activation_checkpointing=checkpointing,
            train_sampling_strategy="sequential",
            max_length=None,
        )
        lora = lora if work.trains == "lora" else None
        SFTTrainer(model, args, train_dataset=rows, processing_class=processor, peft_config=lora).train()
    return measurement


def as_trl_row(row: dict) -> dict:
    record = to_record(row, 0)
    user, reply = (
        {"role": message["role"], "content": message["content"][-1]["text"]}
        for message in to_training_messages(record, vilamr.Prompts())
    )
    return {"images": record["images"], "prompt": [user], "completion": [reply]}


def compare(work: Work) -> str:
    """TRL gets its best batch size and attention, tried on the first steps. Ours gets no more than that memory."""
    sizes = [size for size in range(1, work.step_size + 1) if work.step_size % size == 0]
    ours = in_own_process(run_ours, work, work.step_size)
    order, trial_rows = ours.result, 2 * work.step_size
    trials = {size: in_own_process(run_trl, work, order[:trial_rows], size, False) for size in sizes}
    best = min((size for size in sizes if trials[size]), key=lambda size: trials[size].seconds)
    eager = in_own_process(run_trl, work, order[:trial_rows], best, False, "eager")
    attention = "eager" if eager and eager.seconds < trials[best].seconds else "sdpa"
    tuned = in_own_process(run_trl, work, order, best, False, attention)
    batch_size = work.step_size
    while ours.peak_gb > tuned.peak_gb and batch_size > best:
        batch_size = sizes[sizes.index(batch_size) - 1]
        ours = in_own_process(run_ours, work, batch_size)
    # Its time for a row does not depend on the number of rows.
    default_rows = order[: max(8, len(order) // 4 // 8 * 8)]
    default = in_own_process(run_trl, work, default_rows, 8, True)

    def cell(measurement: Measurement, rows: int, batch: int) -> str:
        return f"{measurement.seconds / rows:.3f} s, {measurement.peak_gb:.1f} GB, batch {batch}"

    ratios = tuned.seconds / ours.seconds, default.seconds / len(default_rows) * len(order) / ours.seconds
    cells = cell(ours, len(order), batch_size), cell(tuned, len(order), best), cell(default, len(default_rows), 8)
    return f"| {work.title} | {len(order)} | {' | '.join(cells)} | {ratios[0]:.2f}x | {ratios[1]:.2f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", help="rounds, shared, distinct, full or stage1; by default all")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of rows")
    parser.add_argument("--paper-shape", action="store_true", help="the 13B model with random weights, on a GPU")
    arguments = parser.parse_args()
    if arguments.paper_shape and not torch.cuda.is_available():
        parser.error("--paper-shape needs a GPU of 80 GB")
    print_setting()
    print("| Work | Rows | Ours, a row | Tuned TRL | Default TRL | Against tuned | Against default |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        works = make_works(Path(folder), arguments.scale)
        for name in arguments.works or works:
            model = workloads.PAPER_SHAPE if arguments.paper_shape else works[name].model
            print(compare(dataclasses.replace(works[name], model=model)), flush=True)


if __name__ == "__main__":
    main()
