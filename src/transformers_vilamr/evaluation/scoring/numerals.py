"""Reading the number that an answer gives."""

# The patterns hold other scripts' letters and signs on purpose.
# ruff: noqa: RUF001

import math
import re

from ...chat.answers import comparable

DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:e[+-]?\d+)?"
# A digit after a letter or a caret belongs to a name or a unit, as in cm^2.
_NUMBER = re.compile(rf"(?<![a-z\d^])(?<!\^{{)(?<!\d\.)(-?{DECIMAL})(?: ?/ ?({DECIMAL}))?", re.ASCII)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
_MIXED_NUMBER = re.compile(r"(?<![\d.,])(\d{1,9}) ?\\[dt]?frac\{(\d{1,9})\}\{(\d{1,9})\}")
_DEGREES = re.compile(r"\^\{?\\circ\}?|\\degree")
# Words that scale, bound or deny a number, as in "2 million" or "less than 5", in English and other languages.
QUALIFIER = re.compile(
    r"\b(?:hundreds?|thousands?|(?:[mb]|tr)ill[iaoó]\w*|milh\w+|mil|mille|mio|mrd|tausend|bn|dozens?|lakhs?|crores?"
    r"|тыс\w*|млн|млрд|милли[оа]\w+|minus|negative|half|not|cannot|or|than|at least|at most|up to|over|under|above"
    r"|below|nicht|(?:mehr|weniger) als|(?:plus|moins|más|menos|mais) (?:de|que)|не|более|менее|больше|меньше)\b"
    r"|n['’]t\b|\d ?[十百千万萬亿億兆천만억]|[负負不或]|分之|超过|[大小多少][于於]|以[上下]|至[少多]|未満|이상|이하"
)
# Signs of an expression, whose value is not that of its digits: roots, powers, functions, variables and bounds.
_EXPRESSION = re.compile(
    r"[√π¼-¾⅐-⅞<>≤≥≠±]|sqrt|\b(?:pi|sin|cos|tan|log|ln)\b|\d ?(?:[\^²³]|pi\b)|\dk\b"
    r"|\\(?!mu|omega|approx|sim|q?quad)[a-z]|\b[a-z] ?[-+*/×÷] ?\d|\d ?[-+*×÷] ?[a-z]\b|\d/[nxyz]\b"
)
NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


def read_number(text: str) -> float | None:
    """The value of a text that holds exactly one number, with or without words and units around it."""
    text = _DEGREES.sub(" degrees", comparable(text)).replace("\u2212", "-").replace("\u2013", "-")
    text = _MIXED_NUMBER.sub(lambda mixed: f"{int(mixed[1]) * int(mixed[3]) + int(mixed[2])}/{mixed[3]}", text)
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    if text in NUMBER_WORDS:
        return NUMBER_WORDS.index(text)
    numbers = _NUMBER.findall(text)
    if len(numbers) != 1 or QUALIFIER.search(text) or _EXPRESSION.search(text):
        return None
    numerator, denominator = (to_float(part or "1") for part in numbers[0])
    return numerator / denominator if denominator and math.isfinite(numerator / denominator) else None


def to_float(number: str) -> float:
    return float(number.replace(",", ""))
