"""
The equivalence tests and the main benchmarks on this machine's GPU, within ten minutes and with no downloads.

    make gpu

It prints one table, and fails if a step has failed or has run out of time.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[1]
BENCHMARKS = {
    "generation.py": ["cod", "shared", "cot", "single", "--batch-sizes", "128"],
    "training.py": ["rounds", "shared", "--scale", "8", "--batch-size", "16", "--only-tuned"],
}
# Each process of the tests takes up to a gigabyte of the GPU.
MOST_TEST_PROCESSES = 8
# The time that a step leaves unused goes to the later ones.
TESTS_SHARE_OF_TIME = 0.45


class Step(NamedTuple):
    output: str
    problem: str | None


def run(arguments: list[str], deadline: float, **variables: str) -> Step:
    """Runs Python in a process group of its own, so that its workers end with it."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=environment, text=True, process_group=0, **pipes
    ) as process:
        try:
            output, _ = process.communicate(timeout=max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return Step(process.communicate()[0], "OUT OF TIME")
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        print(output, file=sys.stderr)
    return Step(output, "FAILED" if process.returncode else None)


def run_tests(deadline: float) -> dict[str, Step]:
    """Tiny models leave a GPU idle, so the files run side by side."""
    paths = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.equivalence" in path.read_text()]
    files = [str(path.relative_to(ROOT)) for path in paths]
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "equivalence"]
    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, MOST_TEST_PROCESSES)) as pool:
        steps = pool.map(lambda file: run([*pytest, file], deadline, OMP_NUM_THREADS="1"), files)
        return dict(zip(files, steps, strict=True))


def table_rows(output: str) -> dict[str, str]:
    """A benchmark's own table, with each workload's figures in one cell."""
    lines = [line for line in output.splitlines() if line.startswith("| ")]
    header, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines] or [[]]
    return {
        title: "; ".join(f"{column}: {cell}" for column, cell in zip(header[1:], cells, strict=True) if cell)
        for title, *cells in rows
    }


def run_all(minutes: float, dtype: str) -> bool:
    end = time.monotonic() + 60 * minutes
    print("| Step | Result |\n|---|---|", flush=True)
    steps = run_tests(time.monotonic() + TESTS_SHARE_OF_TIME * 60 * minutes)
    for file, step in steps.items():
        summary = step.output.strip().rpartition("\n")[2]
        print(f"| {file} | {': '.join(filter(None, [step.problem, summary]))} |", flush=True)
    for done, (script, arguments) in enumerate(BENCHMARKS.items()):
        deadline = time.monotonic() + (end - time.monotonic()) / (len(BENCHMARKS) - done)
        step = steps[script] = run([f"benchmarks/{script}", *arguments, "--dtype", dtype], deadline)
        for title, result in (table_rows(step.output) | ({script: step.problem} if step.problem else {})).items():
            print(f"| {title} | {result} |", flush=True)
    return not any(step.problem for step in steps.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=9.5, help="after which it stops, with what it has")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(
            f"There is no GPU that PyTorch {torch.__version__} can use through CUDA, so nothing was run. "
            "`make test` runs the same tests on the CPU, and some on a stand-in device."
        )
    dtype = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    print(f"{torch.cuda.get_device_name()}, {dtype}, torch {torch.__version__}\n", flush=True)
    sys.exit(not run_all(arguments.minutes, dtype))


if __name__ == "__main__":
    main()
