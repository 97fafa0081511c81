"""The model card of a ViLaMR: what it is made of, and how to ask it."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from transformers import PreTrainedConfig

from .configuration_vilamr import ViLaMRConfig

# What Transformers writes into the blank card of a new repository.
_BLANK_CARD_DESCRIPTION = (
    "This is the model card of a 🤗 transformers model that has been pushed on the Hub. "
    "This model card has been automatically generated."
)


class ModelCardMixin:
    """Gives a saved or pushed model a card, unless it has one."""

    config: ViLaMRConfig

    def save_pretrained(
        self: Any, save_directory: str | os.PathLike[str], is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        super().save_pretrained(save_directory, is_main_process, *args, **kwargs)  # type: ignore[misc]
        folder = Path(save_directory).resolve()
        if self.should_save_on_this_rank(is_main_process) and not (folder / "README.md").exists():
            (folder / "README.md").write_text(describe_model(self.config, folder.name), encoding="utf-8")

    def _upload_modified_files(
        self, working_dir: str | os.PathLike[str], repo_id: str, *args: Any, **kwargs: Any
    ) -> Any:
        """Both ways to push end here, with the repository's own card or a blank one in `working_dir`."""
        path = Path(working_dir, "README.md")
        card = ModelCard.load(path)
        blank = ModelCard.from_template(ModelCardData(), model_description=_BLANK_CARD_DESCRIPTION)
        if card.text.strip() == blank.text.strip():
            ours = ModelCard(describe_model(self.config, repo_id))
            tags = dict.fromkeys([*ours.data.get("tags"), *card.data.get("tags", [])])
            ours.data = ModelCardData(**ours.data.to_dict() | card.data.to_dict() | {"tags": list(tags)})
            ours.save(path)
        return super()._upload_modified_files(working_dir, repo_id, *args, **kwargs)  # type: ignore[misc]


def describe_model(config: ViLaMRConfig, model_id: str) -> str:
    """A whole README.md, for the model that loads from `model_id`: a Hub id or a folder."""
    metadata = ModelCardData(library_name="transformers", pipeline_tag="image-text-to-text", tags=["vilamr"])
    return (
        f"---\n{metadata.to_yaml()}\n---\n\n# {Path(model_id).name}\n\n"
        "A ViLaMR: a ViT and a ConvNeXt, joined to a language model by a gated connector.\n\n"
        f"{describe_parts(config)}\n{usage_snippet(model_id)}"
    )


def describe_parts(config: PreTrainedConfig) -> str:
    """The Markdown section "Parts": where each part came from, and its shape."""
    if not isinstance(config, ViLaMRConfig):
        return _parts_table(_parts_of_subclassed_graft(config))
    vit: PreTrainedConfig = config.vision_config
    lm, sources = config.get_text_config(), config.source_models or {}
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
    return _parts_table(rows)


def _parts_of_subclassed_graft(config: Any) -> list[tuple[str, str | None, str]]:
    lm, sources = config.get_text_config(), config.source_models or {}
    mix = "a gate" if config.use_gate else "the mean"
    return [
        ("Donor", sources.get("donor"), f"{lm.model_type}, {lm.num_hidden_layers} layers, width {lm.hidden_size}"),
        ("Conv tower", sources.get("conv_tower"), f"{config.conv_architecture}, {config.conv_num_stages} stages"),
        ("Connector", None, f"{mix} over both towers; a token covers {config.token_size} x {config.token_size} px"),
    ]


def _parts_table(rows: list[tuple[str, str | None, str]]) -> str:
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
