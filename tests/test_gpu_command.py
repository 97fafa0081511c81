import runpy
import time
from pathlib import Path

import pytest

COMMAND = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/gpu.py"))


def test_without_a_gpu_it_says_so_and_fails(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["gpu.py"])
    with pytest.raises(SystemExit, match=r"There is no GPU.*nothing was run"):
        COMMAND["main"]()


def test_a_step_that_runs_out_of_time_ends_with_its_workers_and_keeps_its_rows():
    table = "| Workload | Ours | Stock | Ratio |\n|---|---|---|---|\n| CoD | 1 s | out of memory |  |"
    # The worker holds the pipe open, so the step would not end without it.
    script = f"import os, time; print({table!r}, flush=True); os.fork(); time.sleep(60)"
    started = time.monotonic()
    step = COMMAND["run"](["-S", "-c", script], started + 1)
    assert step.problem == "OUT OF TIME" and time.monotonic() < started + 30
    assert COMMAND["table_rows"](step.output) == {"CoD": "Ours: 1 s; Stock: out of memory"}


def test_a_step_that_fails_is_marked_and_shown(capsys):
    step = COMMAND["run"](["-S", "-c", "1 / 0"], time.monotonic() + 60)
    assert (step.problem, COMMAND["table_rows"](step.output)) == ("FAILED", {})
    assert "ZeroDivisionError" in capsys.readouterr().err
