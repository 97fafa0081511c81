"""What a run records of the model or endpoint that answers it."""

from urllib.parse import urlsplit

lazy from transformers import PreTrainedModel, ProcessorMixin

from ..runs.fingerprints import digest, model_fingerprint
from .endpoint import Endpoint


def model_settings(model: PreTrainedModel | Endpoint, processor: ProcessorMixin | None) -> dict[str, str]:
    """Equal for models that give the same replies. An endpoint's path and body may hold a key, so only digests show."""
    if not isinstance(model, Endpoint):
        return model_fingerprint(model, processor)
    request = digest([model.url.rstrip("/"), dict(model.extra_body), model.token_cap_field])
    return {"endpoint": urlsplit(model.url).netloc, "endpoint_model": model.model, "request_digest": request}
