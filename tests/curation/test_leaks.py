import io
import json

import pytest
from PIL import Image, ImageDraw, ImageFont

import transformers_vilamr as vilamr
from tests import tiny
from tests.curation.scripted import kept, listed, rows
from transformers_vilamr.curation import leaks


def table(number="38", color="orange", size=16):
    """A synthetic table."""
    image = Image.new("RGB", (320, 240), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((20, 20, 300, 60), fill=color)
    draw.text((40, 100), f"apples {number}\npears 12", fill="black", font=ImageFont.load_default(size))
    return image


def jpeg(image, quality=75):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def overlaps(out, examples, benchmark):
    vilamr.curate(None, None, examples, out, steps=[], leak_check={"bench": benchmark})
    found = listed(out, "leaks")
    assert {name for name, leak in found.items() if leak["removed"]} == listed(out, "dropped").keys()
    return {name: (leak["shares"], leak["removed"]) for name, leak in found.items()}


REMOVED, REPORTED = ("image and question", True), ("image", False)
LOOKALIKE = ("question, with a similar image", False)


def test_copies_are_removed_and_lookalikes_are_not(out):
    question = "How many apples, if x+1 = 1.5?"
    cases = {
        "copy": ([table()], question, REMOVED),
        "jpeg": ([jpeg(table())], question, REMOVED),
        "half": ([table().resize((160, 120))], question, REMOVED),
        "larger jpeg": ([jpeg(table().resize((400, 300)), 90)], question, REMOVED),
        "retyped": ([table()], "how many  apples if x + 1 = 1.5", REMOVED),
        "chat": ([table()], f"Hint: count.\nQuestion: {question}\nA. 38\nB. 12\nAnswer with the letter.", REMOVED),
        "second image": ([tiny.image(), table()], question, REMOVED),
        "other question": ([jpeg(table())], "How many pears?", REPORTED),
        "other sign": ([table()], question.replace("+", "-"), REPORTED),
        "longer question": ([table()], f"{question} And pears?", REPORTED),
        "other digit": ([table("33")], question, LOOKALIKE),
        "other digit, half": ([table("33").resize((160, 120))], question, LOOKALIKE),
        "other color": ([table(color="blue")], question, None),
        "other image": ([tiny.image()], question, None),
        "no image": ([], question, None),
    }
    examples = [{"id": name, "images": images, "question": text} for name, (images, text, _) in cases.items()]
    found = overlaps(out, examples, [{"images": [table()], "question": question}])
    assert found == {name: expected for name, (*_, expected) in cases.items() if expected}


def test_all_images_or_else_all_text_must_match(out):
    pair = {"images": [tiny.image(0), tiny.image(1)], "question": "Which is larger?"}
    text = {"question": "Which is a mammal?", "choices": ["bat", "owl"]}
    examples = [
        pair | {"id": "pair"},
        pair | {"id": "half of it", "images": [tiny.image(0), tiny.image(2)]},
        text | {"id": "text", "choices": ["owl", "bat"]},
        text | {"id": "other options", "choices": ["cod", "cow"]},
    ]
    removed_text = ("question, without an image", True)
    assert overlaps(out, examples, [pair, text]) == {"pair": REMOVED, "half of it": REPORTED, "text": removed_text}
    assert overlaps(out, examples, [text]) == {"text": removed_text}


def test_a_leaked_row_costs_no_call_and_a_rerun_compares_nothing(run, server, out, monkeypatch):
    options = {"steps": "group", "leak_check": {"bench": rows(1)}}
    assert run(rows(4), **options).dropped_for == {"also in bench": 1}
    assert server.calls() == ["group Q1?", "group Q2?", "group Q3?"] and list(kept(out)) == ["q1", "q2", "q3"]
    assert "| bench: same image (reported only) | 1 |" in (out / "README.md").read_text()
    monkeypatch.delattr(leaks._Benchmark, "overlap")
    assert run(rows(4), **options).dropped == 1


def test_a_benchmark_without_its_images_is_refused(run, server):
    with pytest.raises(ValueError, match=r"needs the media of bench.*gone\.png"):
        run(leak_check={"bench": [{"images": ["gone.png"], "question": "Why?"}]})
    assert not server.requests


def test_real_puzzles_that_differ_in_one_color_are_told_apart(shared_data, out):
    folder = shared_data / "puzzlevqa"
    puzzles = [json.loads(line) for line in (folder / "polygon_sides_color.json").read_text().splitlines()[:40]]
    images = [Image.open(folder / puzzle["image"]).convert("RGB") for puzzle in puzzles]
    question = puzzles[0]["question"]
    benchmark = [{"images": [image], "question": question} for image in images[:20]]
    examples = [{"id": str(n), "images": [jpeg(image)], "question": question} for n, image in enumerate(images)]
    found = overlaps(out, examples, benchmark)
    copies = {str(number) for number, image in enumerate(images) if image in images[:20]}
    assert {name for name, overlap in found.items() if overlap == REMOVED} == copies
