"""
What `evaluate` adds to a bare `generate`, and how long scoring takes.

    python benchmarks/evaluation.py overhead [--model NAME]
    python benchmarks/evaluation.py scoring

The rows and the replies are made up. Models are loaded, and the imports are done, before the clock starts.
"""

import argparse
import json
import tempfile
from pathlib import Path

import workloads
from measuring import Measurement, in_own_process, measured, print_setting

from transformers_vilamr import evaluate, generate, score


def answer(arguments: argparse.Namespace, with_evaluation: bool) -> Measurement:
    model, processor = workloads.load(arguments.model)
    options = {"strategy": arguments.strategy, "max_new_tokens": 96}
    with tempfile.TemporaryDirectory() as folder:
        _, rows = workloads.puzzles(arguments.rows, Path(folder))
        with measured() as measurement:
            if with_evaluation:
                run = evaluate(model, processor, rows, output_dir=Path(folder, "run"), **options)
                measurement.result = [row.prediction.text for row in run.rows]
            else:
                measurement.result = [reply.text for reply in generate(model, processor, rows, **options)]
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
    rows = [
        row | {"id": number, "images": []} for number, row in enumerate(workloads.questions([Path()], arguments.rows))
    ]
    replies = [{"id": row["id"], "text": f"{row['rationale']}\nAnswer: A"} for row in rows]
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch, "questions.jsonl"), Path(scratch, "predictions.jsonl")
        for path, lines in zip(files, (rows, replies), strict=True):
            path.write_text("\n".join(map(json.dumps, lines)))
        for title, output_dir in [("scores", None), ("scores, results and report", Path(scratch, "run"))]:
            result = in_own_process(score_files, *files, output_dir)
            print(f"{arguments.rows} replies, {title}: {result.seconds:.2f} s (accuracy {result.result:.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("overhead")
    command.set_defaults(run=overhead)
    command.add_argument("--model", default="default-shape", help="as in generation.py")
    command.add_argument("--strategy", default="cot")
    command.add_argument("--rows", type=int, default=24)
    command.add_argument("--repeats", type=int, default=1)
    command = commands.add_parser("scoring")
    command.set_defaults(run=scoring)
    command.add_argument("--rows", type=int, default=25_000)
    arguments = parser.parse_args()
    print_setting()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
