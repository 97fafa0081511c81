"""An export copies the files in `model/` into environments that have Python 3.14 and lack this package."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers.dynamic_module_utils import get_imports, get_relative_imports

from tests import tiny
from transformers_vilamr import model

FILES = sorted(path for path in Path(model.__file__).parent.glob("*.py") if path.name != "__init__.py")
ABSENT = ["transformers_vilamr", "peft", "trl", "datasets", "soundfile", "soxr", "pillow_heif"]

LOAD_AS_REMOTE_CODE = """
import sys

folder, absent, modules = sys.argv[1], sys.argv[2].split(), sys.argv[3].split()
sys.modules.update(dict.fromkeys(absent))  # Importing any of them now fails.

import torch
from transformers.dynamic_module_utils import get_class_from_dynamic_module

for module in modules:
    get_class_from_dynamic_module(f"{module}.__name__", folder)
model = get_class_from_dynamic_module("modeling_vilamr.ViLaMRForConditionalGeneration", folder).from_pretrained(folder)
image_processor = get_class_from_dynamic_module("image_processing_vilamr.ViLaMRImageProcessor", folder)
inputs = torch.load(f"{folder}/inputs.pt") | image_processor.from_pretrained(folder)(f"{folder}/photo.png").data
torch.save(model(**inputs).logits, f"{folder}/logits.pt")
"""


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_modelling_file_parses_as_python_314_and_imports_only_its_siblings(path):
    tree = ast.parse(path.read_text(), feature_version=(3, 14))
    relative = {(node.level, node.module) for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.level}
    assert relative == {(1, name) for name in get_relative_imports(path)}
    assert {name for _, name in relative} <= {file.stem for file in FILES}
    assert not set(get_imports(path)) & set(ABSENT)


def test_transformers_loads_the_modelling_files_as_remote_code_without_the_package(assembled, checkpoint, tmp_path):
    built, processor = assembled
    for path in FILES:
        shutil.copy(path, checkpoint)
    tiny.image().save(f"{checkpoint}/photo.png")
    inputs = processor(text=f"{processor.image_token}Why?", images=tiny.image(), return_tensors="pt")
    torch.save({"input_ids": inputs["input_ids"]}, f"{checkpoint}/inputs.pt")

    arguments = [checkpoint, " ".join(ABSENT), " ".join(path.stem for path in FILES)]
    variables = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run([sys.executable, "-c", LOAD_AS_REMOTE_CODE, *arguments], env=variables, check=True)
    torch.testing.assert_close(torch.load(f"{checkpoint}/logits.pt"), built.eval()(**inputs).logits)
