"""A workbook stores "50%" as 0.5 and a date as a count of days. The cell's format tells what was typed."""

import datetime
import re
from decimal import Decimal
from fractions import Fraction

from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.escape import unescape

from ...errors import InputError

# Quoted text, an escaped sign, a currency, a colour or locale, and padding.
_LITERAL = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[(?![hms]+\])[^\]]*\]|[_*].')
_DIGITS = re.compile(r"[#0?][#0?,]*(?:\.([#0?]*))?")
_DATE_PART = re.compile(rf"{_LITERAL.pattern}|(?P<part>am/pm|y+|m+|d+|h+|s+)", re.IGNORECASE)
# Excel shows these in the order of the reader's region, which the file does not hold.
_REGIONAL_DATES = {BUILTIN_FORMATS[14]: "yyyy-mm-dd", BUILTIN_FORMATS[22]: "yyyy-mm-dd hh:mm"}
_SIGNIFICANT_DIGITS = 15


def as_typed(value: object, number_format: str) -> str:
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    pattern = number_format.partition(";")[0]
    if isinstance(value, int | float):
        return _number(value, pattern)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + f":{seconds:02}" * bool(seconds)
    if isinstance(value, datetime.time):
        return _date(datetime.datetime.combine(datetime.date.min, value), pattern)
    if isinstance(value, datetime.datetime) and "d" in _bare(pattern) and "y" not in _bare(pattern):
        raise InputError(
            "holds a day without a year, which is what Excel makes of 1/2 or 3-4. Format it as text and type it again."
        )
    if isinstance(value, datetime.datetime):
        return _date(value, _REGIONAL_DATES.get(pattern, pattern))
    return str(value)


def _literal(match: re.Match[str]) -> str:
    return match[1] or match[2] or match[3] or ""


def _bare(pattern: str) -> str:
    return _LITERAL.sub("", pattern).lower()


def _number(value: float, pattern: str) -> str:
    """In the cell's format, but never rounded to it."""
    number = Decimal(value if isinstance(value, int) else f"{value:.{_SIGNIFICANT_DIGITS}g}")
    if not number.is_finite():
        return str(value)
    sign, bare = "-" * (number < 0), _bare(pattern)
    if "?/" in bare:
        fraction = abs(Fraction(number).limit_denominator(9999))
        whole, rest = divmod(fraction, 1) if " " in bare.strip() else (0, fraction)
        return sign + (" ".join(str(part) for part in (whole, rest) if part) or "0")
    if "e+" in bare:
        return f"{number.normalize():E}"
    # Masked, so that a digit or a point in quoted text is not taken for the number's place.
    places = list(_DIGITS.finditer(_LITERAL.sub(lambda match: " " * len(match[0]), pattern)))
    if len(places) != 1:
        return f"{number:f}"
    [digits] = places
    whole_digits, _, decimals = f"{abs(number * 100 if '%' in bare else number):f}".partition(".")
    whole_digits = whole_digits.zfill(digits[0].partition(".")[0].count("0"))
    if "," in digits[0].rstrip(","):
        whole_digits = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole_digits)
    decimals = decimals.rstrip("0").ljust((digits[1] or "").count("0"), "0")
    before, after = (_LITERAL.sub(_literal, text) for text in (pattern[: digits.start()], pattern[digits.end() :]))
    return f"{sign}{before.lstrip()}{whole_digits}{'.' * bool(decimals)}{decimals}{after.rstrip()}"


def _date(moment: datetime.datetime, pattern: str) -> str:
    hour = (moment.hour - 1) % 12 + 1 if "am/pm" in _bare(pattern) else moment.hour
    names = {"yy": "%y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}

    def fill(match: re.Match[str]) -> str:
        part = (match["part"] or "").lower()
        if not part:
            return _literal(match)
        if part in names:
            return moment.strftime(names[part])
        # "m" is the minute after an hour or before a second, and otherwise the month.
        is_minute = re.search(r"h\W*$", _bare(pattern[: match.start()])) or re.match(
            r"\W*s", _bare(pattern[match.end() :])
        )
        month_or_minute = moment.minute if is_minute else moment.month
        number = {"y": moment.year, "m": month_or_minute, "d": moment.day, "h": hour, "s": moment.second}[part[0]]
        return str(number).zfill(min(len(part), 2))

    return _DATE_PART.sub(fill, pattern)
