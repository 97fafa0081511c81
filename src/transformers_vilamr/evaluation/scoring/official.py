"""
The rules by which the benchmarks of tables, charts and documents score an open answer.

Each keeps the quirks of its benchmark's own script, so that a score can stand beside a published one.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rapidfuzz.distance import Levenshtein

from ...chat.answers import clean_answer
from ...errors import InputError
from .numerals import NUMBER_WORDS, read_number

_RELAXED_TOLERANCE = 0.05
_LOWEST_SIMILARITY = 0.5
_TABMWP_DECIMALS = 3
_VOTES_FOR_FULL_MARKS = 3
_VQA_SIGNS = ';/[]"{}()=+\\_-><@`!'
_VQA_MOST_STOPS = 32  # The script passes `re.UNICODE`, which is 32, where the count belongs.
# The script knows these with one apostrophe left out. Those in 's are not among them, since it cuts that ending off.
_VQA_CONTRACTIONS = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "n't've": "could had might should would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it somebody someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who y'all you",
    "'ll": "how it somebody someone something they what who why y'all you",
    "'re": "there they what why you",
    "": "ma'am o'clock 'twas y'all",
}
_VQA_SPELLINGS = {"none": "0"} | {word: str(number) for number, word in enumerate(NUMBER_WORDS)}
_VQA_SPELLINGS |= {
    word[: apostrophe.start()] + word[apostrophe.end() :]: word
    for ending, stems in _VQA_CONTRACTIONS.items()
    for word in (stem + ending for stem in stems.split())
    for apostrophe in re.finditer("'", word)
}


@dataclasses.dataclass(frozen=True)
class RecordMetric:
    """A metric that needs the whole record, and not one reference at a time."""

    score: Callable[[str, Mapping[str, Any]], float | None]


def relaxed_match(answer: str, reference: str) -> float:
    """ChartQA's rule: a number within 5%, or else the same text in any case. A reference of zero counts as text."""
    given, expected = _chart_number(answer), _chart_number(reference)
    if given is None or not expected:
        return float(answer.lower() == reference.lower())
    return float(abs(given - expected) / abs(expected) <= _RELAXED_TOLERANCE)


def _chart_number(text: str) -> float | None:
    try:
        return float(text.rstrip("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None


def levenshtein_similarity(answer: str, reference: str) -> float:
    """DocVQA's rule, whose mean is the ANLS. Spacing is evened out for the distance, but not for the length."""
    given, expected = (" ".join(text.lower().split()) for text in (answer, reference))
    similarity = 1 - Levenshtein.distance(given, expected) / max(len(answer.upper()), len(reference.upper()), 1)
    return similarity if similarity >= _LOWEST_SIMILARITY else 0.0


def vqa_accuracy(answer: str, record: Mapping[str, Any]) -> float:
    """TextVQA's rule: a third for each person who agrees, averaged over the ways to leave one person out."""
    votes: Sequence[str] = record["accepted"]
    votes = votes if record["answer"] in votes else [record["answer"], *votes]
    if len(votes) <= _VOTES_FOR_FULL_MARKS:
        raise InputError(
            f"`vqa` needs the answers of at least {_VOTES_FOR_FULL_MARKS + 1} people, but it has {len(votes)}. List "
            "them all in `accepted`, with repeats, or use another metric."
        )
    agreeing = list(map(_vqa_form, votes)).count(_vqa_form(answer))
    thirds = agreeing * min(agreeing - 1, _VOTES_FOR_FULL_MARKS)
    thirds += (len(votes) - agreeing) * min(agreeing, _VOTES_FOR_FULL_MARKS)
    return thirds / (_VOTES_FOR_FULL_MARKS * len(votes))


def _vqa_form(text: str) -> str:
    text = re.sub(r"[\n\t]", " ", re.sub("[,?]", "", text.lower()).replace("'s", " 's")).strip()
    # A sign parts two words, unless it also stands beside a space somewhere in the text.
    text = text.translate({ord(sign): "" if f"{sign} " in text or f" {sign}" in text else " " for sign in _VQA_SIGNS})
    words = re.sub(r"\.(?!\d)", "", text, count=_VQA_MOST_STOPS).split()
    return " ".join(_VQA_SPELLINGS.get(word, word) for word in words if word not in ("a", "an", "the"))


def tabmwp_match(answer: str, reference: str) -> float | None:
    """TabMWP's rule: the same number to three decimals, or else the same text in any case."""
    if (expected := read_number(reference)) is None:
        return float(clean_answer(answer).lower() == clean_answer(reference).lower())
    if (given := _result_of(answer)) is None:
        return None
    return float(round(given, _TABMWP_DECIMALS) == round(expected, _TABMWP_DECIMALS))


def mathvista_match(answer: str, record: Mapping[str, Any]) -> float | None:
    """MathVista's rule: a number is cut to an integer or rounded to the row's precision, and then compared as text."""
    kind, precision = record["tags"].get("answer_type"), record["tags"].get("precision", "")
    if kind is None or (kind == "float" and not precision.isdecimal()):
        raise InputError("`mathvista` needs the tag `answer_type`, and `precision` for a float. Use another metric.")
    if kind not in ("integer", "float"):
        return float(clean_answer(answer) == record["answer"])
    if (given := _result_of(answer)) is None:
        return None
    return float(str(int(given) if kind == "integer" else round(float(given), int(precision))) == record["answer"])


def _result_of(answer: str) -> float | None:
    """Its one number, which may end a calculation. The scripts would pick one of several, or ask a language model."""
    return read_number(answer.rpartition("=")[2])
