"""A processor's chat template, used so that users' text stays text."""

import copy
import functools
import re
from collections.abc import Sequence
from typing import Any

import jinja2
from transformers import GenerationConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens, render_jinja_template

from ..errors import InputError
from .messages import Message
from .thoughts import MARKS, open_thought, split_thoughts, thoughts_and_reply

_QUESTION: Message = {"role": "user", "content": [{"type": "text", "text": "QUESTION"}]}
_REPLY: Message = {"role": "assistant", "content": [{"type": "text", "text": "REPLY"}]}
# What `mark_control_tokens` puts in front of a control token that is to stay text.
_MARK = mark_control_tokens("token", re.compile("token"))[0]
# Processors build the tokens around images and tiles from pieces, so these are told by name.
_MEDIA_TOKEN = re.compile(r"im(?:a)?ge?|vision|video|audio|row_\d", re.IGNORECASE)


def lacks_bos(template: str, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the template leaves it to the tokenizer to add the BOS."""
    if tokenizer.bos_token is None or tokenizer.encode("text")[0] != tokenizer.bos_token_id:
        return False
    [text], _ = render_jinja_template([[_QUESTION, _REPLY]], chat_template=template, **tokenizer.special_tokens_map)
    return not text.startswith(tokenizer.bos_token)


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(first), len(second)))


class ChatTemplate:
    """
    Renders and tokenises chats. In a message, the tokens that structure a chat or stand for media stay plain text.

    Args:
        thinking: Whether the model is asked to think, where the template can say so. None leaves that to the template.
    """

    def __init__(self, processor: ProcessorMixin, thinking: bool | None = None) -> None:
        if not isinstance(processor, ProcessorMixin):
            raise TypeError(
                f"Expected a processor, but got a {type(processor).__name__}. Load it with `AutoProcessor`, after "
                "`import transformers_vilamr`."
            )
        if processor.chat_template is None:
            raise InputError(f"This {type(processor).__name__} has no chat template. Use an instruction-tuned model.")
        self.tokenizer = processor.tokenizer
        self.template = processor._resolve_chat_template(None)
        self._bos = [self.tokenizer.bos_token_id] if lacks_bos(self.template, self.tokenizer) else []
        self._variables = self.tokenizer.special_tokens_map | thinking_variables(self.template, thinking)

        chat = self._fill([_QUESTION, _REPLY, _QUESTION, _REPLY])
        self.first_prompt = self._fill([_QUESTION], add_generation_prompt=True)
        named = [value for value in (vars(processor) | self._variables).values() if isinstance(value, str)]
        written = "\0".join([self.template, chat, self.first_prompt, *named])
        # The others, such as Qwen's `<|box_start|>`, are words of a reply.
        self.structure_tokens = [
            token
            for token in self.tokenizer._get_control_tokens(self.template)
            if token in written or _MEDIA_TOKEN.search(token)
        ]
        longest_first = sorted(self.structure_tokens, key=len, reverse=True)
        self.structure = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

        _, after_first_reply, after_last_reply = chat.split("REPLY")
        closing = self.structure.findall(after_last_reply, 0, common_prefix_length(after_first_reply, after_last_reply))
        # LLaVA's template ends a reply with a space alone.
        self.closes_replies = bool(closing)
        self.stop_token = closing[-1] if closing else self.tokenizer.eos_token
        self.stop_token_id = self.tokenizer.convert_tokens_to_ids(self.stop_token)
        self.open_thought = open_thought(self.first_prompt)
        last_turn = self.first_prompt.rindex("QUESTION")
        openings = [place for mark in MARKS if (place := self.first_prompt.find(mark, last_turn)) > 0]
        self._before_thought = self.first_prompt[: min(openings, default=None)]
        first_reply = chat.partition("REPLY")[0]
        # What the template writes between a generation prompt and the reply's text, such as a space.
        self.reply_opening = first_reply[common_prefix_length(first_reply, self.first_prompt) :]
        self.refuses_thoughts = thinking is False and "enable_thinking" in self.template
        self._writes_thoughts = "THOUGHTS" in self._fill([_QUESTION, _REPLY | {"reasoning_content": "THOUGHTS"}])

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        """The chat as text, with one placeholder for each image or clip."""
        return self._fill([self._marked(message) for message in messages], add_generation_prompt)

    def _fill(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        try:
            [text], _ = render_jinja_template(
                [messages], chat_template=self.template, add_generation_prompt=add_generation_prompt, **self._variables
            )
        except jinja2.TemplateError as error:
            raise InputError(f"the model's chat template refuses it: {error}") from None
        return text

    def _marked(self, message: Message) -> Message:
        parts = [{key: part[key] for key in ("type", "text") if key in part} for part in message["content"]]
        marked = mark_control_tokens({"role": message["role"], "content": parts}, self.structure)
        thoughts, reply = thoughts_and_reply(message)
        # Thoughts stay in the text if they came there, and the template has no field and no tokens for them.
        if thoughts is None or not (self._writes_thoughts or marked["content"] != parts):
            return marked
        fields = {"reasoning_content": thoughts or None, "content": [{"type": "text", "text": reply}]}
        return marked | mark_control_tokens(fields, self.structure)

    def render_reply(self, message: Message) -> str:
        """What the model is to generate after a generation prompt, with the stop token if the template writes one."""
        whole, prompt = self.render([_QUESTION, message]), self.first_prompt
        if self.closes_replies:
            whole = "".join(whole.rpartition(self.stop_token)[:2])
        # The prompt may end in a thought, empty or open, that the template leaves out of a finished turn.
        start = len(prompt) if whole.startswith(prompt) else len(self._before_thought)
        if not whole.startswith(prompt[:start]):
            raise InputError("the chat template does not start a reply with its own generation prompt.")
        written = whole[start:].rstrip()
        thoughts = mark_control_tokens(thoughts_and_reply(message).thoughts or "", self.structure)
        if self.open_thought and MARKS[self.open_thought] not in written:
            return f"{thoughts}{MARKS[self.open_thought]}{written}"
        if self.open_thought:
            return written.lstrip().removeprefix(self.open_thought) if start < len(prompt) else written
        if thoughts and not (self._writes_thoughts or split_thoughts(written).thoughts):
            opening = next((mark for mark in MARKS if self.structure.match(mark)), "<think>")
            reply = written.removeprefix(self.reply_opening)
            return f"{self.reply_opening}{opening}\n{thoughts}\n{MARKS[opening]}{reply}"
        return written

    def replace(self, text: str, placeholder: str, replacements: Sequence[str]) -> str:
        """Replace the placeholders that the template wrote, in order."""
        remaining = iter(replacements)
        return re.sub(f"(?<!{_MARK}){re.escape(placeholder)}", lambda found: next(remaining, found[0]), text)

    def tokenize(self, text: str) -> list[int]:
        if _MARK in text:
            return self._bos + encode_marked_chat(self._own_tokenizer, text)
        return self._bos + self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    @functools.cached_property
    def _own_tokenizer(self) -> PreTrainedTokenizerBase:
        """Spelling out a special token flips a switch in the tokenizer, which other threads may be using."""
        return copy.deepcopy(self.tokenizer)

    def for_processor(self, texts: list[str]) -> dict[str, Any]:
        """The arguments with which the processor itself tokenises rendered chats in the same way."""
        if not any(_MARK in text for text in texts):
            return {"text": texts, "add_special_tokens": bool(self._bos)}
        bos = self.tokenizer.decode(self._bos)
        return {"text": [bos + text for text in texts], "add_special_tokens": False, "sanitize_control_tokens": True}


def stop_token_ids(config: GenerationConfig, template: ChatTemplate) -> list[int]:
    """The config's, and the token with which the chat template ends a reply."""
    configured = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    return [token for token in dict.fromkeys([*configured, template.stop_token_id]) if token is not None]


def thinking_variables(template: str, thinking: bool | None) -> dict[str, Any]:
    if thinking is None:
        return {}
    # Mistral's and Inkling's templates have no switch, but some take an effort of none.
    if "enable_thinking" not in template and re.search(r"[\"']none[\"']", template):
        return {"reasoning_effort": "high" if thinking else "none"}
    return {"enable_thinking": thinking}
