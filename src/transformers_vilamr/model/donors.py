"""The families of trained VLMs that can be grafted. What we know of each stands in its `graft_<model_type>.py`."""

from typing import Any, NamedTuple

from torch import nn

# Each family's usual name, by `model_type`.
DONOR_FAMILIES = {"idefics3": "SmolVLM", "llava": "LLaVA-1.5"}


class Donation(NamedTuple):
    """How the paper's form imitates a donor: its projector's one or two linear layers, and our classes' settings."""

    projections: list[nn.Linear]
    config_fields: dict[str, Any]
    image_processor_fields: dict[str, Any]
    processor_fields: dict[str, Any] = {}
