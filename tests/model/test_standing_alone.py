"""An export copies the files in `model/` into environments that have Python 3.14 and lack this package."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers.dynamic_module_utils import get_imports, get_relative_imports

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from transformers_vilamr import model

FILES = sorted(path for path in Path(model.__file__).parent.glob("*.py") if path.name != "__init__.py")
ABSENT = ["transformers_vilamr", "peft", "trl", "datasets", "soundfile", "soxr", "pillow_heif", "pypdfium2", "xxhash"]

LOAD_AS_REMOTE_CODE = """
import sys

absent, sources, modules, photo, *exports = sys.argv[1:]
sys.modules.update(dict.fromkeys(absent.split()))  # Importing any of them now fails.

import torch
from transformers import AutoModel, AutoModelForImageTextToText, AutoProcessor
from transformers.dynamic_module_utils import get_class_from_dynamic_module

for module in modules.split():
    get_class_from_dynamic_module(f"{module}.__name__", sources)

chat = [{"role": "user", "content": [{"type": "image", "path": photo}, {"type": "text", "text": "Why?"}]}]
for folder in exports:
    for auto_class in (AutoModelForImageTextToText, AutoProcessor):
        auto_class.from_pretrained(folder, trust_remote_code=True).save_pretrained(f"{folder}-again")
    headless, model, processor = (
        auto_class.from_pretrained(f"{folder}-again", trust_remote_code=True)
        for auto_class in (AutoModel, AutoModelForImageTextToText, AutoProcessor)
    )
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(chat, **options)
    results = {
        "logits": model(**inputs).logits,
        "logits of the headless": model.lm_head(headless(**inputs).last_hidden_state),
        "ids": model.generate(**inputs, max_new_tokens=3, do_sample=False),
    }
    torch.save(results, f"{folder}.pt")
"""


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_modelling_file_parses_as_python_314_and_imports_only_its_siblings(path):
    tree = ast.parse(path.read_text(), feature_version=(3, 14))
    relative = {(node.level, node.module) for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.level}
    assert relative == {(1, name) for name in get_relative_imports(path)}
    assert {name for _, name in relative} <= {file.stem for file in FILES}
    assert not set(get_imports(path)) & set(ABSENT)


def test_an_export_answers_as_its_model_without_the_package_also_when_saved_again(assembled, parts, tmp_path):
    assembled[1].image_processor.max_tiles = 4
    models = {"paper": assembled} | {
        model_type: tiny_families.tuned_graft(model_type, parts.conv_tower) for model_type in ("qwen3_5", "gemma3")
    }
    for name, pair in models.items():
        vilamr.export(tiny.save(tmp_path / "saved" / name, *pair), tmp_path / name)
    tiny.image().save(tmp_path / "photo.png")

    arguments = [" ".join(ABSENT), FILES[0].parent, " ".join(path.stem for path in FILES), tmp_path / "photo.png"]
    arguments += [tmp_path / name for name in models]
    variables = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run([sys.executable, "-c", LOAD_AS_REMOTE_CODE, *arguments], env=variables, check=True)
    for name, (built, processor) in models.items():
        inputs = tiny.encode(processor, tiny.chat("Why?", tiny.image()))
        logits, ids = built.eval()(**inputs).logits, built.generate(**inputs, max_new_tokens=3, do_sample=False)
        expected = {"logits": logits, "logits of the headless": logits, "ids": ids}
        torch.testing.assert_close(torch.load(tmp_path / f"{name}.pt"), expected, atol=1e-4, rtol=0)
