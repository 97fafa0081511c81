"""The card of a tuned model."""

from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData
from transformers import PreTrainedConfig

from ..errors import counted
from ..model.configuration_vilamr import ConvBranchConfigMixin
from ..model.markdown import plain_text
from ..model.model_card import describe_parts, is_hub_id, public_name, usage_snippet
from .configuration import ViLaMRTrainingConfig
from .order.schedule import Schedule


def build_model_card(
    config: PreTrainedConfig,
    args: ViLaMRTrainingConfig,
    schedule: Schedule,
    *,
    model_id: str,
    dataset_name: str | None,
    tags: list[str],
    has_adapter: bool,
) -> ModelCard:
    data = schedule.data
    # A folder on the trainer's disk means nothing to a reader, and the Hub refuses it as metadata.
    names = [config.name_or_path] if config.name_or_path else (getattr(config, "source_models", None) or {}).values()
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag="image-text-to-text",
        base_model=[name for name in names if is_hub_id(name)] or None,
        tags=sorted({"vilamr", "generated_from_trainer", *tags}),
    )
    tuned = "the connector" if args.freeze_language_model else "an adapter" if has_adapter else "the language model"
    images = len({key for keys in data.image_keys for key in keys})
    sources = ", ".join(f"{plain_text(source)} ({count:,})" for source, count in data.sources.most_common() if source)
    origin = f" from {public_name(dataset_name)}" if dataset_name else ""
    facts = [
        f"Tuned: {tuned}, at a rate of {args.learning_rate}.",
        f"Steps: {schedule.num_steps:,}, of {counted(schedule.step_size, 'row')} each.",
        f"Curriculum: {schedule.summary()}",
        f"Data: {counted(len(data.pools), 'row')} about {counted(images, 'image')}{origin}."
        + (f" Sources: {sources}." if sources else ""),
        f"Strategy: `{data.strategy}`, which `generate` and `vilamr ask` use by default.",
    ]
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {plain_text(Path(model_id).name)}",
        describe_parts(config)
        if isinstance(config, ConvBranchConfigMixin)
        else f"A tuned `{config.model_type}` model.",
        "## Training\n\n" + "\n".join(f"- {fact}" for fact in facts),
        usage_snippet(model_id),
    ]
    return ModelCard("\n\n".join(section.strip() for section in sections) + "\n")
