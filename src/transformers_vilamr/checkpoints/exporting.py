"""Writing a model with its own code, for environments that lack this package, such as vLLM's."""

import dataclasses
import json
import shlex
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCardData
from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from ..chat.media_inputs import CALL_OPTIONS
from ..chat.prompts import Prompts, choose_thinking
from ..chat.template import ChatTemplate, stop_token_ids, thinking_variables
from ..errors import InputError
from ..model import remote_code
from ..model.configuration_vilamr import ConvBranchConfigMixin
from ..model.image_processing_vilamr import ViLaMRImageProcessor
from ..model.markdown import plain_text
from ..model.model_card import describe_parts
from ..model.processing_vilamr import ViLaMRProcessor
from ..runs.writing import write_json
from .loading import Name, check_exists, is_adapter, load_model, load_processor
from .merging import load_merged
from .resuming import last_checkpoint
from .saving import MODEL_CONFIGS, check_is_free, staged

# Transformers records in these where a part was loaded from, which may be a private path.
_ORIGIN_KEYS = {"_name_or_path", "name_or_path"}
# vLLM's Transformers back end has no cache for the state of any other kind of layer.
_VLLM_LAYER_TYPES = {"full_attention", "sliding_attention"}


def export(model: Name, output: Name, dtype: torch.dtype | str | None = None) -> None:
    """
    Write a whole model that loads without this package, with its processor and a card that says how to serve it.

    Args:
        model: The folder or Hub id of a model or an adapter, or a trainer's output folder or checkpoint.
        output: A new or empty folder.
        dtype: Defaults to the model's own, and for an adapter to float32, which keeps its small changes.
    """
    check_is_free(output)
    whole, processor = _load_whole(model, dtype), load_processor(model)
    _make_our_defaults_stock(whole, processor)

    check_is_free(output)  # Loading may have taken minutes.
    with staged(Path(output)) as staging:
        classes = _own_classes(whole, processor)
        if classes:
            whole.config.auto_map = remote_code.auto_map(*(one.__name__ for one in classes[:3]))
        whole.save_pretrained(staging)
        processor.save_pretrained(staging)
        if classes:
            remote_code.write_exported_code(staging, classes)
        for path in staging.rglob("*config.json"):
            write_json(path, json.loads(path.read_bytes(), object_hook=_without_origin))
        (staging / "README.md").write_text(_card(staging.name, whole.config, processor), encoding="utf-8")


def _load_whole(name: Name, dtype: torch.dtype | str | None) -> PreTrainedModel:
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    check_exists(name)
    if not any(Path(name, config).exists() for config in MODEL_CONFIGS) and (checkpoint := last_checkpoint(Path(name))):
        raise InputError(f"The run in '{name}' has saved no final model. Finish it, or export '{checkpoint}'.")
    if not is_adapter(name):
        return load_model(name, dtype=dtype or "auto")
    merged = load_merged(name)
    return merged.to(dtype) if dtype else merged


def _make_our_defaults_stock(model: PreTrainedModel, processor: ProcessorMixin) -> None:
    """Move what only this package would apply to the places that Transformers and vLLM read."""
    template, thinking = ChatTemplate(processor), choose_thinking(processor, None)
    model.generation_config.eos_token_id = stop_token_ids(model.generation_config, template)
    if ChatTemplate(processor, thinking).first_prompt != template.first_prompt:
        defaults = "".join(
            f"{{%- set {name} = {name} | default({json.dumps(value)}) %}}"
            for name, value in thinking_variables(template.template, thinking).items()
        )
        # The block swallows the line break after it, so the template's own first character is kept.
        changed, saved = f"{defaults}\n{template.template}", processor.chat_template
        processor.chat_template = saved | {"default": changed} if isinstance(saved, dict) else changed
    # A tokenizer's settings overrule a processor's defaults, as the image processor's do not.
    processor.tokenizer.init_kwargs |= getattr(getattr(processor, "image_processor", None), CALL_OPTIONS, {})


def _own_classes(model: PreTrainedModel, processor: ProcessorMixin) -> list[type]:
    """The config's, the headless model's and the generating model's, then any others. A stock model has none."""
    if not isinstance(model.config, ConvBranchConfigMixin):
        return []
    processors = [ViLaMRProcessor, ViLaMRImageProcessor] if isinstance(processor, ViLaMRProcessor) else []
    return [type(model.config), type(model.base_model), type(model), *processors]


def _without_origin(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _ORIGIN_KEYS}


def _how_to_serve(name: str, config: PreTrainedConfig) -> str:
    decoder = config.get_text_config()
    command = f"vllm serve {shlex.quote(name)} --host 127.0.0.1"  # By default it listens everywhere, with no key.
    if not isinstance(config, ConvBranchConfigMixin):
        return f"```bash\n{command}\n```"
    has_other_layers = set(getattr(decoder, "layer_types", None) or ()) - _VLLM_LAYER_TYPES
    if has_other_layers or getattr(decoder, "use_bidirectional_attention", None) == "vision":
        return (
            "vLLM 0.36 cannot run this kind of decoder from a folder's own code. With transformers-vilamr installed:"
            f"\n\n```bash\nvilamr serve --model {shlex.quote(name)}\n```"
        )
    return f"```bash\n{command} --trust-remote-code\n```"


def _card(name: str, config: PreTrainedConfig, processor: ProcessorMixin) -> str:
    is_ours, sees = isinstance(config, ConvBranchConfigMixin), hasattr(processor, "image_processor")
    task, auto_class = ("image-text-to-text", "ImageTextToText") if sees else ("audio-text-to-text", "MultimodalLM")
    metadata = ModelCardData(library_name="transformers", pipeline_tag=task, tags=["vilamr"])
    arguments = json.dumps(name, ensure_ascii=False) + (", trust_remote_code=True" if is_ours else "")
    summary = (
        "A ViLaMR: a ViT and a ConvNeXt, joined to a language model by a gated connector. Its code is in this folder, "
        f"and needs only Transformers and timm.\n\n{describe_parts(config)}"
        if is_ours
        else f"A `{config.model_type}` model, which needs only Transformers.\n"
    )
    prompts = json.dumps(dataclasses.asdict(Prompts.from_processor(processor)), indent=2, ensure_ascii=False)
    return f"""\
---
{metadata.to_yaml()}
---

# {plain_text(name)}

{summary}
## Load

```python
from transformers import AutoModelFor{auto_class}, AutoProcessor

model = AutoModelFor{auto_class}.from_pretrained({arguments})
processor = AutoProcessor.from_pretrained({arguments})
```

## Serve

{_how_to_serve(name, config)}

## Prompts

A client should ask in these words. With the strategy `cod`, it first sends the image or clip with the request to
describe it, and then asks the question in a second turn. `vilamr.generate(endpoint, processor, examples)` does so.

```json
{prompts}
```
"""
