"""What a process other than the one that saved a model can do with it."""

import dataclasses
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForImageTextToText, AutoModelForMultimodalLM, PreTrainedConfig

import transformers_vilamr as vilamr
from tests import tiny
from transformers_vilamr.checkpoints.loading import load_model

RECORD = """
import torch
from tests import tiny

tensors = dict(model.named_parameters()) | dict(model.named_buffers()) | {"logits": tiny.logits(model, processor)}
torch.save(tensors, "loaded.pt")
"""


def run_python(folder, *scripts):
    environment = {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(folder / "modules")}
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(Path(tiny.__file__).parents[1]), str(Path(vilamr.__file__).parents[1])]
    )
    command = [sys.executable, "-c", "\n".join(map(textwrap.dedent, scripts))]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def expected(assembled, tmp_path):
    """Saves a model, moves it to `moved`, and gives what `RECORD` must find."""
    model, processor = assembled
    processor.image_processor.max_tiles = 4
    with torch.no_grad():
        model.model.connector.prefix.fill_(0.5)
        model.model.connector.gate.weight.fill_(0.5)
    Path(tiny.save(tmp_path / "saved", model, processor)).rename(tmp_path / "moved")
    return dict(model.named_parameters()) | dict(model.named_buffers()) | {"logits": tiny.logits(model, processor)}


def assert_loaded(folder, expected):
    torch.testing.assert_close(torch.load(folder / "loaded.pt"), expected, atol=0, rtol=0)
    (folder / "loaded.pt").unlink()


def test_reloaded_equals_saved_in_a_new_process_after_a_move(tmp_path, expected):
    script = """
        import transformers_vilamr
        from transformers import AutoModel, AutoProcessor

        model, processor = AutoModel.from_pretrained("moved"), AutoProcessor.from_pretrained("moved")
    """
    run_python(tmp_path, script, RECORD)
    assert any(name.endswith("inv_freq") for name in expected), "The buffers that are not saved must be compared."
    assert_loaded(tmp_path, expected)


def test_trust_remote_code_needs_no_import_also_after_a_second_save(tmp_path, expected):
    model_first = """
        import sys
        from transformers import AutoModel, AutoProcessor

        assert "transformers_vilamr" not in sys.modules
        model = AutoModel.from_pretrained("moved", trust_remote_code=True)
        processor = AutoProcessor.from_pretrained("moved", trust_remote_code=True)
        model.save_pretrained("second")
        processor.save_pretrained("second")
    """
    run_python(tmp_path, model_first, RECORD)
    assert_loaded(tmp_path, expected)
    assert [path.name for path in (tmp_path / "second").glob("*.py")] == ["auto_vilamr.py"]

    processor_first = """
        import sys
        from transformers import AutoProcessor, pipeline

        assert "transformers_vilamr" not in sys.modules
        processor = AutoProcessor.from_pretrained("second", trust_remote_code=True)
        model = pipeline("image-text-to-text", "second", trust_remote_code=True, device="cpu").model
    """
    run_python(tmp_path, processor_first, RECORD)
    assert_loaded(tmp_path, expected)


def test_missing_package_is_named(checkpoint, tmp_path):
    script = f"""
        import sys
        from transformers import AutoModel

        sys.modules["transformers_vilamr"] = None  # Importing it now fails as if it were not installed.
        try:
            AutoModel.from_pretrained({checkpoint!r}, trust_remote_code=True)
        except ImportError as error:
            print(error)
    """
    assert "needs the transformers-vilamr package. Run `pip install .`" in run_python(tmp_path, script)


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForImageTextToText, AutoModelForMultimodalLM])
def test_auto_classes_give_the_generating_model(checkpoint, auto_class):
    model, report = auto_class.from_pretrained(checkpoint, output_loading_info=True)
    assert type(model) is vilamr.ViLaMRForConditionalGeneration
    assert not any(report.values())


def test_headless_model_loads_the_same_checkpoint(assembled, checkpoint):
    model, processor = assembled
    inputs = tiny.encode(processor, tiny.chat("Hello", tiny.image()))
    hidden_states = vilamr.ViLaMRModel.from_pretrained(checkpoint)(**inputs).last_hidden_state
    torch.testing.assert_close(model.lm_head(hidden_states), model(**inputs).logits)


def test_missing_bare_parameters_are_reported_and_initialised(parts, tmp_path):
    conv_tower = tiny.conv_tower(tmp_path / "conv", use_grn=True)
    checkpoint = tiny.save(tmp_path / "saved", *vilamr.assemble(parts.language_model, parts.vision_tower, conv_tower))
    path = Path(checkpoint, "model.safetensors")
    weights = load_file(path)
    removed = {key for key in weights if key.endswith((".gamma", ".grn.weight", ".prefix"))}
    save_file({key: weights[key].clone() for key in weights.keys() - removed}, path)
    model, report = AutoModel.from_pretrained(checkpoint, output_loading_info=True)
    assert set(report["missing_keys"]) == removed
    assert 0.01 < model.model.connector.prefix.std() < 0.04
    for suffix, value in {".gamma": 1e-6, ".grn.weight": 0}.items():
        assert (torch.cat([model.get_parameter(key) for key in removed if key.endswith(suffix)]) == value).all()


def test_weights_that_cannot_be_used_are_named(checkpoint):
    path = Path(checkpoint, "model.safetensors")
    weights = {key: weight.clone() for key, weight in load_file(path).items()}
    key = "model.connector.gate.bias"
    save_file(weights | {key: torch.zeros(3)}, path)
    with pytest.raises(ValueError, match=rf"{key} has the shape \(3,\)"):
        load_model(checkpoint)
    save_file({name: weight for name, weight in weights.items() if name != key}, path)
    with pytest.raises(ValueError, match=f"lacks 1 weight of .* {key}"):
        load_model(checkpoint)
    os.truncate(path, 1000)
    with pytest.raises(ValueError, match="damaged"):
        load_model(checkpoint)


def test_a_checkpoint_spells_out_its_defaults_so_that_a_release_can_change_them(checkpoint):
    config, processor = (
        json.loads(Path(checkpoint, name).read_text()) for name in ("config.json", "processor_config.json")
    )
    ours, common = (
        {field.name for field in dataclasses.fields(cls)} for cls in (vilamr.ViLaMRConfig, PreTrainedConfig)
    )
    assert ours - common <= config.keys()
    assert {"image_seq_length", "image_token", "view_format", "tile_format"} <= processor.keys()
    assert {"fit", "max_tiles", "size", "resample", "image_mean", "image_std"} <= processor["image_processor"].keys()


def test_importing_the_package_and_its_commands_loads_no_slow_library():
    slow = {"trl", "datasets", "openai", "pandas", "matplotlib"}
    program = f"import sys, transformers_vilamr.cli; print(sorted({slow} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
