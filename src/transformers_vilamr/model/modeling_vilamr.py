"""PyTorch ViLaMR model."""

import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoModel, Cache, GenerationMixin, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import (
    BaseModelOutputWithPooling,
    MultimodalBaseModelOutputWithPast,
    MultimodalCausalLMOutputWithPast,
)
from transformers.modeling_utils import slice_logits_to_keep
from transformers.processing_utils import Unpack
from transformers.utils import TransformersKwargs, can_return_tuple, torch_compilable_check
from transformers.utils.deprecation import deprecate_kwarg

from .adapter_base import AdapterBaseMixin
from .configuration_vilamr import ViLaMRConfig
from .connector import ViLaMRConnector
from .errors import InputError
from .model_card import ModelCardMixin
from .remote_code import InstalledCodeMixin
from .towers import ViLaMRConvTower, build_vision_tower, init_bare_conv_parameters


class ViLaMRModelMixin(AdapterBaseMixin, InstalledCodeMixin):
    """What the paper's form and the grafts by subclass both add to `PreTrainedModel`."""

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)  # type: ignore[misc]
        init_bare_conv_parameters(module)

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        """Refuse an adapter that does not fit. Transformers only warns, and the model then answers as its base does."""
        report = super().load_adapter(*args, **kwargs)  # type: ignore[misc]
        if report is not None and (report.missing_keys or report.unexpected_keys):
            raise InputError(
                f"The adapter does not fit this model, which has no place for {sorted(report.unexpected_keys)[:3]} "
                f"and misses {sorted(report.missing_keys)[:3]} (three at most are shown). "
                "Load it onto the model that it was tuned from."
            )
        return report


class ViLaMRPreTrainedModel(ViLaMRModelMixin, PreTrainedModel):
    config: ViLaMRConfig
    base_model_prefix = "model"
    input_modalities = ("image", "text")
    supports_gradient_checkpointing = True
    _no_split_modules = ["ViLaMRConnector", "ViLaMRConvTower"]
    # The connector's updates are small enough to round away in half precision.
    _keep_in_fp32_modules_strict = ["connector"]
    # Quantisers skip the modules in this list, and they match a module by its whole path.
    _keep_in_fp32_modules = ["connector", "model.connector"]

    _supports_flash_attn = True
    _supports_sdpa = True
    _supports_flex_attn = True
    _supports_attention_backend = True
    _can_compile_fullgraph = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, ViLaMRConnector) and module.prefix is not None:
            init.trunc_normal_(module.prefix, std=self.config.initializer_range)


