"""Answers that follow a JSON schema. llguidance says which tokens may come next."""

import bisect
import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

lazy import llguidance
lazy import llguidance.hf
lazy import torch
lazy from transformers import PreTrainedTokenizerBase

from ..chat.thoughts import MARKS
from ..errors import FieldError, InputError
lazy from ..chat.template import ChatTemplate, common_prefix_length

_MOST_CHARACTERS = 100_000
# As `json.dumps` writes a training target. With free white space, a small model may write nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclasses.dataclass(frozen=True)
class Schema:
    response_format: Mapping[str, Any]  # As an endpoint takes it.
    grammar: str

    @classmethod
    def read(cls, response_format: Any) -> Self | None:
        """From OpenAI's forms, a JSON schema or a Pydantic class. None for plain text."""
        if hasattr(response_format, "model_json_schema"):
            response_format = response_format.model_json_schema() | {"additionalProperties": False}
        match response_format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object", **others} if not others:
                schema: Any = {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                pass
            case dict(schema) if schema.get("type") == "object" or schema.keys() & {"$ref", "anyOf"}:
                response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
            case _:
                raise _refusal(
                    'must be {"type": "json_schema", "json_schema": {"schema": ...}}, or an object\'s schema'
                )
        if len(text := json.dumps(schema | {"x-guidance": _SPACING})) > _MOST_CHARACTERS:
            raise _refusal(f"has a schema of over {_MOST_CHARACTERS:,} characters")
        # A chat template may leave it to the model to write the white space in front of a reply.
        grammar = llguidance.LLMatcher.grammar_from_lark(f"start: /[ \\n]{{1,2}}/? answer\nanswer: %json {text}")
        if problem := llguidance.LLMatcher.validate_grammar(grammar):
            raise _refusal(f"has a schema that cannot be enforced: {problem.strip().splitlines()[0]:.300}")
        return cls(response_format, grammar)

    def is_met_by(self, text: str) -> bool:
        tokenizer = llguidance.LLTokenizer("byte")
        matcher = llguidance.LLMatcher(tokenizer, self.grammar, log_level=0)
        return matcher.consume_tokens(tokenizer.tokenize_str(text)) and matcher.is_accepting()


def _refusal(problem: str) -> FieldError:
    return FieldError(f"`response_format` {problem}.", "response_format")


class Vocabulary:
    """A model's tokens as llguidance reads them. That takes a second for a large model, so it waits for a schema."""

    def __init__(self, template: ChatTemplate, stop_tokens: Sequence[int], thinking: bool | None) -> None:
        self.tokenizer: PreTrainedTokenizerBase = template.tokenizer
        self.starts_in_thought, self._stop_tokens, self._thinking = bool(template.open_thought), stop_tokens, thinking

    @functools.cached_property
    def for_matching(self) -> llguidance.LLTokenizer:
        return llguidance.hf.from_tokenizer(self.tokenizer, eos_token=list(self._stop_tokens))

    @functools.cached_property
    def thought_openers(self) -> list[int]:
        added = self.tokenizer.added_tokens_decoder.items() if self._thinking is not False else ()
        return [id for id, token in added if any(mark.startswith(token.content) for mark in MARKS)]


class SchemaMask:
    """The logits processor for one reply. Thoughts are free. It follows the ids that it gets, so beams can share it."""

    def __init__(self, schema: Schema, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._matcher = llguidance.LLMatcher(vocabulary.for_matching, schema.grammar, log_level=0)
        self._prompt_length: int | None = None
        self._consumed: list[int] = []

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._prompt_length = self._prompt_length or ids.shape[1]
        allowed = [self._allowed(row, scores.shape[1]) for row in ids[:, self._prompt_length :].tolist()]
        return scores.masked_fill(~torch.stack(allowed).to(scores.device), -torch.inf)

    def _allowed(self, generated: list[int], width: int) -> torch.Tensor:
        matcher, allowed = self._matcher, torch.zeros(width, dtype=torch.bool)
        stop_tokens = self._vocabulary.for_matching.eos_tokens
        # After its stop token, a row of a batch is only padded.
        if (answer := self._after_thoughts(generated)) is None or not set(stop_tokens).isdisjoint(answer):
            return ~allowed
        shared = common_prefix_length(self._consumed, answer)
        if shared < len(self._consumed):
            matcher.rollback(len(self._consumed) - shared)
        self._consumed = answer[: shared + matcher.try_consume_tokens(answer[shared:])]
        mask = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)[:width]
        if matcher.is_error():
            raise InputError("its `response_format` is too complex to follow. Simplify the schema.")
        allowed[: len(mask)] = mask > 0
        if not generated:
            allowed[self._vocabulary.thought_openers] = True
        return allowed

    def _after_thoughts(self, generated: list[int]) -> list[int] | None:
        """None while the model thinks."""
        vocabulary = self._vocabulary
        if not (vocabulary.starts_in_thought or (generated and generated[0] in vocabulary.thought_openers)):
            return generated

        def has_closed(length: int) -> bool:
            text = vocabulary.tokenizer.decode(generated[:length])
            return any(mark in text for mark in MARKS.values())

        if not has_closed(len(generated)):
            return None
        return generated[bisect.bisect_left(range(len(generated)), True, key=has_closed) :]
