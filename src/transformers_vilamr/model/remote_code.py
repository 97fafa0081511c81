"""Lets `trust_remote_code=True` load a checkpoint in a process that has not imported this package."""

import os
from pathlib import Path

_MODULE = "auto_vilamr"

MODEL_AUTO_MAP = {
    "AutoConfig": f"{_MODULE}.ViLaMRConfig",
    "AutoModel": f"{_MODULE}.ViLaMRForConditionalGeneration",
    "AutoModelForImageTextToText": f"{_MODULE}.ViLaMRForConditionalGeneration",
    "AutoModelForMultimodalLM": f"{_MODULE}.ViLaMRForConditionalGeneration",
}
PROCESSOR_AUTO_MAP = {"AutoProcessor": f"{_MODULE}.ViLaMRProcessor"}
IMAGE_PROCESSOR_AUTO_MAP = {"AutoImageProcessor": f"{_MODULE}.ViLaMRImageProcessor"}

# Without the `try`, Transformers would advise installing a package of this name from an index, where it is not ours.
_SOURCE = '''"""Points the Auto classes to the installed transformers-vilamr package."""

try:
    from transformers_vilamr import {names}
except ModuleNotFoundError as error:
    raise ImportError(
        "This model needs the transformers-vilamr package. Run `pip install .` in a clone of its repository."
    ) from error
'''
_PAPER_FORM_NAMES = "ViLaMRConfig, ViLaMRForConditionalGeneration, ViLaMRImageProcessor, ViLaMRProcessor"
_GRAFT_CLASSES = '\nViLaMRConfig, ViLaMRForConditionalGeneration = graft_classes("{model_type}")\n'


def write_auto_module(directory: str | os.PathLike[str], model_type: str = "vilamr") -> None:
    if model_type == "vilamr":
        source = _SOURCE.format(names=_PAPER_FORM_NAMES)
    else:
        source = _SOURCE.format(names="graft_classes") + _GRAFT_CLASSES.format(model_type=model_type)
    Path(directory).mkdir(parents=True, exist_ok=True)
    Path(directory, f"{_MODULE}.py").write_text(source, encoding="utf-8")


class InstalledCodeMixin:
    """Marks a class whose code stays in the package, also when `trust_remote_code` found it."""

    @classmethod
    def register_for_auto_class(cls, auto_class: str | type | None = None) -> None:
        """Do nothing. The default makes the next save copy our source files and break the other `auto_map` entries."""
