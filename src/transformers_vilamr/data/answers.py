"""Reading the final answer out of a reply. What cannot be read is None, never a guess."""

import re
from collections.abc import Sequence

from .record import LETTERS

# "Answer:", "the final answer is", "the correct option is:", and their like.
_CUE = re.compile(
    r"\b(?:answer(?: to (?:the|this) question)?|(?:correct|right|best) (?:option|choice))[*_ ]{0,6}"
    r"(?:(?P<label>[:\uff1a=])|(?:is|would be|should be|must be)\b[*_ ]{0,6}(?P<late_label>:)?)",
    re.IGNORECASE,
)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\}){1,200})\}")
_LATEX_STYLE = re.compile(r"\\(?:text|math)[a-z]*\{([^{}]*)\}")
_DECORATION = re.compile(r"\*\*|__|[`$]|\\[()\[\]]")
_LETTER = re.compile(
    r"(?:(?i:option|choice|letter) )?[(\[*\"']?(?P<letter>[A-Za-z])(?![\w'\u2019-])[)\]*\"']?(?P<rest>.*)"
)
_ANOTHER_LETTER = re.compile(r"\s*(?:,|/|&|,? ?\b(?:or|and)\b)\s*(?i:option )?[(\[]?(?!I [a-z])[A-Z]\b")
_REASON_FOLLOWS = re.compile(r" (?:because|since|as|which)\b")
_RETRACTION = re.compile(r"(?:not|neither|either|none|unknown|unclear)\b", re.IGNORECASE)
_SENTENCE_BREAK = re.compile(r"[.!?]\s+\S|\n")
# No answer is this long, and the bound keeps the time linear in the reply.
_LONGEST_ANSWER = 1000


def extract_choice(text: str, choices: Sequence[str]) -> str | None:
    """The letter of the option that a reply settles on, or None if it does not clearly name one."""
    options = {letter: _comparable(str(choice)) for letter, choice in zip(LETTERS, choices, strict=False)}
    text = _plain(_BOXED.sub(r"\nAnswer: \1\n", text))
    for cue in reversed(list(_CUE.finditer(text))):
        statement = text[cue.end() : cue.end() + _LONGEST_ANSWER].strip().partition("\n")[0]
        if letter := _named_option(statement, options, may_go_on=True):
            return letter
        # "This answer is based on..." leaves an earlier answer standing. A later label or a doubt does not.
        if cue["label"] or cue["late_label"] or _RETRACTION.match(statement) or statement[:1].isupper():
            return None
    return _named_option(text.strip(), options, may_go_on=False) if len(text) < _LONGEST_ANSWER else None


def extract_answer(text: str, *, reasoned: bool, cut_off: bool = False) -> str | None:
    """The answer to an open question, without the reasoning before it."""
    if reasoned and cut_off:
        return None
    cues = list(_CUE.finditer(text))
    labels = [cue for cue in cues if cue["label"] or cue["late_label"]]
    if reasoned and (boxed := _BOXED.findall(text)):
        return boxed[-1].strip()
    # In a direct reply, only a label that opens it is no part of the answer.
    if stated := (labels or cues) if reasoned else [cue for cue in labels if not text[: cue.start()].strip("* ")]:
        return text[stated[-1].end() :].strip("*_ \n") or None
    if reasoned and _SENTENCE_BREAK.search(text.strip()):
        return None
    return text.strip() or None


def _plain(text: str) -> str:
    return _DECORATION.sub("", _LATEX_STYLE.sub(r"\1", text))


def _comparable(text: str) -> str:
    return " ".join(_plain(text).casefold().split()).rstrip(".!").strip("\"'")


def _named_option(statement: str, options: dict[str, str], may_go_on: bool) -> str | None:
    """The option that `statement` opens with, by letter or by text."""
    by_text = _option_with_text(statement, options, may_go_on)
    match = _LETTER.fullmatch(statement)
    if not match or match["letter"].upper() not in options:
        return by_text
    letter, rest = match["letter"].upper(), match["rest"]
    after_label = rest.lstrip(".:)- ")
    if not after_label:
        return letter if match["letter"].isupper() else by_text or letter
    if by_text or match["letter"].islower() or _ANOTHER_LETTER.match(rest):
        return by_text
    if _comparable(after_label).strip("()") == options[letter].strip("()"):
        return letter
    if _option_with_text(after_label, options, may_go_on=False):  # The letter and the text disagree.
        return None
    is_a_word = letter in "AI" and statement.startswith(f"{letter} ") and not _REASON_FOLLOWS.match(rest)
    return letter if may_go_on and not (is_a_word and rest[1].isalnum()) else None


def _option_with_text(statement: str, options: dict[str, str], may_go_on: bool) -> str | None:
    readings = [statement, _SENTENCE_BREAK.split(statement)[0]] if may_go_on else [statement]
    for reading in map(_comparable, readings):
        if letters := [letter for letter, option in options.items() if option and option == reading]:
            return letters[0] if len(letters) == 1 else None
    return None
