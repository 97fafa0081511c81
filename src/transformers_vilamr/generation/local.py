"""A Transformers model with its processor, as both local back ends see it."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from transformers import GenerationConfig, PreTrainedModel, ProcessorMixin

from ..chat.encoder import ChatEncoder
from ..chat.messages import Message
from ..chat.prompts import choose_thinking
from ..chat.template import stop_token_ids
from ..chat.thoughts import MARKS, Split, split_thoughts
from ..errors import InputError
from ..runtime.families import context_length, family_of, short_context_length
from .requests import Alternatives, Completion
from .structure import Vocabulary

# Running out of memory again wastes one batch's prefill, so a larger batch is tried only this often.
_BATCHES_BEFORE_GROWING = 8
_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p")


class NaNLogitsError(InputError):
    """The model is at fault, not a request, so a run stops."""

    def __str__(self) -> str:
        return (
            "The model's logits are NaN. Either its weights are, as after a training run that diverged, or its "
            "activations overflow float16. Use an earlier checkpoint, or bfloat16 or float32."
        )


def likeliest(logits: torch.Tensor, counts: Sequence[int]) -> list[Alternatives]:
    """For each row of the logits, its `count` likeliest tokens with their log-probabilities."""
    if not any(counts):
        return [()] * len(counts)
    logprobs, tokens = logits.float().log_softmax(-1).topk(max(counts))
    rows = zip(tokens.tolist(), logprobs.tolist(), counts, strict=True)
    return [list(zip(ids[:count], values, strict=False)) for ids, values, count in rows]


class BatchSize:
    """The most requests that may run together. It halves when memory runs out, and grows back: the cause may pass."""

    def __init__(self, limit: int) -> None:
        self.current = self._limit = limit
        self._finished = 0

    def halve(self, failed_size: int) -> None:
        self.current, self._finished = failed_size // 2, 0

    def count_finished(self) -> None:
        self._finished += 1
        if self._finished >= _BATCHES_BEFORE_GROWING * self.current:
            self.current, self._finished = min(2 * self.current, self._limit), 0


class LocalModel:
    def __init__(
        self, model: PreTrainedModel, processor: ProcessorMixin, options: dict[str, Any], thinking: bool | None
    ) -> None:
        self.encoder = ChatEncoder(processor, family_of(model), choose_thinking(processor, thinking))
        self.model = model
        self.logits_processors = tuple(options.get("logits_processor") or ())
        self.context_length, self.short_context_length = context_length(model), short_context_length(model)
        tokenizer, marks = self.encoder.tokenizer, "".join([*MARKS, *MARKS.values()])
        special = {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        structure = special.keys() & set(self.encoder.template.structure_tokens)
        self._unspoken = {special[token] for token in structure if token not in marks}
        self._configure({name: value for name, value in options.items() if name != "logits_processor"})
        self.vocabulary = Vocabulary(
            self.encoder.template, self.config.eos_token_id, choose_thinking(processor, thinking)
        )

    def with_options(self, options: dict[str, Any]) -> Self:
        """The same model with these fields of `GenerationConfig` in place of its options."""
        other = copy.copy(self)
        other._configure(options)
        return other

    def _configure(self, options: dict[str, Any]) -> None:
        self.config = copy.deepcopy(self.model.generation_config)
        if unknown := sorted(options.keys() - vars(GenerationConfig()).keys()):
            raise InputError(f"`{unknown[0]}` is an option neither of `generate` nor of `GenerationConfig`.")
        if "max_length" in options:
            raise InputError("`max_length` would count the prompt too. Use `max_new_tokens`.")
        if options.get("num_return_sequences", 1) != 1:
            raise InputError("`generate` gives one reply an example. Repeat the example to get more.")
        # Greedy unless asked, whatever the checkpoint suggests. A sampling option is such a request.
        wants_sampling = options.get("temperature") != 0 and any(options.get(name) for name in _SAMPLING_OPTIONS)
        settings = {"do_sample": wants_sampling, "max_length": None, **options}
        if not settings["do_sample"]:
            settings |= dict.fromkeys(_SAMPLING_OPTIONS)
        self.config.update(**settings)
        self.config.eos_token_id = stop_token_ids(self.config, self.encoder.template)

    def check(self, messages: list[Message], reserved_tokens: int) -> int:
        chat = self.encoder.prompt(messages, self.encoder.media.layout)
        self.check_length(len(chat.ids), reserved_tokens)
        image_token = getattr(self.model.config, "image_token_id", None)
        return sum(token == image_token for span in chat.media for token in span.prepared.ids)

    def check_length(self, prompt_length: int, reserved_tokens: int = 0) -> None:
        length = prompt_length + reserved_tokens
        if self.context_length and length >= self.context_length:
            remedy = "Shorten it, or lower `max_description_tokens`" if reserved_tokens else "Shorten it"
            raise InputError(f"its prompt takes {length} tokens, but the model reads {self.context_length}. {remedy}.")

    def room_for_reply(self, prompt_length: int, max_new_tokens: int) -> int:
        if not self.context_length:
            return max_new_tokens
        return min(max_new_tokens, max(self.context_length - prompt_length, 1))

    def decode(self, ids: Sequence[int], cut_at: Sequence[str] = ()) -> Split:
        ids = ids[:-1] if ids and ids[-1] in self.config.eos_token_id else ids
        text = self.encoder.tokenizer.decode([token for token in ids if token not in self._unspoken])
        text = text[: min((text.index(stop) for stop in cut_at if stop in text), default=None)]
        return split_thoughts(self.encoder.template.open_thought + text)

    def completion(self, ids: Sequence[int], logprobs: Sequence[float] | None, context: object = None) -> Completion:
        stopped = bool(ids) and ids[-1] in self.config.eos_token_id
        token_logprobs = None
        if logprobs is not None:
            texts = [self.encoder.tokenizer.decode([token]) for token in ids[: len(ids) - stopped]]
            token_logprobs = list(zip(texts, logprobs, strict=False))
        thoughts, text = self.decode(ids)
        return Completion(text, len(ids), "stop" if stopped else "length", token_logprobs, context, thoughts, ids)
