import psutil
import pytest
import torch
from transformers import AutoConfig

from transformers_vilamr.runtime import devices


def test_free_memory_respects_a_containers_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_CONTAINER_LIMIT_FILE", limit := tmp_path / "memory.max")
    limit.write_text(f"{psutil.Process().memory_info().rss + 50_000_000}\n")
    assert 0 < devices.free_memory(torch.device("cpu")) < 100_000_000
    limit.write_text("max\n")
    assert devices.free_memory(torch.device("cpu")) > 100_000_000


@pytest.mark.parametrize(
    ("device", "has_bfloat16", "family", "stored", "expected"),
    [
        ("cuda", True, "llama", torch.float16, "auto"),
        ("cuda", False, "llama", torch.float16, torch.float16),
        ("cuda", False, "llama", torch.bfloat16, torch.float16),
        ("cuda", False, "llama", torch.float32, torch.float32),
        ("cuda", False, "gemma3", torch.bfloat16, torch.float32),
        ("mps", False, "gemma3", torch.bfloat16, "auto"),
        ("cpu", False, "llama", torch.float16, torch.float32),
    ],
)
def test_half_precision_is_kept_where_it_is_fast_and_in_range(
    monkeypatch, device, has_bfloat16, family, stored, expected
):
    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda _: has_bfloat16)
    assert devices.default_dtype(torch.device(device), lambda: AutoConfig.for_model(family, dtype=stored)) == expected
