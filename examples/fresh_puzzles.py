"""New puzzles of the kinds that PuzzleVQA has. Some are drawn so small that they turn on fine detail."""

import random
import re
from functools import partial
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

COLORS = {
    "blue": "#6fa8dc",
    "green": "#93c47d",
    "orange": "#f6b26b",
    "purple": "#8e7cc3",
    "red": "#e06666",
    "yellow": "#ffd966",
}
SIDES = {"triangle": 3, "square": 4, "pentagon": 5, "hexagon": 6}
MISSING, GREY = "?", "#eeeeee"
SIDE, OVERSAMPLING = 512, 3

Point = tuple[float, float]


class Canvas:
    """Draws large and then shrinks, since Pillow does not smooth edges."""

    def __init__(self) -> None:
        self.image = Image.new("RGB", (SIDE * OVERSAMPLING,) * 2, "white")
        self.draw = ImageDraw.Draw(self.image)

    def polygon(self, center: Point, radius: float, sides: int, fill: str, rotation: float = 0, line: int = 2) -> None:
        circle = [OVERSAMPLING * value for value in (*center, radius)]
        self.draw.regular_polygon(circle, sides, rotation, fill=fill, outline="black", width=line * OVERSAMPLING)

    def question_mark(self, center: Point) -> None:
        font = ImageFont.load_default(48 * OVERSAMPLING)
        self.draw.text([OVERSAMPLING * value for value in center], MISSING, fill="black", anchor="mm", font=font)


class Layout(NamedTuple):
    rows: list[list[str]]  # What a caption lists.
    answer: str
    options: list[str]  # The answer first, then the others from the most tempting on.


def _hide(cells: list[str], hidden: int, row_lengths: list[int], names: dict) -> Layout:
    shown = iter(MISSING if index == hidden else cell for index, cell in enumerate(cells))
    rows = [[next(shown) for _ in range(length)] for length in row_lengths]
    return Layout(rows, cells[hidden], list(dict.fromkeys([cells[hidden], *cells, *names]))[:4])


def _color_grid(canvas: Canvas, generator: random.Random, radius: int = 51) -> Layout:
    """Corners share a color, and so do edges."""
    corner, edge, middle = generator.sample(list(COLORS), 3)
    cells, hidden = (
        [corner, edge, corner, edge, middle, edge, corner, edge, corner],
        generator.choice([*range(4), 5, 6, 7, 8]),
    )
    for index, color in enumerate(cells):
        center = (128 + 128 * (index % 3), 128 + 128 * (index // 3))
        if index == hidden:
            canvas.question_mark(center)
        else:
            canvas.polygon(center, radius, 90, COLORS[color], line=min(2, radius // 6))
    return _hide(cells, hidden, [3, 3, 3], COLORS)


def _color_hexagon(canvas: Canvas, generator: random.Random) -> Layout:
    """Opposite parts share a color."""
    cells, hidden = 2 * generator.sample(list(COLORS), 3), generator.randrange(6)
    centers = [(256, 157), (170.5, 206.5), (170.5, 305.5), (256, 355), (341.5, 305.5), (341.5, 206.5)]
    for index, (color, center) in enumerate(zip(cells, centers, strict=True)):
        canvas.polygon(center, 101, 3, GREY if index == hidden else COLORS[color], rotation=60 * (index + 1))
    canvas.question_mark(centers[hidden])
    return _hide(cells, hidden, [6], COLORS)


def _polygon_sides_color(canvas: Canvas, generator: random.Random) -> Layout:
    """Polygons with as many sides share a color."""
    pairs = 2 * list(zip(generator.sample(list(COLORS), 3), generator.sample(range(3, 10), 3), strict=True))
    generator.shuffle(pairs)
    hidden = generator.choice([3, 5])
    centers = [(256, 81), (181, 212), (331, 212), (105, 343), (256, 343), (407, 343)]
    for index, ((color, sides), center) in enumerate(zip(pairs, centers, strict=True)):
        # The rotation puts a corner at the right.
        canvas.polygon(center, 60, sides, GREY if index == hidden else COLORS[color], 90 - 180 / sides, line=1)
    canvas.question_mark(centers[hidden])
    return _hide([color for color, _ in pairs], hidden, [1, 2, 3], COLORS)


def _shape_reflect(canvas: Canvas, generator: random.Random) -> Layout:
    """The bottom row mirrors the top row. The shapes are less than half as wide as PuzzleVQA's."""
    cells, hidden = 2 * generator.sample(list(SIDES), 3), generator.randrange(6)
    canvas.draw.line([OVERSAMPLING * value for value in (64, 256, 448, 256)], "black", 2 * OVERSAMPLING)
    for index, shape in enumerate(cells):
        center = (128 + 128 * (index % 3), 170 + 171 * (index // 3))
        if index == hidden:
            canvas.question_mark(center)
        else:
            rotation = 180 * (index // 3) + 30 * (shape == "hexagon")
            canvas.polygon(center, generator.uniform(14, 24), SIDES[shape], "#d9ead3", rotation)
    return _hide(cells, hidden, [3, 3], SIDES)


# PuzzleVQA's family, how to draw it, and whether it turns on fine detail.
KINDS = [
    ("color_grid", _color_grid, False),
    ("color_hexagon", _color_hexagon, False),
    ("polygon_sides_color", _polygon_sides_color, False),
    ("color_grid", partial(_color_grid, radius=6), True),
    ("shape_reflect", _shape_reflect, True),
]


def draw_fresh_puzzles(trained_on: list[dict], per_kind: int, seed: int = 0) -> list[dict]:
    """Puzzles in PuzzleVQA's form and wording. No two have the same caption, and none has one of `trained_on`."""
    generator, puzzles = random.Random(seed), []
    taken = {puzzle["caption"] for puzzle in trained_on}
    for family, draw, is_fine in KINDS:
        original = next(puzzle for puzzle in trained_on if puzzle["family"] == family)
        wording = re.sub(r"\[.*?\]", "{}", original["caption"])
        for _ in range(per_kind):
            for _attempt in range(200):
                layout = draw(canvas := Canvas(), generator)
                if (caption := wording.format(*layout.rows)) not in taken:
                    break
            else:
                raise ValueError(f"There are not {per_kind} new puzzles of the kind {family}. Ask for fewer.")
            taken.add(caption)
            puzzles.append(
                {
                    "family": family,
                    "is_fine": is_fine,
                    "image": canvas.image.reduce(OVERSAMPLING),
                    "question": original["question"],
                    "options": generator.sample(layout.options, len(layout.options)),
                    "answer": layout.answer,
                    "caption": caption,
                }
            )
    return puzzles
