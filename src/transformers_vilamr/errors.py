"""The errors that blame the user's input, and the wording that their messages share."""

import contextlib
import difflib
import re
import traceback
from collections.abc import Collection, Iterator

from .model.errors import InputError

# Terminal codes, line breaks, overrides of the writing direction, and lone surrogates, which cannot be encoded.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class FieldError(InputError):
    """
    A fault in one field of a row. Any other `InputError` is about the whole row.

    Rows with the same message are reported together, as are rows whose messages differ but have the same `summary`.
    """

    def __init__(self, message: str, field: str | None = None, summary: str | None = None) -> None:
        super().__init__(message)
        self.field, self.summary = field, summary


class RowError(InputError):
    """A row cannot be used. A caller that knows the row by another name can say `reason` under that one."""

    def __init__(self, row: str, reason: object) -> None:
        super().__init__(row, str(reason))
        self.row, self.reason = self.args

    def __str__(self) -> str:
        return f"{self.row}: {self.reason}"


@contextlib.contextmanager
def blaming_input(
    problem: str, remedy: str = "", errors: tuple[type[Exception], ...] = (ValueError, ImportError)
) -> Iterator[None]:
    """Wraps a library's work on the user's input, and turns the library's complaint into an `InputError`."""
    try:
        yield
    except errors as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_our_bug = type(error) is ValueError and frame.f_globals.get("__name__", "").startswith(f"{__package__}.")
        if is_our_bug or isinstance(error, InputError):
            raise
        # Some libraries give the reason only in the error that they wrap.
        reasons = " ".join(f"{str(each).strip().rstrip('.'):.400}." for each in (error, error.__cause__) if each)
        raise InputError(f"{problem}: {reasons} {remedy}".strip()) from error


def printable(text: object, keep: str = "") -> str:
    """Text for a terminal. Its control characters, except for those in `keep`, are shown as escapes and not obeyed."""
    return _CONTROLS.sub(lambda match: match[0] if match[0] in keep else f"\\u{ord(match[0]):04x}", str(text))


def without_folders(message: str) -> str:
    """For a file that is shared: each quoted path in an error's message is cut to its last name."""
    return re.sub(r"'(?:[A-Za-z]:|~|\.\.?)?[/\\][^']*?([^'/\\]*)'", r"'\1'", message)


def counted(count: int, noun: str) -> str:
    """As in "1 row" and "1,200 rows"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def default_id(position: int) -> str:
    return f"row-{position + 1}"


def row_name(position: int, row_id: object = None, number: int | None = None) -> str:
    """How an error names a row. `number` is the row's own in its file. Without one, people count from 1."""
    name = f"Row {number or position + 1}"
    return name if row_id in (None, default_id(position)) else f"{name} (id '{printable(row_id):.100}')"


def check_is_known(name: str, known: Collection[str], within: str | None = None) -> None:
    """Refuse a misspelt setting, which Transformers would keep and ignore."""
    if name in known:
        return
    [nearest] = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)
    if (shortened := name.partition("_")[2]) in known:  # As `torch_dtype` became `dtype`.
        nearest = shortened
    place = f" of `{within}`" if within else ""
    raise InputError(f"`{' '.join(name.split()):.80}` is not a setting{place}. Did you mean `{nearest}`?")
