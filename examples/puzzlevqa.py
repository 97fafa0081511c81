"""
Write PuzzleVQA as records for `vilamr train` and `vilamr eval`, with no image on both sides.

    python examples/puzzlevqa.py PATH/TO/PuzzleVQA/data --output puzzles
"""

import argparse
import hashlib
import json
from pathlib import Path

TEST_SHARE = 0.3
VALIDATION_EVERY = 5


def read_puzzles(folder: Path) -> tuple[list[dict], list[dict]]:
    """Training and test puzzles. Many rows repeat an image, so each distinct image is kept once, on one side."""
    train, test, seen = [], [], set()
    for file in sorted(folder.glob("*.json")):
        family = []
        for line in file.read_text().splitlines():
            puzzle = json.loads(line)
            image = (folder / puzzle["image"]).resolve()
            if (content := hashlib.sha256(image.read_bytes()).digest()) not in seen:
                seen.add(content)
                family.append(puzzle | {"image": image, "family": file.stem})
        test += family[: int(TEST_SHARE * len(family))]
        train += family[int(TEST_SHARE * len(family)) :]
    if not train:
        raise SystemExit(f"'{folder}' holds no PuzzleVQA files, such as color_grid.json.")
    return train, test


def hold_out_validation(train: list[dict]) -> tuple[list[dict], list[dict]]:
    """Settings are chosen on a part of the training images, so that the test set has no say in them."""
    rest = list(train)
    del rest[VALIDATION_EVERY - 1 :: VALIDATION_EVERY]
    return rest, train[VALIDATION_EVERY - 1 :: VALIDATION_EVERY]


def as_question(puzzle: dict) -> dict:
    options = [str(option) for option in puzzle["options"]]
    return {
        "images": [puzzle["image"]],
        "question": puzzle["question"],
        "choices": options,
        "answer": "ABCD"[options.index(str(puzzle["answer"]))],
        "tags": {"family": puzzle["family"]},
    }


def as_training_rows(puzzles: list[dict]) -> list[dict]:
    """Each puzzle teaches understanding through its caption, and reasoning from that caption to the answer."""
    describe = "Describe the image."
    rows = []
    for puzzle in puzzles:
        caption, rationale = puzzle["caption"], f"{puzzle['caption']} {puzzle['deduction']}"
        rows.append({"images": [puzzle["image"]], "question": describe, "answer": caption, "pool": "understanding"})
        rows.append(as_question(puzzle) | {"rationale": rationale, "pool": "reasoning"})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with PuzzleVQA's .json files and its images")
    parser.add_argument("--output", type=Path, default="puzzles", help="a new or empty folder")
    parser.add_argument("--validation", action="store_true", help="hold out a fifth of the training images too")
    arguments = parser.parse_args()
    if any(arguments.output.glob("*")):
        raise SystemExit(f"'{arguments.output}' is not empty. Choose another --output.")

    train, test = read_puzzles(arguments.data)
    train, validation = hold_out_validation(train) if arguments.validation else (train, [])
    splits = {
        "train": as_training_rows(train),
        "validation": [as_question(puzzle) for puzzle in validation],
        "test": [as_question(puzzle) for puzzle in test],
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name, rows in splits.items():
        if rows:
            path = arguments.output / f"{name}.jsonl"
            path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
            print(f"{path}: {len(rows)} rows")


if __name__ == "__main__":
    main()
