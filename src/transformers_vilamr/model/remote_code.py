"""Lets `trust_remote_code=True` load a checkpoint in a process that has not imported this package, or lacks it."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files

_MODULE = "auto_vilamr"
# Whether this file is the copy that an export carries. What is saved from there is an export again.
IS_EXPORTED = not __name__.startswith("transformers_vilamr.")


def auto_map(config: str, auto_model: str, generating_model: str) -> dict[str, str]:
    """From the names of the classes. All come through one module, or Transformers would load a file several times."""
    names = {
        "AutoConfig": config,
        "AutoModel": auto_model,
        "AutoModelForImageTextToText": generating_model,
        "AutoModelForMultimodalLM": generating_model,
    }
    return {auto_class: f"{_MODULE}.{name}" for auto_class, name in names.items()}


MODEL_AUTO_MAP = auto_map("ViLaMRConfig", "ViLaMRForConditionalGeneration", "ViLaMRForConditionalGeneration")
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
    own_module = Path(__file__).with_name(f"{_MODULE}.py")
    if IS_EXPORTED:
        source = own_module.read_text(encoding="utf-8")
    elif model_type == "vilamr":
        source = _SOURCE.format(names=_PAPER_FORM_NAMES)
    else:
        source = _SOURCE.format(names="graft_classes") + _GRAFT_CLASSES.format(model_type=model_type)
    Path(directory).mkdir(parents=True, exist_ok=True)
    Path(directory, f"{_MODULE}.py").write_text(source, encoding="utf-8")
    if IS_EXPORTED:
        _copy_with_imports(own_module, directory)


def write_exported_code(directory: Path, classes: Iterable[type]) -> None:
    """Give a saved model the files that define these classes, in place of its pointer to the package."""
    source = '"""The classes of this model, for the Auto classes."""\n\n'
    for one in classes:
        module = one.__module__.rpartition(".")[2]
        source += f"from .{module} import {one.__name__}\n"
        _copy_with_imports(Path(__file__).with_name(f"{module}.py"), directory)
    (directory / f"{_MODULE}.py").write_text(source, encoding="utf-8")


def _copy_with_imports(module: Path, directory: str | os.PathLike[str]) -> None:
    for path in {module, *map(Path, get_relative_import_files(module))}:
        shutil.copyfile(path, Path(directory, path.name))


class InstalledCodeMixin:
    """Marks a class whose code `write_auto_module` saves or points to, also when `trust_remote_code` found it."""

    @classmethod
    def register_for_auto_class(cls, auto_class: str | type | None = None) -> None:
        """Do nothing. The default makes the next save copy our source files and break the other `auto_map` entries."""
