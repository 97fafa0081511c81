"""Small visual puzzles that are drawn on the spot, with their captions and their reasoning."""

import itertools
import random
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

COLORS = {
    "red": "#e03131",
    "green": "#2f9e44",
    "blue": "#1c62d6",
    "yellow": "#ffd91a",
    "purple": "#9132c9",
    "orange": "#ff8c1a",
}
SHAPES = {"circle": 60, "square": 4, "triangle": 3}
CORNERS = {"top left": (140, 140), "top right": (372, 140), "bottom left": (140, 372), "bottom right": (372, 372)}
QUESTION = "The bottom row mirrors the top row. What color is the missing shape?"


class Drawing(NamedTuple):
    """Records about one image."""

    caption: dict
    questions: list[dict]


def draw_puzzles(count: int, seed: int = 0) -> list[Drawing]:
    """Two rows of three shapes. The bottom one is the top one reversed, with one shape missing. No two are alike."""
    generator = random.Random(seed)
    layouts = list(itertools.product(itertools.permutations(COLORS, 3), range(3), SHAPES))
    return [_puzzle(list(top), missing, shape, generator) for top, missing, shape in generator.sample(layouts, count)]


def _puzzle(top: list[str], missing: int, shape: str, generator: random.Random) -> Drawing:
    bottom = ["?" if column == missing else color for column, color in enumerate(reversed(top))]
    image = Image.new("RGB", (512, 512), "white")
    canvas = ImageDraw.Draw(image)
    for row, colors in enumerate([top, bottom]):
        for column, color in enumerate(colors):
            center = (96 + 160 * column, 160 + 192 * row)
            if color == "?":
                canvas.text(center, "?", fill="black", anchor="mm", font=ImageFont.load_default(96))
            else:
                canvas.regular_polygon((center, 64), SHAPES[shape], fill=COLORS[color])

    caption = f"The top row is {', '.join(top)}. The bottom row is {', '.join(bottom)}."
    answer = top[2 - missing]
    choices = [*top, generator.choice([color for color in COLORS if color not in top])]
    question = _question(QUESTION, choices, answer, f"{caption} The bottom row lacks {answer}.", generator)
    return Drawing({"image": image, "question": "Name the colors.", "answer": caption}, [question | {"image": image}])


def draw_scenes(count: int, seed: int = 0) -> list[Drawing]:
    """One shape of any size in a corner, with three questions about it. Easy enough for a connector that is new."""
    generator = random.Random(seed)
    return [_scene(generator) for _ in range(count)]


def _scene(generator: random.Random) -> Drawing:
    color, shape, corner = (generator.choice(list(names)) for names in (COLORS, SHAPES, CORNERS))
    center = [coordinate + generator.randint(-20, 20) for coordinate in CORNERS[corner]]
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).regular_polygon((*center, generator.randint(80, 120)), SHAPES[shape], fill=COLORS[color])

    caption = f"A {color} {shape} at the {corner}."
    asked = {
        "What color is it?": (COLORS, color),
        "What shape is it?": (SHAPES, shape),
        "Where is it?": (CORNERS, corner),
    }
    questions = [
        _question(question, list(names), answer, caption, generator) | {"image": image}
        for question, (names, answer) in asked.items()
    ]
    return Drawing({"image": image, "question": "Describe the image.", "answer": caption}, questions)


def _question(question: str, choices: list[str], answer: str, rationale: str, generator: random.Random) -> dict:
    generator.shuffle(choices)
    return {"question": question, "choices": choices, "answer": "ABCDEF"[choices.index(answer)], "rationale": rationale}
