"""How an open answer is scored against a reference."""

# The patterns hold other scripts' letters and signs on purpose.
# ruff: noqa: RUF001

import collections
import functools
import re
import unicodedata
from collections.abc import Callable
from decimal import Context, Decimal

from ...chat.answers import clean_answer, comparable
from ...errors import InputError
from ...runtime.user_functions import load_function
from . import official
from .mathematics import MathComparer
from .numerals import DECIMAL, QUALIFIER, read_number, to_float
from .official import RecordMetric

# Takes the answer and one reference. Gives a score from 0 to 1, or None if it cannot read the answer.
Metric = Callable[[str, str], float | None]

# A word that is neither a LaTeX command nor a function's name.
_PROSE = re.compile(r"(?<![\\a-z\d])(?!(?:sin|cos|tan|log|exp|sqrt)[a-z]?(?![a-z]))[a-z]{3,}|[^\W\d_a-zα-ω²³]")
_MATH_SIGN = re.compile(r"[\d\\+*/^=<>(√π∞]|\b[a-z]\b")
_MATH_MARKUP = re.compile(r"^\s*\*\*|\*\*(?=[.\s]*$)|`|\\?\$|(?<!\\)\\[()\[\]]")
_AS_LATEX = str.maketrans(
    {"π": r"\pi ", "∞": r"\infty ", "×": r"\times ", "÷": "/", "−": "-", "²": "^2", "³": "^3", "°": r"^\circ"}
)
_PLAIN_NOTATION = {
    r"(?:√|(?<!\\)sqrt) ?(\d+|[a-z]|\([^()]*\))": r"\\sqrt{\1}",
    r"\*\*(-?\d+|[a-z]|\([^()]*\))": r"^{\1}",
    r"(?<=\d) (\d+)/(\d+)": r"\\frac{\1}{\2}",
}
# A closing unit, as in "\sqrt{2} \text{ cm}^2" or "12 cm". A lone letter is a variable.
_UNIT = re.compile(
    r"(?<=[\d}])(?:(?:\\[,; ]|[ ~]){0,3}\\(?:text|mathrm)\{[a-zA-Z /]+\}"
    r"| (?:[cmk]m|[mk]g|m[lL]|ft|in|yd|mi|lb|oz|hr))(?:\^\{?[23]\}?)?$"
)
# Times, dates, ranges and named figures. As arithmetic, 4:30 would equal 2:15, and the angle ABC the angle BCA.
_NO_ARITHMETIC = re.compile(
    r"^\d{1,2}:[0-5]\d\b(?![-+*/])|^\d{1,4}([-/])\d{1,2}\1\d{1,4}$|^\d+ ?[-–] ?\d+$"
    r"|(?:\\angle|\\triangle|∠|△) ?[a-z]{3}$"
)
_LABELLED_NUMBER = re.compile(r"(?:([^\W\d_]{2,}) )?-?\d[\d.,/]*(?: ([^\W\d_]{2,}))?")
_SPACED_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3}(?:(?:[ \u00a0\u202f]|\\,)\d{3})+(?![\d/])")
_LONGEST_EXPRESSION = 1000
_UNSPACED_SCRIPT = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]")
_ARTICLES = {"a", "an", "the"}
_MMMU_CUES = ("could be ", "so ", "is ", "thus ", "therefore ", "final ", "answer ", "result ")
_BARE_NUMBER = re.compile(rf"-?{DECIMAL}", re.ASCII)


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
    if exact_match(answer, reference):
        return 1.0
    conclusions, reference = _conclusions(answer), reference.strip().removesuffix(".").lower()
    if _BARE_NUMBER.fullmatch(reference):
        numbers = [number for text in conclusions for number in _BARE_NUMBER.findall(text)]
        return float(round(to_float(reference), 2) in {round(to_float(number), 2) for number in numbers})
    if len(reference) == 1:  # A single character must stand alone, or it would match inside other words.
        return float(any(re.search(rf"(?<!\w){re.escape(reference)}(?!\w)", text) for text in conclusions))
    return float(any(reference in text for text in conclusions))


