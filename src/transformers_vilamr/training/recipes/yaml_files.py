"""Reading settings from YAML. A setting's type decides what its text means, so `no` and `5e-5` are what they seem."""

import contextlib
import math
import re
from pathlib import Path
from typing import Any

import pydantic
import yaml

from ...errors import InputError, check_is_known

_LARGEST_RECIPE_BYTES = 100_000
_STANDARD_TAG = "tag:yaml.org,2002:"
_VALIDATION = pydantic.ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
# What was wanted, by the first word of pydantic's name for the error.
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a number",
    "bool": "true or false",
    "dict": "a mapping, such as {name: value}",
    "list": "a list",
}


def read_settings(path: Path, types: dict[str, Any], skip_unknown: bool = False) -> dict[str, Any]:
    """The file's settings, each read as its entry in `types` says."""
    if not path.is_file():
        raise FileNotFoundError(f"The recipe '{path}' does not exist, or is not a file.")
    if path.stat().st_size > _LARGEST_RECIPE_BYTES:
        raise InputError(f"'{path}' is too large for a recipe. If it is the data, name it as `dataset_name` in one.")
    root = _compose(path.read_bytes(), f"'{path}'")
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"'{path}' holds no settings. Write one a line, as in `learning_rate: 1e-4`.")
    settings = {}
    for key, node in root.value:
        try:
            if key.value in types or not skip_unknown:
                check_is_known(key.value, types)
                settings[key.value] = _typed(key.value, node, types[key.value])
        except InputError as error:
            raise InputError(f"'{path}', line {key.start_mark.line + 1}: {error}") from None
    return settings


def read_value(name: str, text: str, its_type: Any) -> Any:
    """A flag's value, written as in a recipe."""
    return _typed(name, _compose(text, f"--{name}"), its_type)


def _compose(content: bytes | str, source: str) -> yaml.Node | None:
    try:
        root = yaml.compose(content, yaml.SafeLoader)
        if root:
            _check_structure(root, set())
        return root
    except yaml.MarkedYAMLError as error:
        mark: Any = error.problem_mark
        problem = "YAML takes spaces, not tabs" if mark.buffer[mark.pointer] == "\t" else error.problem
        if re.search("[:\n-]\xa0", mark.buffer):  # As in text that was copied from a web page.
            problem = "the file has no-break spaces. Type plain ones in their place"
        raise InputError(f"{source} is not valid YAML at line {mark.line + 1}: {problem}.") from None
    except yaml.YAMLError, ValueError, OverflowError:  # The last two are from escapes that name no character.
        raise InputError(f"{source} is not Unicode text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{source} is nested too deeply.") from None


def _check_structure(node: yaml.Node, seen: set[yaml.Node]) -> None:
    def refuse(problem: str, at: yaml.Node) -> None:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=at.start_mark)

    if not node.tag.startswith(_STANDARD_TAG) or "python" in node.tag:
        refuse("a recipe takes no tags", node)
    if isinstance(node, yaml.ScalarNode):
        return
    if node in seen:  # A few lines of aliases can stand for billions of values.
        refuse("an alias may stand only for a single value", node)
    seen.add(node)
    children = node.value
    if isinstance(node, yaml.MappingNode):
        children, lines = [value for _, value in node.value], dict[str, int]()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                refuse("a key must be a name", key)
            if key.value in lines:  # PyYAML would keep the last one silently.
                refuse(f"`{' '.join(key.value.split()):.80}` was set already at line {lines[key.value]}", key)
            lines[key.value] = key.start_mark.line + 1
    for child in children:
        _check_structure(child, seen)


def _typed(name: str, node: yaml.Node | None, its_type: Any) -> Any:
    adapter = pydantic.TypeAdapter(its_type, config=_VALIDATION)
    with contextlib.suppress(pydantic.ValidationError):
        return adapter.validate_python(_plain(node, as_text=False), strict=True)
    text = _plain(node, as_text=True)
    if isinstance(text, str):
        with contextlib.suppress(pydantic.ValidationError):
            return adapter.validate_python([text])  # One item needs no brackets.
    try:
        return adapter.validate_python(text)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        expected = _EXPECTED.get(problem["type"].partition("_")[0], "text")
        subject = f"`{name}`" if problem["input"] == text else f"Each item of `{name}`"
        given = "empty" if problem["input"] is None else f"{problem['input']!r:.80}"
        raise InputError(f"{subject} must be {expected}, but is {given}.") from None


def _plain(node: yaml.Node | None, as_text: bool) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {key.value: _plain(value, as_text) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, as_text) for item in node.value]
    if node is None or node.tag == f"{_STANDARD_TAG}null":
        return None
    is_quoted = isinstance(node, yaml.ScalarNode) and node.style
    if as_text or is_quoted:
        return node.value
    # PyYAML's own numbers would make text of 5e-5, 8 of 010 and 90 of 1:30.
    for number in (int, float):
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(number(node.value)):
                return number(node.value)
    return None if node.value == "None" else yaml.SafeLoader.bool_values.get(node.value.lower(), node.value)
