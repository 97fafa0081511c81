"""Running frozen image encoders ahead of the forward pass, so that each image needs them only once."""

import dataclasses
import functools
from collections.abc import Container, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel, ProcessorMixin
from transformers.modeling_outputs import BaseModelOutputWithPooling

from ...chat.media_inputs import concatenate
from ...model.grafting import GraftHeadMixin
from ...model.modeling_vilamr import ViLaMRPreTrainedModel
from ...runs.fingerprints import digest, weights_digest
from ...runtime.cpu_attention import use_fast_vision_attention
from ...runtime.devices import Tensors
from ...runtime.families import DEEPSTACK
from ...runtime.views import inference_view
from ..trainable import find_towers
from .feature_cache import FeatureCache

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
        self.cache = cache
        self.dtype = dtype  # Of autocast, if it is on.

    def model_inputs(self, images: Sequence[BatchImage], seen_once: Container[str]) -> dict[str, Any]:
        features = {image.key: image.features for image in images if image.features}
        missing = {}
        for image in (image for image in images if image.key not in features and image.pixels):
            # The loader reads ahead, so an earlier step may have stored it since.
            if self.cache and (stored := self.cache.get(image.key)):
                features[image.key] = stored
            else:
                missing[image.key] = image.pixels or {}
        # On a CPU a batch is no faster, and takes more memory.
        batches = [[key] for key in missing] if self.model.device.type == "cpu" else [list(missing)]
        for keys in filter(None, batches):
            features |= dict(zip(keys, self._encode([missing[key] for key in keys]), strict=True))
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
        inputs = {name: tensor.to(device) for name, tensor in concatenate(images).items()}
        with torch.autocast(device.type, self.dtype, enabled=self.dtype is not None):
            if isinstance(self.model, ViLaMRPreTrainedModel):
                views = [len(image["pixel_values"]) for image in images]
                outputs = {"tower_features": base.get_tower_features(**inputs).split(views)}
            else:
                encode = base.get_tower_features if isinstance(self.model, GraftHeadMixin) else base.get_image_features
                output = encode(**inputs, return_dict=True)
                layers = enumerate(getattr(output, DEEPSTACK, None) or [])
                outputs = {"pooler_output": output.pooler_output} | {f"{DEEPSTACK}.{i}": layer for i, layer in layers}
        return [
            {name: values[index].to(self.dtype) for name, values in outputs.items()} for index in range(len(images))
        ]

    def _as_inputs(self, images: list[Tensors]) -> dict[str, Any]:
        def gather(name: str) -> list[torch.Tensor]:
            return [image[name].to(self.model.device) for image in images]

        if isinstance(self.model, ViLaMRPreTrainedModel):
            return {"tower_features": torch.cat(gather("tower_features")) if images else self._no_views()}
        if not images:
            return {}
        output = BaseModelOutputWithPooling(pooler_output=gather("pooler_output"))
        setattr(output, DEEPSTACK, [gather(f"{DEEPSTACK}.{layer}") for layer in range(len(images[0]) - 1)])
        if isinstance(self.model, GraftHeadMixin):  # Its gate is still to run.
            return {"tower_features": output}
        return {"mm_encoder_outputs": {"image": output}}

    def _no_views(self) -> torch.Tensor:
        """A text-only batch still runs the connector, or its rank would miss the connector's gradient exchange."""
        config = self.model.config
        channels = config.vision_config.hidden_size + self.model.base_model.conv_tower.hidden_size
        return torch.zeros(0, config.grid_size**2, channels, device=self.model.device)
