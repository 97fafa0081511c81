"""The model card of a ViLaMR: what it is made of, and how to ask it."""

import json
from pathlib import Path

from huggingface_hub import ModelCardData

from .configuration_vilamr import ViLaMRConfig


def describe_model(config: ViLaMRConfig, model_id: str) -> str:
    """A whole README.md, for the model that loads from `model_id`: a Hub id or a folder."""
    metadata = ModelCardData(library_name="transformers", pipeline_tag="image-text-to-text", tags=["vilamr"])
    return (
        f"---\n{metadata.to_yaml()}\n---\n\n# {Path(model_id).name}\n\n"
        "A ViLaMR: a ViT and a ConvNeXt, joined to a language model by a gated connector.\n\n"
        f"{describe_parts(config)}\n{usage_snippet(model_id)}"
    )


def describe_parts(config: ViLaMRConfig) -> str:
    """The Markdown section "Parts": where each part came from, and its shape."""
    sources, vit, lm = config.source_models or {}, config.vision_config, config.get_text_config()
    donor = sources.get("donor")
    grid = f"grid {config.grid_size} x {config.grid_size}"
    rows = [
        (
            "Language model",
            sources.get("language_model", donor),
            f"{lm.model_type}, {lm.num_hidden_layers} layers, width {lm.hidden_size}, vocabulary {lm.vocab_size}",
        ),
        (
            "ViT",
            sources.get("vision_tower", donor),
            f"{vit.model_type}, {vit.num_hidden_layers} layers, width {vit.hidden_size}, {grid}",
        ),
        (
            "Conv tower",
            sources.get("conv_tower"),
            f"{config.conv_architecture}, {config.conv_num_stages} stages, {grid}",
        ),
        (
            "Connector",
            donor,
            f"{'a gate' if config.use_gate else 'the mean'} over both towers; a view of {config.image_size} px takes "
            f"{config.image_seq_length} tokens, {config.num_prefix_tokens} of them prefix tokens",
        ),
    ]
    table = "".join(f"| {part} | {_public_name(source)} | {shape} |\n" for part, source, shape in rows)
    return f"## Parts\n\n| Part | Started from | Shape |\n|---|---|---|\n{table}"


def usage_snippet(model_id: str) -> str:
    """The Markdown section "Use", with code that answers a question about `photo.jpg`."""
    name = json.dumps(model_id, ensure_ascii=False)
    return f"""\
## Use

Install transformers-vilamr with `pip install .` in a clone of its repository. Then:

```python
import transformers_vilamr as vilamr
from transformers import AutoModel, AutoProcessor

model = AutoModel.from_pretrained({name})
processor = AutoProcessor.from_pretrained({name})
[reply] = vilamr.generate(model, processor, [{{"images": ["photo.jpg"], "question": "What is happening?"}}])
print(reply.text)
```
"""


def _public_name(source: str | None) -> str:
    """A folder goes by its last name, because its path means nothing to the card's readers."""
    if source is None:
        return ""
    return f"`{Path(source).name if Path(source).is_absolute() else source}`"
