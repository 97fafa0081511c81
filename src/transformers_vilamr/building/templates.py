"""Chat templates that take images, made from a language model's own."""

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import get_training_chat_template

from ..chat.template import lacks_bos

# Text models' templates expect each message's content to be one string.
_FLATTEN_CONTENT = """\
{%- set flat = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- set turn = namespace(text="") -%}
    {%- if message.content is string or not message.content -%}
        {%- set turn.text = message.content or "" -%}
    {%- else -%}
        {%- for part in message.content -%}
            {%- set turn.text = turn.text + ("<image>\\n" if part.type == "image" else part.text) -%}
        {%- endfor -%}
    {%- endif -%}
    {%- set flat.messages = flat.messages + [dict(message, content=turn.text)] -%}
{%- endfor -%}
{%- set messages = flat.messages -%}
"""

_PLAIN_CHAT = """\
{%- for message in messages -%}
    {%- if message.role == "assistant" -%}
        {{- "ASSISTANT:" -}}{%- generation -%}{{- " " + message.content + eos_token -}}{%- endgeneration -%}
    {%- elif message.role == "user" -%}
        {{- "USER: " + message.content + "\\n" -}}
    {%- else -%}
        {{- message.content + "\\n" -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- "ASSISTANT:" -}}{%- endif -%}
"""

_TURNS = [
    {"role": role, "content": f"Message {index}."}
    for index, role in enumerate(["system", "user", "assistant", "user", "assistant"])
]
# With and without a system message, and ending in a question or in a reply.
_PROBES = [_TURNS[start:end] for start in (0, 1) for end in range(2, len(_TURNS) + 1)]


def template_with_images(tokenizer: PreTrainedTokenizerBase) -> str:
    """The tokenizer's template, or a plain one if it has none, taking `{"type": "image"}` parts too."""
    template = _FLATTEN_CONTENT + (_with_marked_replies(tokenizer) if tokenizer.chat_template else _PLAIN_CHAT)
    # TRL tokenises chats without special tokens, so only a BOS in the template reaches every caller.
    return "{{- bos_token -}}" + template if lacks_bos(template, tokenizer) else template


def _with_marked_replies(tokenizer: PreTrainedTokenizerBase) -> str:
    """
    TRL's copy of the template, with the markers that `assistant_only_loss` needs, if it writes the same chats.

    TRL swaps that copy in by itself only for a template that it knows word for word, which ours no longer is.
    """
    own = tokenizer.get_chat_template()
    try:
        marked = get_training_chat_template(tokenizer, require_prefix_preservation=False) or own
    except ValueError:  # TRL has no copy.
        return own
    is_same = all(_render(marked, probe, tokenizer) == _render(own, probe, tokenizer) for probe in _PROBES)
    return marked if is_same else own


def _render(template: str, messages: list[dict[str, str]], tokenizer: PreTrainedTokenizerBase) -> str | None:
    try:
        return tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=messages[-1]["role"] == "user", tokenize=False
        )
    except TemplateError:  # Some templates refuse a system message.
        return None
