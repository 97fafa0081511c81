"""The GPU's code paths on a stand-in device, which cannot share a process with the other tests."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

# One case for each way in which tensors reach a device. `pytest -p tests.stand_in.device -m equivalence` runs them all.
EQUIVALENCES = {
    "generation/test_engine.py": [
        "test_batched_equals_plain_calls_one_by_one[cod+cot-3]",
        "test_the_batch_grows_back_after_memory_ran_out[options0]",
    ],
    "generation/test_requests.py": [
        "test_requests_with_their_own_settings_get_what_they_would_alone_whenever_they_join[recurrent]",
    ],
    "generation/test_key_values.py": ["test_a_long_prompt_attends_as_under_one_whole_mask"],
    "training/test_equivalence.py": [
        "test_packed_shared_and_cached_equal_separate_and_live[True-True-True]",
        "test_todays_families_get_their_own_loss_from_the_cache_and_in_a_pack[qwen3_5-options3-True]",
    ],
    "training/test_packing.py": ["test_a_pack_gives_the_outputs_and_gradients_of_its_rows"],
}


@pytest.mark.skipif(torch.accelerator.is_available(), reason="PyTorch takes one accelerator, and there is a real one.")
def test_the_equivalences_and_the_budgets_hold_on_a_second_device(tmp_path):
    tests = [f"tests/{file}::{name}" for file, names in EQUIVALENCES.items() for name in names]
    command = [sys.executable, "-m", "pytest", "-p", "tests.stand_in.device", "-q", "--tb=short"]
    command += ["-p", "no:cacheprovider", "--basetemp", tmp_path / "run", "tests/stand_in/budgets.py", *tests]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
