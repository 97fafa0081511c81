"""
What every graft by subclass shares.

Such a graft is its donor with two more modules, `conv_tower` and `conv_gate`, which change only the image tokens. A
family's file mixes these classes into the donor's config, base model and head, and says where the pixels are.
"""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from .configuration_vilamr import ConvBranchConfigMixin
from .connector import ViLaMRConvGate
from .model_card import ModelCardMixin
from .modeling_vilamr import ViLaMRModelMixin
from .towers import ViLaMRConvTower


@dataclasses.dataclass(init=False, repr=False, eq=False, kw_only=True)
class GraftConfigMixin(ConvBranchConfigMixin):
    """The donor's config, with the fields of the conv branch that `ViLaMRConfig` describes."""

    # The conv features are always standardised. The trainer reads this when it chooses their learning rate.
    conv_feature_norm: ClassVar[bool] = True

    @property
    def token_size(self) -> int:
        """The side, in pixels, of the square that one image token covers."""
        raise NotImplementedError


class _GraftMixin(ViLaMRModelMixin):
    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        """Transformers searches a class's source file for its experts, and would give ours only the slow kernel."""
        donor_class: Any = next(base for base in cls.__mro__ if base.__module__.startswith("transformers.models."))
        return donor_class._can_set_experts_implementation()


class GraftModelMixin(_GraftMixin):
    """The donor's base model, with the conv branch mixed into its image tokens."""

    config: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if issubclass(cls, PreTrainedModel):
            # `generate` and the trainers pass on only the inputs that these signatures name.
            for name in ("get_image_features", "forward"):
                setattr(cls, name, _with_signature(getattr(cls, name), getattr(super(), name)))

    def __init__(self, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        self.add_conv_branch()

    def add_conv_branch(self: Any) -> None:
        self.conv_tower = ViLaMRConvTower(self.config)
        self.conv_gate = ViLaMRConvGate(self.config, self.conv_tower.hidden_size)
        self._no_split_modules |= {"ViLaMRConvTower", "ViLaMRConvGate"}
        # As for the paper's connector: small updates must not round away, and quantisers must skip it.
        self._keep_in_fp32_modules_strict |= {"conv_gate"}
        self._keep_in_fp32_modules |= {"conv_gate", "model.conv_gate"}
        self.post_init()

    def split_views(self, *args: Any, **kwargs: Any) -> Iterable[torch.Tensor]:
        """
        From the arguments of `get_image_features`, each image or tile as (3, height, width), in the tokens' order.

        This default suits a donor whose `pixel_values` are whole views already.
        """
        return args[0] if args else kwargs["pixel_values"]

    def get_conv_features(self: Any, views: Iterable[torch.Tensor]) -> torch.Tensor:
        """Views of any sizes -> (tokens, conv channels), row by row in each view."""
        features = []
        for (_, height, width), alike in itertools.groupby(views, key=lambda view: view.shape):
            grid_shape = (height // self.config.token_size, width // self.config.token_size)
            cells = self.conv_tower(torch.stack(list(alike)), grid_shape).float()
            # Standardise each channel over the view, as `conv_feature_norm` does. The cells under one token share
            # their statistics, so that a view of a single token keeps its content.
            cells = cells.unflatten(-1, (-1, self.conv_tower.stack_size**2)).transpose(1, 2)
            features.append(F.layer_norm(cells, cells.shape[2:]).transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(features)

    def get_tower_features(self, *args: Any, **kwargs: Any) -> BaseModelOutputWithPooling:
        """
        All that happens to images before the gate, which can be cached while the towers are frozen.

        It takes and returns what `get_image_features` does, but each token is followed by its conv channels.
        """
        output = super().get_image_features(*args, **kwargs | {"return_dict": True})  # type: ignore[misc]
        conv = self.get_conv_features(self.split_views(*args, **kwargs))
        return _map_tokens(output, lambda tokens: torch.cat([tokens, conv.to(tokens)], dim=-1))

    def apply_gate(self, tower_features: BaseModelOutputWithPooling) -> BaseModelOutputWithPooling:
        """From the output of `get_tower_features` to that of `get_image_features`."""
        return _map_tokens(tower_features, lambda features: self.conv_gate(features).to(features.dtype))

    @can_return_tuple
    def get_image_features(self, *args: Any, **kwargs: Any) -> BaseModelOutputWithPooling:
        return self.apply_gate(self.get_tower_features(*args, **kwargs))

    @can_return_tuple
    def forward(self: Any, *args: Any, tower_features: BaseModelOutputWithPooling | None = None, **kwargs: Any) -> Any:
        """The donor's forward pass, which also takes `tower_features` in place of the pixels."""
        if tower_features is not None:
            # The gate runs here, since FSDP gathers its weights only during the forward pass.
            others = kwargs.get("mm_encoder_outputs") or {}
            kwargs["mm_encoder_outputs"] = others | {"image": self.apply_gate(tower_features)}
        output = super().forward(*args, **kwargs, return_dict=True)  # type: ignore[misc]
        if self.training and tower_features is None and kwargs.get("pixel_values") is None:
            # Add a zero that depends on the gate, so that a text-only rank joins the exchange of its gradients.
            states = output.last_hidden_state
            no_tokens = states.new_zeros(0, states.shape[-1] + self.conv_tower.hidden_size)
            output.last_hidden_state = states + self.conv_gate(no_tokens).sum().to(states)
        return output


class GraftHeadMixin(ModelCardMixin, _GraftMixin):
    """The donor's generating model, around a graft's base model."""

    base_model_class: ClassVar[type[GraftModelMixin]]

    def __init__(self: Any, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        # The donor's constructor has built its own base model. Extending that one spares building a second.
        self.model.__class__ = self.base_model_class
        self.model.add_conv_branch()
        self.post_init()


def _with_signature(method: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return method(self, *args, **kwargs)

    return wrapper


def _map_tokens(
    output: BaseModelOutputWithPooling, function: Callable[[torch.Tensor], torch.Tensor]
) -> BaseModelOutputWithPooling:
    """A copy with `function` applied to all tokens at once. `pooler_output` stays a tensor or a list, as it was."""
    entries, output = output.pooler_output, copy.copy(output)
    if isinstance(entries, torch.Tensor):
        output.pooler_output = function(entries.flatten(0, 1)).unflatten(0, entries.shape[:2])
    else:
        output.pooler_output = list(function(torch.cat(entries)).split([len(entry) for entry in entries]))
    return output
