"""
Comparing mathematical expressions with math-verify, in a process of its own.

A reply such as `9^{9^{9^9}}` can keep SymPy busy for ever. The library's own time limit is a signal, which works only
on the main thread and changes the whole process. A separate process can be stopped from any thread, and its memory
capped.
"""

import importlib.util
import json
import subprocess
import sys
import threading
import weakref
from pathlib import Path

from ...errors import InputError

_SCRIPT = Path(__file__).with_name("math_process.py")


class MathComparer:
    """Safe to share between threads. Its process starts at the first comparison, and again after it was stopped."""

    def __init__(self, seconds: float = 5.0) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise InputError("The metric `math` needs math-verify. Run: pip install 'transformers-vilamr[math]'")
        self._seconds = seconds
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def are_equal(self, answer: str, reference: str) -> bool | None:
        """None if the answer cannot be parsed, or the comparison passes its limit on time or memory."""
        with self._lock:
            # The process is put back only after it has replied, so that an interrupted call leaves no stale reply.
            process, self._process = self._process or self._start(), None
            assert process.stdin and process.stdout
            print(json.dumps([answer, reference]), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                _stop(process)
                return None
            self._process = process
            return json.loads(line)

    def _start(self) -> subprocess.Popen[str]:
        # Run as a script, it does not import this package. -P keeps the script's folder off the module path.
        command = [sys.executable, "-P", str(_SCRIPT), str(self._seconds)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        weakref.finalize(self, _stop, process)
        assert process.stdout
        if not process.stdout.readline():
            raise RuntimeError("The process that runs math-verify did not start. Its error is printed above.")
        return process


def _stop(process: subprocess.Popen[str]) -> None:
    with process:  # Leaving the block closes the pipes and waits.
        process.kill()
