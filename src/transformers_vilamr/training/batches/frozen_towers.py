"""Running frozen image encoders ahead of the forward pass, so that each image needs them only once."""

import dataclasses
import functools
import itertools
from collections.abc import Container, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel, ProcessorMixin

from ...model.grafting import GraftHeadMixin
from ...model.modeling_vilamr import ViLaMRPreTrainedModel
from ...runs.fingerprints import digest, weights_digest
from ...runtime.cpu_attention import use_fast_vision_attention
from ...runtime.devices import Tensors
from ...runtime.image_features import as_encoder_output, concatenate, encode_images
from ...runtime.views import inference_view
from ..trainable import find_towers
from .feature_cache import CacheWriter, FeatureCache

_SETTINGS_WITHOUT_EFFECT = {"text_config", "_name_or_path", "architectures", "source_models", "dtype", "use_cache"}
_SETTINGS_WITHOUT_EFFECT |= {"num_prefix_tokens", "use_gate", "conv_feature_norm"}  # The connector's.
# The cache outlives releases. Raise this when decoding, resizing or a tower's forward pass changes the features.
_FEATURES_VERSION = 1


@dataclasses.dataclass
class BatchImage:
    """One of a batch's images, with its cached features or else its pixels."""

    key: str
    features: Tensors | None = None
    pixels: Tensors | None = None


def features_fingerprint(model: PreTrainedModel, processor: ProcessorMixin, dtype: torch.dtype | None) -> str:
    """A digest of all that features depend on, apart from the image."""

    def relevant(settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        return {
            name: relevant(value)
            for name, value in settings.items()
            if name not in _SETTINGS_WITHOUT_EFFECT and not str(name).endswith("_token_id")
        }

    settings = [_FEATURES_VERSION, relevant(model.config.to_dict()), processor.image_processor.to_dict(), dtype]
    return digest([*settings, *map(weights_digest, find_towers(model).values())])


class FrozenTowers:
    """For a ViLaMR the features are the towers' own. For another VLM they are what its projector makes of them."""

    def __init__(self, model: PreTrainedModel, cache: FeatureCache | None, dtype: torch.dtype | None) -> None:
        self.model = model
        self.cache = CacheWriter(cache) if cache else None
        self.dtype = dtype  # Of autocast, if it is on.

    def model_inputs(self, images: Sequence[BatchImage], seen_once: Container[str]) -> dict[str, Any]:
        features = {image.key: image.features for image in images if image.features}
        missing = {}
        if self.cache:
            self.cache.drain()
        for image in (image for image in images if image.key not in features and image.pixels):
            # The loader reads ahead, so an earlier step may have stored it since.
            if self.cache and (stored := self.cache.get(image.key)):
                features[image.key] = stored
            else:
                missing[image.key] = image.pixels or {}
        if missing:
            features |= dict(zip(missing, self._encode(list(missing.values())), strict=True))
        for key in missing:
            if self.cache and key not in seen_once:
                self.cache.put(key, features[key])
        return self._as_inputs([features[image.key] for image in images])

    @functools.cached_property
    def _view(self) -> PreTrainedModel:
        """Made at the first use, when the model is on its device."""
        use_fast_vision_attention(view := inference_view(self.model))
        return view

    @torch.no_grad()
    def _encode(self, images: list[Tensors]) -> list[Tensors]:
        base, device = self._view.base_model, self.model.device
        with torch.autocast(device.type, self.dtype, enabled=self.dtype is not None):
            if not isinstance(self.model, ViLaMRPreTrainedModel):
                features = encode_images(self._view, images, getattr(base, "get_tower_features", None))
            else:
                features = []
                for batch in itertools.batched(images, 1 if device.type == "cpu" else len(images), strict=True):
                    inputs = {name: tensor.to(device) for name, tensor in concatenate(batch).items()}
                    views = base.get_tower_features(**inputs).split([len(image["pixel_values"]) for image in batch])
                    features += [{"tower_features": its_views} for its_views in views]
        return [{name: tensor.to(self.dtype) for name, tensor in image.items()} for image in features]

    def _as_inputs(self, images: list[Tensors]) -> dict[str, Any]:
        if isinstance(self.model, ViLaMRPreTrainedModel):
            views = [image["tower_features"].to(self.model.device) for image in images]
            return {"tower_features": torch.cat(views) if views else self._no_views()}
        if not images:
            return {}
        output = as_encoder_output(images, self.model.device)
        has_gate_to_run = isinstance(self.model, GraftHeadMixin)
        return {"tower_features": output} if has_gate_to_run else {"mm_encoder_outputs": {"image": output}}

    def _no_views(self) -> torch.Tensor:
        """A text-only batch still runs the connector, or its rank would miss the connector's gradient exchange."""
        config = self.model.config
        channels = config.vision_config.hidden_size + self.model.base_model.conv_tower.hidden_size
        return torch.zeros(0, config.grid_size**2, channels, device=self.model.device)
