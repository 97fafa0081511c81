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
QUESTION = "The bottom row mirrors the top row. What color is the missing shape?"


class Puzzle(NamedTuple):
    """Records about one image. The first question is the puzzle itself."""

    caption: dict
    questions: list[dict]


def draw_puzzles(count: int, seed: int = 0) -> list[Puzzle]:
    """Two rows of three shapes. The bottom one is the top one reversed, with one shape missing. No two are alike."""
    generator = random.Random(seed)
    layouts = list(itertools.product(itertools.permutations(COLORS, 3), range(3), SHAPES))
    return [_puzzle(list(top), missing, shape, generator) for top, missing, shape in generator.sample(layouts, count)]


def _puzzle(top: list[str], missing: int, shape: str, generator: random.Random) -> Puzzle:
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

    def ask(question: str, answer: str, deduction: str) -> dict:
        choices = [*top, generator.choice([color for color in COLORS if color not in top])]
        generator.shuffle(choices)
        letter = "ABCD"[choices.index(answer)]
        rationale = f"{caption} {deduction} {answer}."
        return {"image": image, "question": question, "choices": choices, "answer": letter, "rationale": rationale}

    questions = [
        ask(QUESTION, top[2 - missing], "The bottom row lacks"),
        ask("What color is the top left shape?", top[0], "The top left shape is"),
        ask("What color is the top right shape?", top[2], "The top right shape is"),
    ]
    return Puzzle({"image": image, "question": "Name the colors.", "answer": caption}, questions)
