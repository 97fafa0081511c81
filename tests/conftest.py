import functools
import os
from pathlib import Path
from types import SimpleNamespace

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch

import transformers_vilamr as vilamr
from tests import tiny
from transformers_vilamr.runtime.devices import default_device

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

# The equivalences are in true float32, also on a GPU.
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("The reference data in ../shared/data is absent.")
    return SHARED_DATA


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    """Folders of tiny pretrained parts and donors."""
    root = tmp_path_factory.mktemp("parts")
    return SimpleNamespace(
        language_model=tiny.language_model(root / "lm"),
        vision_tower=tiny.vision_tower(root / "clip"),
        conv_tower=tiny.conv_tower(root / "conv"),
        smolvlm=tiny.smolvlm(root / "smolvlm"),
        llava=tiny.llava(root / "llava"),
    )


@pytest.fixture(scope="session")
def stock_models(tmp_path_factory):
    """The folder of a tiny stock model, by family."""
    return functools.cache(lambda family: tiny.STOCK_MODELS[family](tmp_path_factory.mktemp(family)))


@pytest.fixture
def device(request):
    """Where the test's models are: on the GPU, if there is one and the test is marked as an equivalence."""
    return default_device() if request.node.get_closest_marker("equivalence") else torch.device("cpu")


@pytest.fixture
def assembled(parts, device):
    """A fresh (model, processor) that is saved nowhere. An image takes 2 + 16 tokens."""
    torch.manual_seed(0)
    model, processor = vilamr.assemble(
        parts.language_model, parts.vision_tower, parts.conv_tower, num_prefix_tokens=2, dtype=torch.float32
    )
    return model.to(device), processor


@pytest.fixture
def grafted(parts, device):
    model, processor = vilamr.graft(parts.smolvlm, parts.conv_tower, dtype=torch.float32)
    return model.to(device), processor


@pytest.fixture
def checkpoint(assembled, tmp_path):
    """The folder of a saved tiny model."""
    return tiny.save(tmp_path / "checkpoint", *assembled)


@pytest.fixture(autouse=True)
def private_feature_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VILAMR_FEATURE_CACHE", str(tmp_path / "feature-cache"))
