"""The script behind `MathComparer`. It answers each line of standard input with a line of JSON."""

import faulthandler
import json
import logging
import os
import signal
import sys
import warnings
from pathlib import Path

lazy from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

_MEMORY_LIMIT = 1 << 30


def are_equal(answer: str, reference: str) -> bool | None:
    given = _parse(answer)
    return verify(_parse(reference), given, timeout_seconds=None) if given else None


def _parse(text: str) -> list:
    # The library's list of units holds single letters, so it would read "2t" as 2.
    normalization = LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all", equations=False
    )
    # Only the LaTeX parser is used, because the one for plain expressions passes its input to `eval`.
    config = LatexExtractionConfig(boxed_match_priority=0, normalization_config=normalization)
    return parse(f"\\boxed{{{text}}}", [config], "no_fallback", "first_match", parsing_timeout=None)


def serve(seconds: float) -> None:
    # Ctrl-C reaches the whole process group, and is the parent's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.disable()
    warnings.simplefilter("ignore")
    are_equal("x + 0.5", "1/2 + x")  # The first call is slow, so it is made before any time limit applies.
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    print("ready", flush=True)
    with Path(os.devnull).open("w") as nowhere:
        for line in sys.stdin:
            # This watchdog is a C thread, so it also ends a computation that never returns to the interpreter.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            verdict = are_equal(*json.loads(line))
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