class ViLaMRModel(ViLaMRPreTrainedModel):
    """A ViT and a ConvNeXt joined to a language model by a gated connector, without the language modelling head."""

    def __init__(self, config: ViLaMRConfig) -> None:
        super().__init__(config)
        self.vision_tower = build_vision_tower(config)
        self.conv_tower = ViLaMRConvTower(config)
        self.connector = ViLaMRConnector(config, self.vision_tower.config.hidden_size, self.conv_tower.hidden_size)
        self.language_model = AutoModel.from_config(config.text_config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.language_model.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.language_model.set_input_embeddings(value)

    def get_tower_features(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """Run both towers: (views, channels, side, side) -> (views, cells, ViT channels + conv channels)."""
        conv_pixels = pixel_values
        if pixel_values.shape[1] > 3:  # The image processor has folded a larger view into the further channels.
            pixel_values, folded = pixel_values[:, :3], pixel_values[:, 3:]
            conv_pixels = F.pixel_shuffle(folded, math.isqrt(folded.shape[1] // 3))
        is_resized = self.config.image_size != self.vision_tower.config.image_size
        vision_kwargs = {"interpolate_pos_encoding": True} if is_resized else {}
        vision = self.vision_tower(pixel_values, return_dict=True, **vision_kwargs).last_hidden_state
        vision = vision[:, -(self.config.grid_size**2) :]  # Class and register tokens come first.
        conv = self.conv_tower(conv_pixels, (self.config.grid_size,) * 2)
        return torch.cat([vision, conv.to(vision.device)], dim=-1)

    @can_return_tuple
    def get_image_features(
        self,
        pixel_values: torch.Tensor | None = None,
        tower_features: torch.Tensor | None = None,
        **kwargs: Unpack[TransformersKwargs],
    ) -> tuple | BaseModelOutputWithPooling:
        """Embed images, from their pixels or from `get_tower_features`. `pooler_output` has one entry a view."""
        if tower_features is None:
            if pixel_values is None:
                raise ValueError("You must specify pixel_values or tower_features")
            tower_features = self.get_tower_features(pixel_values)
        embeddings = self.connector(tower_features)
        return BaseModelOutputWithPooling(last_hidden_state=embeddings, pooler_output=list(embeddings))

    def get_placeholder_mask(
        self, input_ids: torch.Tensor | None, inputs_embeds: torch.Tensor, image_features: torch.Tensor
    ) -> torch.Tensor:
        if input_ids is None:
            image_token = torch.tensor(self.config.image_token_id, device=inputs_embeds.device)
            is_placeholder = (inputs_embeds == self.get_input_embeddings()(image_token)).all(-1)
        else:
            is_placeholder = input_ids == self.config.image_token_id
        num_placeholders = is_placeholder.sum()
        torch_compilable_check(
            num_placeholders == len(image_features),
            lambda: (
                f"Image features and image tokens do not match, tokens: {num_placeholders}, "
                f"features: {len(image_features)}"
            ),
        )
        return is_placeholder.unsqueeze(-1).to(inputs_embeds.device)

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        pixel_values: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        tower_features: torch.Tensor | None = None,
        mm_encoder_outputs: dict[str, BaseModelOutputWithPooling] | None = None,
        **kwargs: Unpack[TransformersKwargs],
    ) -> tuple | MultimodalBaseModelOutputWithPast:
        r"""
        pixel_values (`torch.Tensor` of shape `(views, channels, side, side)`, *optional*):
            The views of all images in the batch, in the order of their placeholders.
        tower_features (`torch.Tensor` of shape `(views, cells, channels)`, *optional*):
            The output of `get_tower_features`, in place of `pixel_values`, so that frozen towers need not run again.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("You must specify exactly one of input_ids or inputs_embeds")
        image_outputs = (mm_encoder_outputs or {}).get("image")
        if sum(source is not None for source in (pixel_values, tower_features, image_outputs)) > 1:
            raise ValueError("You can specify only one of pixel_values, tower_features and mm_encoder_outputs")

        if inputs_embeds is None:
            inputs_embeds = self.get_input_embeddings()(input_ids)

        image_features = None  # (placeholders, hidden)
        if image_outputs is not None:
            image_features = torch.cat(list(image_outputs.pooler_output))
        elif pixel_values is not None or tower_features is not None:
            image_outputs = self.get_image_features(pixel_values, tower_features, return_dict=True)
            # Even with no views the loss depends on the connector, so a text-only rank joins its gradient exchange.
            image_features = image_outputs.last_hidden_state.flatten(0, 1)
        if image_features is not None:
            placeholders = self.get_placeholder_mask(input_ids, inputs_embeds, image_features)
            inputs_embeds = inputs_embeds.masked_scatter(placeholders, image_features.to(inputs_embeds))

        outputs = self.language_model(
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            return_dict=True,
            **kwargs,
        )
        return MultimodalBaseModelOutputWithPast(
            last_hidden_state=outputs.last_hidden_state,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            image_outputs=image_outputs,
        )


class ViLaMRForConditionalGeneration(ModelCardMixin, ViLaMRPreTrainedModel, GenerationMixin):
    """`ViLaMRModel` with a language modelling head."""

    _tp_plan = {"lm_head": "colwise_gather_output"}

    def __init__(self, config: ViLaMRConfig) -> None:
        super().__init__(config)
        self.model = ViLaMRModel(config)
        embeddings = self.model.get_input_embeddings()
        self.lm_head = nn.Linear(embeddings.embedding_dim, embeddings.num_embeddings, bias=config.lm_head_bias)
        # Language models differ in what they call their embeddings. vLLM builds this class around a stub that has none.
        if embeddings_name := next((name for name, module in self.named_modules() if module is embeddings), None):
            self._tied_weights_keys = {"lm_head.weight": f"{embeddings_name}.weight"}
        self.post_init()

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def get_image_features(
        self, pixel_values: torch.Tensor, **kwargs: Unpack[TransformersKwargs]
    ) -> tuple | BaseModelOutputWithPooling:
        return self.model.get_image_features(pixel_values, **kwargs)

    def _prepare_multimodal_encoder_kwargs_for_generation(self, model_kwargs: dict[str, Any]) -> dict[str, Any]:
        # `generate` encodes pixels only. It would drop `tower_features`, and answer without the image.
        if model_kwargs.get("pixel_values") is None:
            model_kwargs.pop("pixel_values", None)
            if (tower_features := model_kwargs.get("tower_features")) is not None:
                image_outputs = self.model.get_image_features(tower_features=tower_features, return_dict=True)
                model_kwargs["mm_encoder_outputs"] = {"image": image_outputs}
        return super()._prepare_multimodal_encoder_kwargs_for_generation(model_kwargs)

    def _rescale_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """Do what the language model's own head does after its projection."""
        text_config = self.config.get_text_config()
        if scale := getattr(text_config, "logit_scale", None):  # Cohere
            logits = logits * scale
        if divisor := getattr(text_config, "logits_scaling", None):  # Granite
            logits = logits / divisor
        if cap := getattr(text_config, "final_logit_softcapping", None):  # Gemma
            logits = torch.tanh(logits / cap) * cap
        return logits

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        pixel_values: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        tower_features: torch.Tensor | None = None,
        mm_encoder_outputs: dict[str, BaseModelOutputWithPooling] | None = None,
        labels: torch.Tensor | None = None,
        logits_to_keep: int | torch.Tensor = 0,
        **kwargs: Unpack[TransformersKwargs],
    ) -> tuple | MultimodalCausalLMOutputWithPast:
        outputs = self.model(
            input_ids=input_ids,
            pixel_values=pixel_values,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            tower_features=tower_features,
            mm_encoder_outputs=mm_encoder_outputs,
            return_dict=True,
            **kwargs,
        )
        logits = self._rescale_logits(self.lm_head(slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep)))

        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)

        return MultimodalCausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            image_outputs=outputs.image_outputs,
        )
