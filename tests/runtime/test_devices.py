import psutil
import torch

from transformers_vilamr.runtime import devices as hardware


def test_free_memory_respects_a_containers_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_CONTAINER_LIMIT_FILE", limit := tmp_path / "memory.max")
    limit.write_text(f"{psutil.Process().memory_info().rss + 50_000_000}\n")
    assert 0 < hardware.free_memory(torch.device("cpu")) < 100_000_000
    limit.write_text("max\n")
    assert hardware.free_memory(torch.device("cpu")) > 100_000_000
