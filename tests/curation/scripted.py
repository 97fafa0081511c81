"""Synthetic rows, and a scripted labeller for the mock endpoint."""

import json
import re

import datasets
import xxhash

from tests import tiny
from tests.generation import mock_endpoint as mock

KEY = "sk-not-a-real-key-0123456789"
STEPS = ("describe", "rewrite", "verify", "group")


def rows(count=6, images=3):
    return [
        {
            "id": f"q{index}",
            "images": [tiny.image(index % images)],
            "question": f"Q{index}?",
            "choices": ["red", "green"],
            "answer": "AB"[index % 2],
            "rationale": f"Raw {index}.",
        }
        for index in range(count)
    ]


def step_of(request):
    text = mock.last_text(request)
    cues = {"rewrite": "\nDraft:\n", "verify": "\nFaithfulness: NUMBER", "group": "name of one task type"}
    return next((step for step, cue in cues.items() if cue in text), "describe")


def field(request, heading):
    match = re.search(rf"^{heading}:\n> (.*)", mock.last_text(request), re.MULTILINE)
    return match and match[1]


def name_of(request):
    """As in "verify Q3?"."""
    return f"{step_of(request)} {field(request, 'Question') or ''}".strip()


def scores(*values):
    return "Faithfulness: {}\nRelevance: {}\nCompleteness: {}".format(*values * (3 // len(values)))


def script(exceptions=None):
    """Valid replies, except for the calls that `exceptions` names."""

    def respond(request):
        question, images = field(request, "Question") or "", mock.parts(request, "image_url")
        replies = {
            "describe": f"Blocks {xxhash.xxh32_hexdigest(json.dumps(images).encode())}.",
            "rewrite": f"I see colours in {question}\nAnswer: {field(request, 'Expected answer')}",
            "verify": scores(0.9),
            "group": "OCR" if question in ("Q0?", "Q3?") else "external knowledge",
        }
        reply = (exceptions or {}).get(name_of(request), replies[step_of(request)])
        return mock.completion(reply, prompt_tokens=10 + 50 * len(images)) if isinstance(reply, str) else reply

    return respond


def kept(folder):
    """The output's rows by id, as `datasets` reads the folder."""
    cache = folder.parent / "datasets-cache"
    return {row["id"]: row for row in datasets.load_dataset(str(folder), split="train", cache_dir=str(cache))}


def listed(folder, name):
    lines = (folder / f"{name}.jsonl").read_text(encoding="utf-8").split("\n")[:-1]
    return {row["id"]: row for row in map(json.loads, lines)}
