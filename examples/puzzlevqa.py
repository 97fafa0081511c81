"""
Tune the default model on PuzzleVQA, and score it on images that it has not seen.

    python examples/puzzlevqa.py PATH/TO/PuzzleVQA/data --output outputs/puzzlevqa
"""

import argparse
import hashlib
import json
import math
import time
from pathlib import Path

from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor, PreTrainedModel, ProcessorMixin

import transformers_vilamr as vilamr
from transformers_vilamr.hardware import default_device, default_dtype

TEST_SHARE = 0.3


def read_puzzles(folder: Path) -> tuple[list[dict], list[dict]]:
    """Training and test puzzles. Many rows repeat an image, so each distinct image is kept once, on one side."""
    train, test, seen = [], [], set()
    for file in sorted(folder.glob("*.json")):
        family = []
        for line in file.read_text(encoding="utf-8").splitlines():
            puzzle = json.loads(line)
            image = folder / puzzle["image"]
            if (content := hashlib.sha256(image.read_bytes()).digest()) not in seen:
                seen.add(content)
                family.append(puzzle | {"image": image})
        test += family[: int(TEST_SHARE * len(family))]
        train += family[int(TEST_SHARE * len(family)) :]
    if not train:
        raise SystemExit(f"'{folder}' holds no PuzzleVQA files, such as color_grid.json.")
    return train, test


def as_question(puzzle: dict) -> dict:
    options = [str(option) for option in puzzle["options"]]
    answer = "ABCD"[options.index(str(puzzle["answer"]))]
    return {"images": [puzzle["image"]], "question": puzzle["question"], "choices": options, "answer": answer}


def as_training_rows(puzzles: list[dict]) -> list[dict]:
    """Each puzzle teaches understanding through its caption, and reasoning from that caption to the answer."""
    describe = "Describe the image."
    rows = []
    for puzzle in puzzles:
        caption, rationale = puzzle["caption"], f"{puzzle['caption']} {puzzle['deduction']}"
        rows.append({"images": [puzzle["image"]], "question": describe, "answer": caption, "pool": "understanding"})
        rows.append(as_question(puzzle) | {"rationale": rationale, "pool": "reasoning"})
    return rows


def report(title: str, model: PreTrainedModel, processor: ProcessorMixin, puzzles: list[dict], strategy: str) -> None:
    questions = [as_question(puzzle) for puzzle in puzzles]
    replies = vilamr.generate(model.to(default_device()), processor, questions, strategy, max_new_tokens=256)
    accuracy = sum(reply.choice == row["answer"] for reply, row in zip(replies, questions, strict=True)) / len(replies)
    margin = 1.96 * math.sqrt(accuracy * (1 - accuracy) / len(replies))
    unread = sum(reply.choice is None for reply in replies)
    print(f"{title}: {accuracy:.1%} ± {margin:.1%} on {len(replies)} unseen images ({unread} unreadable)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with PuzzleVQA's .json files and its images")
    parser.add_argument("--output", default="outputs/puzzlevqa")
    parser.add_argument("--model", help="tune this model, a ViLaMR or another VLM, in place of the default one")
    parser.add_argument("--round-size", type=int, default=400)
    arguments = parser.parse_args()
    start = time.monotonic()

    train, test = read_puzzles(arguments.data)
    dtype = default_dtype(default_device())
    if arguments.model:
        model = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=dtype)
        processor = AutoProcessor.from_pretrained(arguments.model)
        if getattr(processor.image_processor, "do_image_splitting", False):
            processor.image_processor.do_image_splitting = False  # A puzzle fits in one view.
    else:
        model, processor = vilamr.graft()
    print(f"Chance: {sum(1 / len(puzzle['options']) for puzzle in test) / len(test):.1%}")
    report("Before", model, processor, test, "direct")

    trainer = vilamr.ViLaMRTrainer(
        model,
        args=vilamr.ViLaMRTrainingConfig(
            output_dir=arguments.output,
            round_size=arguments.round_size,
            per_device_train_batch_size=4,
            learning_rate=6e-4,
        ),
        train_dataset=vilamr.load_examples(as_training_rows(train)),
        processing_class=processor,
        peft_config=LoraConfig(r=16, lora_alpha=32),
    )
    trainer.train()
    trainer.save_model()

    tuned = AutoModelForImageTextToText.from_pretrained(arguments.output, dtype=model.dtype)
    report("After", tuned, AutoProcessor.from_pretrained(arguments.output), test, "cot")
    print(f"Took {(time.monotonic() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
