"""
How much `--quantize int8` changes the default model's replies, and its time. It downloads that model.

    python benchmarks/quantization.py [--model NAME] [--puzzles COUNT]

The rows are drawn puzzles. Each is answered directly, and the first eight are described in 48 tokens.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import workloads
from measuring import print_setting

import transformers_vilamr as vilamr
from transformers_vilamr.building.named_model import load_on_device
from transformers_vilamr.chat.encoder import common_prefix_length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a Hub id or a folder")
    parser.add_argument("--puzzles", type=int, default=24)
    arguments = parser.parse_args()
    print_setting()
    answers, descriptions = [], []
    with tempfile.TemporaryDirectory() as folder:
        rows = workloads.puzzles(arguments.puzzles, Path(folder))[1]
        for quantize in (None, "int8"):
            model, processor = load_on_device(arguments.model, quantize=quantize)
            start = time.perf_counter()
            answers.append(
                [reply.answer for reply in vilamr.generate(model, processor, rows, "direct", max_new_tokens=8)]
            )
            described = vilamr.describe(model, processor, rows[:8], max_description_tokens=48)
            descriptions.append([processor.tokenizer.encode(record["description"]) for record in described])
            print(f"{quantize or 'Not quantised'}: {time.perf_counter() - start:.1f} s", flush=True)
    same = sum(first == second for first, second in zip(*answers, strict=True))
    shared = list(map(common_prefix_length, *descriptions, strict=True))
    equal = sum(first == second for first, second in zip(*descriptions, strict=True))
    print(f"Answers: {same} of {len(rows)} are the same.")
    print(f"Descriptions: {equal} of {len(shared)} are the same. Median common start: {statistics.median(shared)}.")


if __name__ == "__main__":
    main()
