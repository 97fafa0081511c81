"""A processor's chat template, used so that users' text stays text."""

import re
from collections.abc import Sequence
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens, render_jinja_template

from ..errors import InputError
from .messages import Message

_PROBE: list[Message] = [
    {"role": "user", "content": [{"type": "text", "text": "question"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "reply"}]},
]
# What `mark_control_tokens` puts in front of a control token that is to stay text.
_MARK = mark_control_tokens("token", re.compile("token"))[0]


def lacks_bos(template: str, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the template leaves it to the tokenizer to add the BOS."""
    if tokenizer.bos_token is None or tokenizer.encode("text")[0] != tokenizer.bos_token_id:
        return False
    [text], _ = render_jinja_template([_PROBE], chat_template=template, **tokenizer.special_tokens_map)
    return not text.startswith(tokenizer.bos_token)


class ChatTemplate:
    """Renders and tokenises chats. Control tokens in a message, `<image>` among them, stay plain text."""

    def __init__(self, processor: ProcessorMixin) -> None:
        if not isinstance(processor, ProcessorMixin):
            raise TypeError(
                f"Expected a processor, but got a {type(processor).__name__}. Load it with `AutoProcessor`, after "
                "`import transformers_vilamr`."
            )
        self.tokenizer = processor.tokenizer
        self.template = processor._resolve_chat_template(None)
        self._bos = [self.tokenizer.bos_token_id] if lacks_bos(self.template, self.tokenizer) else []
        self._special_tokens = self.tokenizer.special_tokens_map
        control_tokens = sorted(self.tokenizer._get_control_tokens(self.template), key=len, reverse=True)
        self._control_pattern = re.compile("|".join(map(re.escape, control_tokens)))

        closing = self._control_pattern.search(self.render(_PROBE).rpartition("reply")[2])
        # LLaVA's template ends a reply with a space alone.
        self.closes_replies = closing is not None
        self.stop_token = closing.group() if closing else self.tokenizer.eos_token
        self.stop_token_id = self.tokenizer.convert_tokens_to_ids(self.stop_token)

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        """The chat as text, with one placeholder for each image or clip."""
        marked = [
            {"role": message["role"], "content": [self._mark(part) for part in message["content"]]}
            for message in messages
        ]
        try:
            [text], _ = render_jinja_template(
                [marked],
                chat_template=self.template,
                add_generation_prompt=add_generation_prompt,
                **self._special_tokens,
            )
        except jinja2.TemplateError as error:
            raise InputError(f"the model's chat template refuses it: {error}") from None
        return text

    def _mark(self, part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] == "text":
            return {"type": "text", "text": mark_control_tokens(part["text"], self._control_pattern)}
        return {"type": part["type"]}

    def replace(self, text: str, placeholder: str, replacements: Sequence[str]) -> str:
        """Replace the placeholders that the template wrote, in order."""
        remaining = iter(replacements)
        return re.sub(f"(?<!{_MARK}){re.escape(placeholder)}", lambda found: next(remaining, found[0]), text)

    def tokenize(self, text: str) -> list[int]:
        if _MARK in text:
            return self._bos + encode_marked_chat(self.tokenizer, text)
        return self._bos + self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def for_processor(self, texts: list[str]) -> dict[str, Any]:
        """The arguments with which the processor itself tokenises rendered chats in the same way."""
        if not any(_MARK in text for text in texts):
            return {"text": texts, "add_special_tokens": bool(self._bos)}
        bos = self.tokenizer.decode(self._bos)
        return {"text": [bos + text for text in texts], "add_special_tokens": False, "sanitize_control_tokens": True}
