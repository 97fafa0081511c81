"""The fork's tensor names, and ours."""

import re

# Where the fork keeps each tower. With this in front, a key of the tower's own release is one of the fork's.
FORK_VISION_TOWER = "model.vision_tower.vision_tower."
FORK_CONV_TOWER = "model.convnext_xxl.visual.trunk."

_PREFIXES = {
    f"{FORK_VISION_TOWER}vision_model.": "model.vision_tower.",
    FORK_VISION_TOWER: "model.vision_tower.",
    FORK_CONV_TOWER: "model.conv_tower.",
    "model.convnext_xxl.visual.head.": "model.conv_tower.head.",
    "model.mm_projector.proj_dn1.": "model.connector.vision_proj.",
    "model.mm_projector.proj_dn2.": "model.connector.conv_proj.",
    "model.mm_projector.gate.": "model.connector.gate.",
    "model.mm_projector.proj_up.": "model.connector.output_proj.",
    "model.mm_projector.register_token_embedding": "model.connector.prefix",
    "model.embed_tokens.": "model.language_model.embed_tokens.",
    "model.layers.": "model.language_model.layers.",
    "model.norm.": "model.language_model.norm.",
}

_UNUSED = {
    r"model\.vision_tower\.(post_layernorm|visual_projection)\.\w+": "past the ViT's feature layer",
    r"model\.vision_tower\.(text_model\..+|text_projection\.weight|logit_scale)": "CLIP's text side",
    r"model\.conv_tower\.(stages\.3|norm_pre|head)\..+": "past the ConvNeXt's feature stage",
    r".+\.(embeddings\.position_ids|rotary_emb\.inv_freq)": "a buffer that the model computes",
    # Only a model with tied embeddings has no place for it.
    r"lm_head\.weight": "tied to the embeddings",
}


def rename_key(key: str) -> str:
    """Our name for a tensor of the fork, also under PEFT's wrappers. A name with no rule is returned as it is."""
    key = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
    for theirs, ours in _PREFIXES.items():
        if key.startswith(theirs):
            return ours + key.removeprefix(theirs)
    return key


def split_lora_name(name: str) -> tuple[str, str | None]:
    """The weight that a LoRA matrix updates, and "A" or "B". Any other name comes back with None."""
    match = re.fullmatch(r"(.+)\.lora_([AB])(\.default)?\.weight", name)
    return (f"{match[1]}.weight", match[2]) if match else (name, None)


def vit_layer(name: str) -> int | None:
    match = re.match(r"model\.vision_tower\.encoder\.layers\.(\d+)\.", name)
    return int(match[1]) if match else None


def why_unused(name: str, num_vit_layers: int) -> str | None:
    """Why the converted model has no tensor of this name. None if no reason is known."""
    if (layer := vit_layer(name)) is not None and layer >= num_vit_layers:
        return "past the ViT's feature layer"
    return next((reason for pattern, reason in _UNUSED.items() if re.fullmatch(pattern, name)), None)
