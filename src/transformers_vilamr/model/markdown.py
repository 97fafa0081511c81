"""Users' text in a card. It stands apart from the model card, so that a data set's card does not wait for torch."""

import re

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$]")


def plain_text(text: str) -> str:
    """On one line, and with no effect in Markdown."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
