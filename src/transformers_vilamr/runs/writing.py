"""Writing a file so that no reader, and no kill, ever sees half of it."""

import contextlib
import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PARTIAL_PREFIX = ".partial-"


@contextlib.contextmanager
def replacing(path: Path, *, is_shared: bool = False) -> Iterator[Path]:
    """
    A file to write, which takes the place of `path` only once it is whole.

    With `is_shared`, several processes may write `path` at once. Otherwise a rerun reuses the file that a kill left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(PARTIAL_PREFIX + (uuid.uuid4().hex if is_shared else path.name))
    partial.unlink(missing_ok=True)
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    with replacing(path) as partial:
        partial.write_bytes(to_json_line(content, indent))


def to_json_line(content: Any, indent: int | None = None) -> bytes:
    """Dataclasses become objects. Half a surrogate pair, which UTF-8 cannot hold, becomes its JSON escape."""
    text = json.dumps(content, indent=indent, ensure_ascii=False, default=fields_of)
    return text.encode(errors="backslashreplace") + b"\n"


def fields_of(instance: Any) -> dict[str, Any]:
    """`dataclasses.asdict` without its slow copying."""
    return {name: getattr(instance, name) for name in instance.__dataclass_fields__}
