"""What a run records of the model or endpoint that answers it."""

from typing import Any
from urllib.parse import urlsplit

lazy from transformers import PreTrainedModel, ProcessorMixin

from ..chat.prompts import choose_thinking
from ..runs.fingerprints import digest, model_fingerprint
from .endpoint import Endpoint
lazy from ..chat.template import ChatTemplate


def model_settings(
    model: PreTrainedModel | Endpoint, processor: ProcessorMixin | None, thinking: bool | None = None
) -> dict[str, Any]:
    """Equal for models that give the same replies. An endpoint's path and body may hold a key, so only digests show."""
    settings: dict[str, Any]
    if isinstance(model, Endpoint):
        request = digest([model.url.rstrip("/"), dict(model.extra_body), model.token_cap_field])
        settings = {"endpoint": urlsplit(model.url).netloc, "endpoint_model": model.model, "request_digest": request}
    else:
        settings, thinking = model_fingerprint(model, processor), choose_thinking(processor, thinking)
        if ChatTemplate(processor, thinking).first_prompt == ChatTemplate(processor).first_prompt:
            thinking = None  # It changes no prompt.
    return settings if thinking is None else settings | {"thinking": thinking}
