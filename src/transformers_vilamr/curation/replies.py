"""Reading the model's replies. One that departs from its format is an error, never a guess."""

import re

from ..chat.answers import comparable, extract_choice, read_reference
from ..chat.thoughts import split_thoughts
from ..data.record import LETTERS, Record
from .task_types import MEANINGS

CRITERIA = ("faithfulness", "relevance", "completeness")

_ANSWER_LABEL = re.compile(r"(?:\*\*)?\b(?:(?:the )?(?:final|correct) |the )?answer(?:\*\*)?:(?:\*\*)?", re.IGNORECASE)
_MENTION_OF_THE_PROMPT = re.compile(
    r"\b(?:the draft|expected answer|(?:given|provided|original|raw) (?:rationale|reasoning))\b", re.IGNORECASE
)
_FEWEST_WORDS = 3
_SCORE_LINE = re.compile(rf"(?:- )?({'|'.join(CRITERIA)}): *(0(?:\.[0-9]+)?|1(?:\.0+)?)")
_TYPES = {name.casefold(): name for name in MEANINGS}


class InvalidReply(ValueError):
    """The message completes "The reply is of no use, because ...", and holds nothing of the reply or the row."""


def visible_text(text: str, cut_off: bool) -> str:
    """The reply without the thoughts that a journal may hold in front of it."""
    if cut_off:
        raise InvalidReply("it reached the limit on new tokens")
    if not (text := split_thoughts(text).reply):
        raise InvalidReply("it has no text")
    return text


def read_rewrite(text: str, record: Record) -> tuple[str, bool]:
    """The reasoning, and whether it ends in the record's answer."""
    pieces = [piece.strip() for piece in _ANSWER_LABEL.split(text)]
    if len(pieces) != 2 or not pieces[1] or pieces[1].count("\n") > (record["answer"] or "").count("\n"):
        raise InvalidReply('it must have "Answer:" exactly once, followed by the answer and nothing else')
    reasoning, stated = pieces
    # Chinese and Japanese have no spaces, so there a character counts as a word.
    if len(re.findall(r"[\u3040-\u9fff]|\w+", reasoning)) < _FEWEST_WORDS:
        raise InvalidReply("it has no reasoning before the answer")
    own_text = " ".join(filter(None, [record["context"], record["question"], record["rationale"], *record["choices"]]))
    if any(words.casefold() not in own_text.casefold() for words in _MENTION_OF_THE_PROMPT.findall(reasoning)):
        raise InvalidReply("it mentions the draft or the expected answer")
    return reasoning, _is_right(reasoning, stated, record)


def read_scores(text: str) -> dict[str, float]:
    lines = [line.strip() for line in text.replace("**", "").casefold().splitlines() if line.strip()]
    scores = {match[1]: float(match[2]) for line in lines if (match := _SCORE_LINE.fullmatch(line))}
    if not len(scores) == len(lines) == len(CRITERIA):
        raise InvalidReply("it must be the three lines alone, each with a number from 0 to 1")
    return {name: scores[name] for name in CRITERIA}


def read_task_type(text: str) -> str:
    name = text.strip("*`\"'.- ").casefold()
    if name not in _TYPES:
        raise InvalidReply("it must be the name of one task type from the list, and nothing else")
    return _TYPES[name]


def _is_right(reasoning: str, stated: str, record: Record) -> bool:
    answer, choices = record["answer"] or "", record["choices"]
    if not choices:
        return comparable(stated) in {comparable(read_reference(text)) for text in (answer, *record["accepted"])}
    if (letter := extract_choice(f"Answer: {stated}", choices)) is None:
        raise InvalidReply("its answer must be the letter of one option")
    # Reasoning that concludes otherwise is wrong, whatever its last line says. Sources do repeat an option's text.
    named = {letter, extract_choice(reasoning, choices) or letter}
    return {choices[LETTERS.index(letter)] for letter in named} == {choices[LETTERS.index(answer)]}
