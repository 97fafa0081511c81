"""A Transformers model with its processor, as both local back ends see it."""

import copy
from collections.abc import Sequence
from typing import Any

from transformers import GenerationConfig, PreTrainedModel, ProcessorMixin

from .. import media
from ..chat.encoder import ChatTokenizer
from ..chat.media_inputs import MediaProcessor
from ..chat.messages import Message, media_parts
from ..errors import InputError
from .requests import Completion

_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p")


def context_length(model: PreTrainedModel) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def stop_token_ids(config: GenerationConfig, chat: ChatTokenizer) -> list[int]:
    """The config's, and the token with which the chat template ends a reply."""
    configured = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    return [token for token in dict.fromkeys([*configured, chat.stop_token_id]) if token is not None]


class LocalModel:
    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin, options: dict[str, Any]) -> None:
        self.model = model
        self.chat = ChatTokenizer(processor)
        self.media = MediaProcessor(processor)
        self.context_length = context_length(model)

        self.config = copy.deepcopy(model.generation_config)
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
        self.config.eos_token_id = stop_token_ids(self.config, self.chat)

    def check(self, messages: list[Message], reserved_tokens: int) -> None:
        length = reserved_tokens
        for part in media_parts(messages):
            self.media.placeholder(part["type"])
            is_image = part["type"] == "image"
            medium = self.media.image_layout(media.check_image(part["image"])) if is_image else self.media.prepare(part)
            length += medium.num_tokens - 1
        length += len(self.chat.tokenize(self.chat.render(messages, add_generation_prompt=True)))
        if self.context_length and length >= self.context_length:
            remedy = "Shorten it, or lower `max_description_tokens`" if reserved_tokens else "Shorten it"
            raise InputError(f"its prompt takes {length} tokens, but the model reads {self.context_length}. {remedy}.")

    def room_for_reply(self, prompt_length: int, max_new_tokens: int) -> int:
        if not self.context_length:
            return max_new_tokens
        return min(max_new_tokens, max(self.context_length - prompt_length, 1))

    def decode(self, ids: Sequence[int]) -> str:
        ids = ids[:-1] if ids and ids[-1] in self.config.eos_token_id else ids
        return self.chat.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def completion(self, ids: Sequence[int], logprobs: Sequence[float] | None, context: object = None) -> Completion:
        stopped = bool(ids) and ids[-1] in self.config.eos_token_id
        token_logprobs = None
        if logprobs is not None:
            texts = [self.chat.tokenizer.decode([token]) for token in ids[: len(ids) - stopped]]
            token_logprobs = list(zip(texts, logprobs, strict=False))
        return Completion(self.decode(ids), len(ids), "stop" if stopped else "length", token_logprobs, context)
