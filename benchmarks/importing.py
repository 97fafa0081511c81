"""
The time to import the package, beside that of Transformers' LLaVA classes. Each import gets a new process.

    python benchmarks/importing.py
"""

import statistics
import subprocess
import sys

REPEATS = 5
IMPORTS = {
    "Ours": "import transformers_vilamr",
    "LLaVA": "from transformers import LlavaConfig, LlavaForConditionalGeneration, LlavaImageProcessor, LlavaProcessor",
}


def seconds_to_run(statement: str) -> float:
    program = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return float(subprocess.check_output([sys.executable, "-c", program]))


def main() -> None:
    trials = [[seconds_to_run(statement) for statement in IMPORTS.values()] for _ in range(REPEATS)]
    ours, llava = map(statistics.median, zip(*trials, strict=True))
    print(f"Ours {ours:.2f} s, LLaVA {llava:.2f} s: {ours / llava:.2f} times as long")


if __name__ == "__main__":
    main()
