"""The library leaves the settings of the whole process as it found them."""

import subprocess
import sys
import warnings

import pytest

from tests import tiny
from tests.data.tables import save
from transformers_vilamr.data.cells import parse_literal

USE_THE_LIBRARY = """
import csv, gc, logging, os, sys, warnings

# What these libraries do to the process when they are imported is their own affair.
import datasets, openpyxl, peft, pillow_heif, timm, torch, transformers
from PIL import Image
from transformers import AutoImageProcessor, AutoProcessor, PreTrainedModel

Image.init()


def state():
    return {
        "warnings": list(warnings.filters),
        "csv": csv.field_size_limit(),
        "pillow": (sorted(Image.OPEN), Image.MAX_IMAGE_PIXELS),
        "gc": (gc.get_threshold(), gc.get_freeze_count(), gc.isenabled()),
        "environment": dict(os.environ),
        "logging": [logging.getLogger(name).level for name in ("", "transformers", "datasets", "huggingface_hub")],
        "bars": (datasets.is_progress_bar_enabled(), transformers.logging.is_progress_bar_enabled()),
        "onednn": torch.backends.mkldnn.enabled,
    }


before = state()
import transformers_vilamr as vilamr

rows = vilamr.load_examples(sys.argv[1])
assert len(rows[0]["question"]) == 200_000
vilamr.check_examples(rows)
assert state() == before, {name: value for name, value in state().items() if value != before[name]}
"""


def test_importing_and_reading_a_long_cell_and_a_heic_photo_change_nothing(tmp_path):
    pytest.importorskip("pillow_heif").from_pillow(tiny.image()).save(tmp_path / "photo.heic")
    table = save(tmp_path / "t.csv", [{"image": "photo.heic", "question": "x" * 200_000}])
    subprocess.run([sys.executable, "-c", USE_THE_LIBRARY, table], check=True)


def test_assembling_neither_silences_transformers_nor_prints_a_load_report(request, monkeypatch):
    request.getfixturevalue("parts")
    monkeypatch.setattr("transformers.logging.set_verbosity", lambda _: pytest.fail("The verbosity was changed."))
    monkeypatch.setattr("transformers.modeling_utils.logger.warning", pytest.fail)
    assert request.getfixturevalue("assembled")[0].model.vision_tower.config.num_hidden_layers > 0


@pytest.mark.parametrize(
    ("text", "value"),
    [(r"['\d', '\\d']", ["\\d", "\\d"]), (r"[r'\d', '\pi\n']", ["\\d", "\\pi\n"]), (r"['it\'s \%']", ["it's \\%"])],
)
def test_a_backslash_that_escapes_nothing_is_kept_without_a_warning(text, value, monkeypatch):
    with warnings.catch_warnings(action="error"):
        monkeypatch.setattr(warnings, "catch_warnings", None)
        assert parse_literal(text) == value
        monkeypatch.undo()
