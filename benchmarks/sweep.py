"""
Every command and public function on a small and a large input, each beside a floor.

    python benchmarks/sweep.py
    python benchmarks/sweep.py score curate --inputs small photos

A floor is stock tooling for the same job, or else the bare library calls that the job cannot do without. The functions
run once each in this process, after its imports. A command runs in a new process, so its floor is the function's plus
the time of a process that only imports the libraries that the job needs.
"""

import argparse
import contextlib
import functools
import gc
import io
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import datasets
import transformers
from measuring import measured, print_setting
from sweep_inputs import INPUTS, Inputs
from sweep_jobs import JOBS, Sides

HEADINGS = ["Job", "Input", "Python", "Floor", "Ratio", "Command", "Floor", "Ratio"]


def seconds_to_call(function: Callable[[], object]) -> float:
    with contextlib.redirect_stdout(None), contextlib.redirect_stderr(io.StringIO()), measured() as measurement:
        function()
    return measurement.seconds


def seconds_to_run(*arguments: object) -> float:
    start = time.perf_counter()
    finished = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=False)
    if finished.returncode:
        sys.exit(f"{finished.args} failed:\n{finished.stderr}")
    return time.perf_counter() - start


@functools.cache
def seconds_to_import(statement: str) -> float:
    return seconds_to_run(sys.executable, "-c", statement)


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.{int(seconds < 0.01)}f} ms"


def cells(sides: Sides, runs_command: bool) -> list[str]:
    def compared(ours: float, floor: float) -> list[str]:
        return [duration(ours), duration(floor), f"{ours / floor:.1f}x"]

    python, command, floor = [""] * 3, [""] * 3, 0.0
    if sides.ours and sides.floor:
        gc.collect()  # Or a short job might pay for an earlier one's garbage.
        ours, floor = seconds_to_call(sides.ours), seconds_to_call(sides.floor)
        python = compared(ours, floor)
    if sides.command and runs_command:
        ours = seconds_to_run(Path(sysconfig.get_path("scripts"), "vilamr"), *sides.command)
        command = compared(ours, floor + seconds_to_import(sides.imports))
    return python + command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=f"Any of: {', '.join(JOBS)}. Defaults to all.")
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=INPUTS)
    parser.add_argument("--no-commands", action="store_true", help="Time only the functions.")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"'{min(unknown)}' is not a job.")
    print_setting()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(Path(scratch))
        for name in arguments.jobs or JOBS:
            job, sizes = JOBS[name]
            for size in (size for size in sizes if size in arguments.inputs):
                with tempfile.TemporaryDirectory(dir=scratch) as output:
                    os.environ["VILAMR_FEATURE_CACHE"] = f"{output}/features"
                    # A third size is for the function alone, since every command costs its start-up.
                    row = cells(job(inputs, size, Path(output)), size in sizes[:2] and not arguments.no_commands)
                print(f"| {' | '.join([f'`{name}`', size, *row])} |", flush=True)


if __name__ == "__main__":
    main()
