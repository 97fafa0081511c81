"""The inputs of the sweep, which are unlike those of the other benchmarks. Each is made on first use."""

import csv
import dataclasses
import functools
import json
import multiprocessing
import os
import random
import socket
import sys
from pathlib import Path
from typing import NamedTuple

import curation
import workloads

import transformers_vilamr as vilamr
from transformers_vilamr.constants import DEFAULT_CONV_TOWER, DEFAULT_DONOR

sys.path.append(str(Path(__file__).parents[1]))
from tests import tiny


class Shape(NamedTuple):
    rows: int
    images: int
    size: tuple[int, int]
    suffix: str


SHAPES = {
    "small": Shape(8, 4, (800, 600), "webp"),
    "medium": Shape(192, 96, (800, 600), "webp"),
    "large": Shape(20_000, 1000, (96, 72), "webp"),
    "photos": Shape(24, 12, (4000, 3000), "rotated.jpg"),
}
INPUTS = [*SHAPES, "tiny", "real"]
CALL_SECONDS, CONCURRENCY = 0.2, 64

_CHOICES = ["grün", "青い", "красный", "1.250 €"]
_REASON = "Das Schild links zeigt den Preis; 右の看板は色を示す. "
_ENDINGS = ["Answer: {}", "So the answer is ({}).", "**{}**", "Ich wähle {}, glaube ich."]


@dataclasses.dataclass
class Sheet:
    """A CSV file of questions in several scripts, with what is in it."""

    path: Path
    rows: list[dict]
    images: list[Path]

    def replies(self, seed: int) -> list[str]:
        """One in a hundred repeats itself up to a token limit, as small models do."""
        generator = random.Random(seed)
        return [
            _REASON * (100 if index % 100 == 99 else 4) + generator.choice(_ENDINGS).format(generator.choice("AABC"))
            for index in range(len(self.rows))
        ]

    def write_predictions(self, seed: int, folder: Path) -> Path:
        lines = (json.dumps({"id": f"q{index}", "text": text}) for index, text in enumerate(self.replies(seed)))
        (path := folder / f"predictions-{seed}.jsonl").write_text("\n".join(lines))
        return path


class Parts(NamedTuple):
    donor: str
    language_model: str
    vision_tower: str
    conv_tower: str


class Inputs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._made_sheet, self.parts, self.model = map(functools.cache, (self._sheet, self._parts, self._model))

    def sheet(self, size: str) -> Sheet:
        """Random bytes after the end of each image make it unlike all others, also those of earlier jobs."""
        sheet = self._made_sheet(size)
        for path in sheet.images:
            content = path.read_bytes()
            path.write_bytes(content + os.urandom(8) + content[-2:])
        return sheet

    def _sheet(self, size: str) -> Sheet:
        shape, folder = SHAPES[size], self.folder / size
        folder.mkdir()
        images = _write_images(shape, folder)
        rows = [
            {
                "id": f"q{index}",
                "images": [images[index % len(images)]],
                "question": f"Was zeigt Schild {index}? 何色ですか",
                "choices": _CHOICES,
                "answer": "A",
                "rationale": _REASON,
            }
            for index in range(shape.rows)
        ]
        with (folder / "quiz.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["id", "image", "question", *"ABCD", "answer", "rationale", "topic"])
            for index, row in enumerate(rows):
                cells = [row["id"], row["images"][0].name, row["question"], *_CHOICES, "A", _REASON]
                writer.writerow([*cells, f"Thema {index % 40}"])
        return Sheet(folder / "quiz.csv", rows, images)

    def _parts(self, size: str) -> Parts:
        if size == "real":
            return Parts(
                DEFAULT_DONOR, "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/dinov2-small", DEFAULT_CONV_TOWER
            )
        makers = (tiny.smolvlm, tiny.language_model, tiny.vision_tower, tiny.conv_tower)
        return Parts(*(make(self.folder / make.__name__) for make in makers))

    def _model(self, size: str) -> str:
        """The folder of a saved graft."""
        parts = self.parts(size)
        return tiny.save(self.folder / f"{size}-graft", *vilamr.graft(parts.donor, parts.conv_tower))

    @functools.cached_property
    def endpoint_url(self) -> str:
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        multiprocessing.Process(target=curation.serve, args=(listener, CALL_SECONDS), daemon=True).start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}/v1"


def _write_images(shape: Shape, folder: Path) -> list[Path]:
    paths = [folder / f"{index}.{shape.suffix}" for index in range(shape.images)]
    for seed, path in enumerate(paths):
        workloads.made_up_photo(seed, shape.size).save(path, **curation.SAVED_WITH[shape.suffix])
    return paths
