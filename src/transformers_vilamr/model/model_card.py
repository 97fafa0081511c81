"""The model card of a ViLaMR: what it is made of, and how to ask it."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from transformers import PreTrainedConfig

from .configuration_vilamr import ViLaMRConfig
from .markdown import plain_text

# What Transformers writes into the blank card of a new repository.
_BLANK_CARD_DESCRIPTION = (
    "This is the model card of a 🤗 transformers model that has been pushed on the Hub. "
    "This model card has been automatically generated."
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class ModelCardMixin:
    """Gives a saved or pushed model a card, unless it has one."""

    config: ViLaMRConfig

    def save_pretrained(
        self: Any,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Any] | None = None,
        push_to_hub: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        card, is_saving = Path(save_directory).resolve() / "README.md", self.should_save_on_this_rank(is_main_process)
        with _set_aside(card) if push_to_hub and is_saving else contextlib.nullcontext():
            super().save_pretrained(save_directory, is_main_process, state_dict, push_to_hub, *args, **kwargs)  # type: ignore[misc]
        if is_saving and not card.exists():
            card.write_text(self._describe(card.parent.name), encoding="utf-8")

    def _upload_modified_files(
        self, working_dir: str | os.PathLike[str], repo_id: str, *args: Any, **kwargs: Any
    ) -> Any:
        """Both ways to push end here, with the repository's own card or a blank one in `working_dir`."""
        fill_in_card(working_dir, repo_id, self._describe(repo_id))
        return super()._upload_modified_files(working_dir, repo_id, *args, **kwargs)  # type: ignore[misc]

    def _describe(self, model_id: str) -> str:
        adapters = getattr(self, "peft_config", {}).values()
        return describe_model(self.config, model_id, next((one.base_model_name_or_path for one in adapters), None))


def lend_card(base: Any, adapter: Any) -> None:
    """Make a `PeftModel` push the card of the ViLaMR inside it. PEFT has no hook for that, and pushes a blank one."""
    if isinstance(base, ModelCardMixin):
        adapter._upload_modified_files = base._upload_modified_files


@contextlib.contextmanager
def _set_aside(card: Path) -> Iterator[None]:
    """To push, Transformers writes the repository's card over the folder's README."""
    kept = card.with_name(f"{card.name}.kept")
    if card.exists() and not kept.exists():  # After a kill, the kept one is the folder's own.
        card.rename(kept)
    try:
        yield
    finally:
        if kept.exists():
            kept.replace(card)


def fill_in_card(folder: str | os.PathLike[str], repo_id: str, text: str) -> None:
    """Put `text` in place of a card that says nothing of this model, and keep that card's metadata."""
    path = Path(folder, "README.md")
    card, ours = ModelCard.load(path), ModelCard(text)
    blank = ModelCard.from_template(ModelCardData(), model_description=_BLANK_CARD_DESCRIPTION)
    if card.text.strip() in (blank.text.strip(), ModelCard(describe_model(None, repo_id)).text.strip()):
        tags = dict.fromkeys([*ours.data.get("tags"), *card.data.get("tags", [])])
        ours.data = ModelCardData(**ours.data.to_dict() | card.data.to_dict() | {"tags": list(tags)})
        ours.save(path)


def describe_model(config: ViLaMRConfig | None, model_id: str, base: str | None = None) -> str:
    """
    A whole README.md, for the model that loads from `model_id`: a Hub id or a folder.

    `base` is what an adapter was tuned from. A processor, which knows no `config`, leaves out the parts.
    """
    metadata = ModelCardData(library_name="transformers", pipeline_tag="image-text-to-text", tags=["vilamr"])
    if base and is_hub_id(base):
        metadata["base_model"], metadata["base_model_relation"] = base, "adapter"
    subject = f"An adapter for {public_name(base)}, a ViLaMR" if base else "A ViLaMR"
    parts = f"{describe_parts(config)}\n" if config else ""
    return (
        f"---\n{metadata.to_yaml()}\n---\n\n# {plain_text(Path(model_id).name)}\n\n"
        f"{subject}: a ViT and a ConvNeXt, joined to a language model by a gated connector.\n\n"
        f"{parts}{usage_snippet(model_id)}"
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
    table = "".join(f"| {part} | {public_name(source)} | {shape} |\n" for part, source, shape in rows)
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


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def public_name(source: str | None) -> str:
    """In Markdown. A file or folder goes by its last name, because its path is private and of no use to readers."""
    if not source:
        return ""
    name = source if is_hub_id(source) else Path(source).name
    return f"`{name}`" if re.fullmatch(r"[\w./ -]+", name) else plain_text(name)
