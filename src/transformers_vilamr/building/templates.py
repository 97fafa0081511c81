"""Chat templates that take images, made from a language model's own."""

from transformers import PreTrainedTokenizerBase

from ..data.tokenization import lacks_bos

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


def template_with_images(tokenizer: PreTrainedTokenizerBase) -> str:
    """The tokenizer's template, or a plain one if it has none, taking `{"type": "image"}` parts too."""
    template = _FLATTEN_CONTENT + (tokenizer.get_chat_template() if tokenizer.chat_template else _PLAIN_CHAT)
    # TRL tokenises chats without special tokens, so only a BOS in the template reaches every caller.
    return "{{- bos_token -}}" + template if lacks_bos(template, tokenizer) else template
