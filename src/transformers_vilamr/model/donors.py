"""The families of trained VLMs that can be grafted. What we know of each stands in its own `graft_*.py`."""

import importlib
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

# A graft by subclass has this in front of its donor's `model_type`.
GRAFT_PREFIX = "vilamr_"


class Family(NamedTuple):
    """Its usual name, its file in this folder, and its donors' values of `model_type`."""

    name: str
    module_name: str
    model_types: tuple[str, ...]

    def load(self) -> ModuleType:
        """The file imports the donor's modelling code, so it is loaded only when it is needed."""
        return importlib.import_module(f".{self.module_name}", __package__)


# These are rebuilt as a `ViLaMRForConditionalGeneration`. Their files define `describe_donor`.
PAPER_FORM_FAMILIES = (
    Family("SmolVLM", "graft_idefics3", ("idefics3",)),
    Family("LLaVA-1.5", "graft_llava", ("llava",)),
)
# These keep their own classes. Their files subclass them with the mixins of `grafting.py`.
SUBCLASSED_FAMILIES = (
    Family("SmolVLM2", "graft_smolvlm", ("smolvlm",)),
    Family("Qwen2.5-VL", "graft_qwen2_5_vl", ("qwen2_5_vl",)),
    Family("Qwen3-VL", "graft_qwen3_vl", ("qwen3_vl", "qwen3_vl_moe")),
    Family("Qwen3.5", "graft_qwen3_5", ("qwen3_5", "qwen3_5_moe")),
    Family("Qwen4", "graft_qwen4", ("qwen4", "qwen4_moe", "qwen4_exp")),
    Family("Gemma 3", "graft_gemma3", ("gemma3",)),
    Family("Gemma 4", "graft_gemma4", ("gemma4", "gemma4_unified")),
    Family("InternVL", "graft_internvl", ("internvl",)),
    Family("LFM2-VL", "graft_lfm2_vl", ("lfm2_vl",)),
    Family("LFM3-VL", "graft_lfm3_vl", ("lfm3_vl",)),
    Family("GLM-4V", "graft_glm4v", ("glm4v", "glm4v_moe")),
    Family("EXAONE 4.5", "graft_exaone4_5", ("exaone4_5",)),
    Family("Mistral 3", "graft_mistral3", ("mistral3",)),
)
DONOR_FAMILIES = {
    model_type: family for family in (*PAPER_FORM_FAMILIES, *SUBCLASSED_FAMILIES) for model_type in family.model_types
}


class Donation(NamedTuple):
    """How the paper's form imitates a donor: its projector's one or two linear layers, and our classes' settings."""

    projections: list[nn.Linear]
    config_fields: dict[str, Any]
    image_processor_fields: dict[str, Any]
    processor_fields: dict[str, Any] = {}
