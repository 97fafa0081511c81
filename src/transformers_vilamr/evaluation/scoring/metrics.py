"""How an open answer is scored against a reference."""

import collections
import functools
import math
import re
import unicodedata
from collections.abc import Callable

from ...chat.answers import comparable
from ...errors import InputError
from ...runtime.user_functions import load_function

# Takes the answer and one reference. Gives a score from 0 to 1, or None if it cannot read the answer.
Metric = Callable[[str, str], float | None]

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:e[+-]?\d+)?"
# A digit after a letter or a caret belongs to a name or a unit, as in cm^2.
_NUMBER = re.compile(rf"(?<![a-z\d^])(?<!\^{{)(?<!\d\.)(-?{_DECIMAL})(?: ?/ ?({_DECIMAL}))?", re.ASCII)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
# Symbols and words that change what the digits mean, as in "2 million" or "less than 5".
_NOT_PLAIN = re.compile(
    r"[\u221a\u03c0\u00bc-\u00be\u2150-\u215e]|sqrt|\bpi\b|\d ?(?:[\^\u00b2\u00b3]|pi\b)|\dk\b"
    r"|\b(?:hundred|thousand|[mb]illion|trillion|minus|negative|half|not|or|than|at least|at most)\b|[<>\u2264\u2265]"
)
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_UNSPACED_SCRIPT = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]")
_ARTICLES = {"a", "an", "the"}
_MMMU_CUES = ("could be ", "so ", "is ", "thus ", "therefore ", "final ", "answer ", "result ")
_MMMU_NUMBER = re.compile(rf"-?{_DECIMAL}", re.ASCII)


def exact_match(answer: str, reference: str) -> float:
    return float(comparable(answer) == comparable(reference))


def numeric_match(answer: str, reference: str, *, absolute: float = 0.0, relative: float = 0.0) -> float | None:
    if (expected := read_number(reference)) is None:
        raise InputError(f"its answer {reference!r:.60} is not one plain number. Correct it, or use another metric.")
    if (given := read_number(answer)) is None:
        return None
    # The last term absorbs floating-point error, so that 0.31 is within 0.01 of 0.3.
    return float(abs(given - expected) <= max(absolute, relative * abs(expected)) + 1e-12 * abs(expected))


def token_f1(answer: str, reference: str) -> float:
    given, expected = _tokens(answer), _tokens(reference)
    if not given or not expected:
        return exact_match(answer, reference)
    return 2 * (given & expected).total() / (given.total() + expected.total())


def mmmu_match(answer: str, reference: str) -> float:
    """MMMU's rule: a conclusion holds the reference's number to two decimals, or contains its text."""
    conclusions, reference = _conclusions(answer), reference.strip().lower()
    if _MMMU_NUMBER.fullmatch(reference):
        numbers = [number for text in conclusions for number in _MMMU_NUMBER.findall(text)]
        return float(round(_to_float(reference), 2) in {round(_to_float(number), 2) for number in numbers})
    if len(reference) == 1:  # A single character must stand alone, or it would match inside other words.
        return float(any(re.search(rf"(?<!\w){re.escape(reference)}(?!\w)", text) for text in conclusions))
    return float(any(reference in text for text in conclusions))


METRICS: dict[str, Metric] = {"exact": exact_match, "numeric": numeric_match, "f1": token_f1, "mmmu": mmmu_match}


def load_metric(metric: str | Metric) -> Metric:
    """From a name in `METRICS`, `numeric:0.01`, `numeric:5%`, `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    if callable(metric):
        return metric
    if metric in METRICS:
        return METRICS[metric]
    place, _, name = metric.rpartition(":")
    if place == "numeric":
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?%?", name):
            raise InputError(f"'{name}' is not a tolerance. Write numeric:0.01, or numeric:5% for a relative one.")
        tolerance = {"relative": float(name[:-1]) / 100} if name.endswith("%") else {"absolute": float(name)}
        return functools.partial(numeric_match, **tolerance)
    if not place:
        raise InputError(f"'{metric}' is not a metric. Choose {', '.join(METRICS)}, numeric:0.01 or FILE.py:FUNCTION.")
    return load_function(metric)


def read_number(text: str) -> float | None:
    """The value of a text that holds exactly one number, with or without words and units around it."""
    text = _LATEX_FRACTION.sub(r"\1/\2", comparable(text)).replace("\u2212", "-").replace("\u2013", "-")
    if text in _NUMBER_WORDS:
        return _NUMBER_WORDS.index(text)
    numbers = _NUMBER.findall(text)
    if len(numbers) != 1 or _NOT_PLAIN.search(text):
        return None
    numerator, denominator = (_to_float(part or "1") for part in numbers[0])
    return numerator / denominator if denominator and math.isfinite(numerator) else None


def _to_float(number: str) -> float:
    return float(number.replace(",", ""))


def _tokens(text: str) -> collections.Counter[str]:
    """As in SQuAD, without punctuation and articles. A Chinese or Japanese character is a token."""
    text = "".join(letter for letter in comparable(text) if not unicodedata.category(letter).startswith("P"))
    return collections.Counter(word for word in _UNSPACED_SCRIPT.sub(r" \g<0> ", text).split() if word not in _ARTICLES)


def _conclusions(answer: str) -> list[str]:
    """What follows the last cue of each line, or else the whole answer. An equals sign is a cue in the last line."""
    answer = answer.strip().strip(".").lower()
    lines, found = answer.split("\n"), []
    for number, line in enumerate(lines, start=1):
        cues = (*_MMMU_CUES, "=") if number == len(lines) else _MMMU_CUES
        tail = min((line.rpartition(cue)[2].strip() for cue in cues if cue in line), key=len, default="")
        if tail.strip(":,.!?;'"):
            found.append(tail)
    return found or [answer]
