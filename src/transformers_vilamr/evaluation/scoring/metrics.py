"""How an open answer is scored against a reference."""

# The patterns hold other scripts' letters and signs on purpose.
# ruff: noqa: RUF001

import collections
import functools
import math
import re
import unicodedata
from collections.abc import Callable
from decimal import Context, Decimal

from ...chat.answers import clean_answer, comparable
from ...errors import InputError
from ...runtime.user_functions import load_function
from .mathematics import MathComparer

# Takes the answer and one reference. Gives a score from 0 to 1, or None if it cannot read the answer.
Metric = Callable[[str, str], float | None]

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:e[+-]?\d+)?"
# A digit after a letter or a caret belongs to a name or a unit, as in cm^2.
_NUMBER = re.compile(rf"(?<![a-z\d^])(?<!\^{{)(?<!\d\.)(-?{_DECIMAL})(?: ?/ ?({_DECIMAL}))?", re.ASCII)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
_MIXED_NUMBER = re.compile(r"(?<![\d.,])(\d{1,9}) ?\\[dt]?frac\{(\d{1,9})\}\{(\d{1,9})\}")
_DEGREES = re.compile(r"\^\{?\\circ\}?|\\degree")
# Words that scale, bound or deny a number, as in "2 million" or "less than 5", in English and other languages.
_QUALIFIER = re.compile(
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
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_UNSPACED_SCRIPT = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]")
_ARTICLES = {"a", "an", "the"}
_MMMU_CUES = ("could be ", "so ", "is ", "thus ", "therefore ", "final ", "answer ", "result ")
_BARE_NUMBER = re.compile(rf"-?{_DECIMAL}", re.ASCII)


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
        return float(round(_to_float(reference), 2) in {round(_to_float(number), 2) for number in numbers})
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
    qualifiers, expected_qualifiers = (set(_QUALIFIER.findall(text)) for text in (given, expected))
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


METRICS: dict[str, Metric] = {"exact": exact_match, "numeric": numeric_match, "f1": token_f1, "mmmu": mmmu_match}


def load_metric(metric: str | Metric) -> Metric:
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


def read_number(text: str) -> float | None:
    """The value of a text that holds exactly one number, with or without words and units around it."""
    text = _DEGREES.sub(" degrees", comparable(text)).replace("\u2212", "-").replace("\u2013", "-")
    text = _MIXED_NUMBER.sub(lambda mixed: f"{int(mixed[1]) * int(mixed[3]) + int(mixed[2])}/{mixed[3]}", text)
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    if text in _NUMBER_WORDS:
        return _NUMBER_WORDS.index(text)
    numbers = _NUMBER.findall(text)
    if len(numbers) != 1 or _QUALIFIER.search(text) or _EXPRESSION.search(text):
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
