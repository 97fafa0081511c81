import functools
import multiprocessing
import os
from pathlib import Path
from types import SimpleNamespace

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import pytest
import soundfile
import torch

import transformers_vilamr as vilamr
from tests import tiny
from transformers_vilamr.runtime.devices import default_device

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

# The equivalences are in true float32, also on a GPU.
torch.backends.cudnn.allow_tf32 = False
# Otherwise each loader worker would spend ten seconds on imports, in every epoch.
multiprocessing.set_forkserver_preload(["transformers_vilamr.training.trainer"])


@pytest.fixture(scope="session")
def shared_data():
    """Third parties' data, which the repository does not hold. Only tests of that data may take this fixture."""
    if not SHARED_DATA.is_dir():
        pytest.skip("This test reads third parties' data from ../shared/data, which is absent.")
    return SHARED_DATA


@pytest.fixture
def photo(tmp_path):
    tiny.image().save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Ten 8 kHz WAV files, each a chord of its own pitch and length."""
    paths = [tmp_path_factory.mktemp("clip") / f"{number}.wav" for number in range(10)]
    for number, path in enumerate(paths):
        phase = 2 * np.pi * (150 + 110 * number) * np.arange(2400 + 300 * number) / 8000
        soundfile.write(path, 0.4 * np.sin(phase) + 0.2 * np.sin(3 * phase), 8000)
    return paths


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
    return vilamr.graft(parts.smolvlm, parts.conv_tower, dtype=torch.float32, device=device)


@pytest.fixture
def checkpoint(assembled, tmp_path):
    """The folder of a saved tiny model."""
    return tiny.save(tmp_path / "checkpoint", *assembled)


@pytest.fixture(autouse=True)
def private_feature_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VILAMR_FEATURE_CACHE", str(tmp_path / "feature-cache"))