def math_match(answer: str, reference: str, *, comparer: MathComparer) -> float | None:
    """Whether both are the same mathematical object. An answer in words must equal its reference as text."""
    given, expected = comparable(answer), comparable(reference)
    # A closing "!" may be a factorial, which `comparable` drops.
    if given == expected and answer.count("!") == reference.count("!"):
        return 1.0
    if not (_MATH_SIGN.search(given) and _MATH_SIGN.search(expected)) and read_number(reference) is None:
        return 0.0
    # The library would drop words such as "million" as units.
    qualifiers, expected_qualifiers = (set(QUALIFIER.findall(text)) for text in (given, expected))
    if len(answer) > _LONGEST_EXPRESSION or qualifiers - expected_qualifiers:
        return None
    if qualifiers != expected_qualifiers:
        return 0.0
    if _NO_ARITHMETIC.search(given) and _NO_ARITHMETIC.search(expected):
        return float(_without_spacing(given) == _without_spacing(expected))
    if _has_other_label(given, expected):
        return 0.0
    expressions = [_as_latex(text) for text in (answer, reference)]
    if re.search(r"\d \d", expressions[0]):  # The library would add two numbers that stand side by side.
        return None
    # The library rounds to six decimals, which would make all very small numbers equal.
    if all(_BARE_NUMBER.fullmatch(expression) for expression in expressions):
        first, second = (Decimal(expression.replace(",", ""), Context(traps=[])) for expression in expressions)
        return float(first == second)
    if all(number is not None and abs(number) < 1e-3 for number in map(read_number, expressions)):
        return numeric_match(*expressions, relative=1e-5)
    verdict = comparer.are_equal(*expressions)
    return None if verdict is None else float(verdict)


def _without_spacing(text: str) -> str:
    return re.sub(r"[ .]", "", text).removeprefix("0")


def _has_other_label(answer: str, reference: str) -> bool:
    """Whether both are a number with a word, and the words differ, as in "3 hours" and "3 minutes"."""
    given, expected = _LABELLED_NUMBER.fullmatch(answer), _LABELLED_NUMBER.fullmatch(reference)
    if not (given and expected):
        return False
    pairs = (sorted(pair, key=len) for pair in zip(given.groups(), expected.groups(), strict=True) if all(pair))
    # The shorter word may abbreviate the longer one, as "hr" does "hours".
    return any(not re.match(".*?".join(shorter[:10]), longer[:20]) for shorter, longer in pairs)


def _as_latex(text: str) -> str:
    """The number in a text such as "about 12 apples". Any other text as LaTeX, without markup and a unit."""
    text = _SPACED_THOUSANDS.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    if _PROSE.search(comparable(text)) and (number := read_number(text)) is not None:
        return f"{Decimal(repr(number)):f}"
    text = _MATH_MARKUP.sub("", text).strip().rstrip(".。 ").translate(_AS_LATEX)
    for pattern, latex in _PLAIN_NOTATION.items():
        text = re.sub(pattern, latex, text)
    return _UNIT.sub("", text)


METRICS: dict[str, Metric | RecordMetric] = {
    "exact": exact_match,
    "numeric": numeric_match,
    "f1": token_f1,
    "relaxed": official.relaxed_match,
    "anls": official.levenshtein_similarity,
    "vqa": RecordMetric(official.vqa_accuracy),
    "mmmu": mmmu_match,
    "tabmwp": official.tabmwp_match,
    "mathvista": RecordMetric(official.mathvista_match),
}
# These take an answer letter for letter, with any markup and closing stop.
LITERAL_METRICS = (official.relaxed_match, official.levenshtein_similarity)


def load_metric(metric: str | Metric) -> Metric | RecordMetric:
    """From a name in `METRICS`, `math`, `numeric:0.01`, `numeric:5%`, `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    if callable(metric):
        return _on_clean_texts(metric)
    if metric == "math":
        return functools.partial(math_match, comparer=MathComparer())
    if metric in METRICS:
        return METRICS[metric]
    place, _, name = metric.rpartition(":")
    if place == "numeric":
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?%?", name):
            raise InputError(f"'{name}' is not a tolerance. Write numeric:0.01, or numeric:5% for a relative one.")
        absolute, relative = (0.0, float(name[:-1]) / 100) if name.endswith("%") else (float(name), 0.0)
        return functools.partial(numeric_match, absolute=absolute, relative=relative)
    if not place:
        names = ", ".join([*METRICS, "math", "numeric:0.01"])
        raise InputError(f"'{metric}' is not a metric. Choose {names} or FILE.py:FUNCTION.")
    return _on_clean_texts(load_function(metric))


def _on_clean_texts(metric: Metric) -> Metric:
    """A user's function should not have to know that a reply may end in "**41.5**." where it means "41.5"."""
    return lambda answer, reference: metric(clean_answer(answer), clean_answer(reference))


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
