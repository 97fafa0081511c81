import pytest
import torch

import transformers_vilamr as vilamr
from tests.serving.servers import serving


@pytest.fixture(scope="module")
def pair(parts):
    torch.manual_seed(0)
    model, processor = vilamr.assemble(parts.language_model, parts.vision_tower, parts.conv_tower, dtype=torch.float32)
    return model.eval(), processor


@pytest.fixture(scope="module")
def server(pair):
    with serving(*pair) as server:
        yield server


@pytest.fixture(autouse=True)
def direct_connections(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("VILAMR_API_KEY", raising=False)
