"""
What `evaluate` adds to a bare `generate`, and how long scoring takes.

    python benchmarks/evaluation.py overhead PATH/TO/PuzzleVQA/data --model outputs/puzzlevqa
    python benchmarks/evaluation.py scoring PATH/TO/questions.json PATH/TO/predictions.jsonl

Models are loaded, and the commands' imports are done, before the clock starts.
"""

import argparse
import itertools
import json
import random
import tempfile
from pathlib import Path

from measuring import Measurement, in_own_process, measured, print_setting

from transformers_vilamr import generate, load_examples
from transformers_vilamr.building.named_model import load_pretrained
from transformers_vilamr.data.benchmarks import load_benchmark
from transformers_vilamr.data.tables import read_rows
from transformers_vilamr.evaluation.api import evaluate, score
from transformers_vilamr.runtime.devices import default_device


def answer(arguments: argparse.Namespace, with_evaluation: bool) -> Measurement:
    puzzles = load_benchmark("puzzlevqa", arguments.data)
    rows = load_examples(puzzles.select(random.Random(0).sample(range(len(puzzles)), arguments.rows)))
    model, processor = load_pretrained(arguments.model)
    model.to(default_device())
    with tempfile.TemporaryDirectory() as folder, measured() as measurement:
        if with_evaluation:
            run = evaluate(model, processor, rows, arguments.strategy, output_dir=folder)
            measurement.result = [row.prediction.text for row in run.rows]
        else:
            measurement.result = [reply.text for reply in generate(model, processor, rows, arguments.strategy)]
    return measurement


def overhead(arguments: argparse.Namespace) -> None:
    for _ in range(arguments.repeats):
        bare, full = (in_own_process(answer, arguments, with_evaluation) for with_evaluation in (False, True))
        print(
            f"{arguments.rows} puzzles, {arguments.strategy}: generate {bare.seconds:.1f} s, evaluate "
            f"{full.seconds:.1f} s, ratio {full.seconds / bare.seconds:.3f}; same replies: {bare.result == full.result}"
        )


def score_files(questions: Path, predictions: Path, output_dir: Path | None) -> Measurement:
    with measured() as measurement:
        measurement.result = score(questions, predictions, output_dir=output_dir).scores.accuracy
    return measurement


def scoring(arguments: argparse.Namespace) -> None:
    """The ViLaMR authors' files, repeated under new ids."""
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch, "questions.jsonl"), Path(scratch, "predictions.jsonl")
        for source, copy in zip((arguments.questions, arguments.predictions), files, strict=True):
            rows = itertools.islice(itertools.cycle(read_rows(source)), arguments.rows)
            copy.write_text("\n".join(json.dumps(row | {"question_id": number}) for number, row in enumerate(rows)))
        for title, output_dir in [("scores", None), ("scores, results and report", Path(scratch, "run"))]:
            result = in_own_process(score_files, *files, output_dir)
            print(f"{arguments.rows} replies, {title}: {result.seconds:.2f} s (accuracy {result.result:.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("overhead")
    command.set_defaults(run=overhead)
    command.add_argument("data")
    command.add_argument("--model")
    command.add_argument("--strategy", default="cot")
    command.add_argument("--rows", type=int, default=24)
    command.add_argument("--repeats", type=int, default=1)
    command = commands.add_parser("scoring")
    command.set_defaults(run=scoring)
    command.add_argument("questions")
    command.add_argument("predictions")
    command.add_argument("--rows", type=int, default=25_000)
    arguments = parser.parse_args()
    print_setting()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
