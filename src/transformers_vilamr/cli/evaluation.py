"""`vilamr eval`, `score` and `compare`."""

import json
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

import typer
from rich.console import Console

from ..chat.prompts import Strategy
from ..errors import InputError
from ..generation.endpoint import Endpoint, read_api_key
from .options import (
    DataOptions,
    EndpointOptions,
    ImageOptions,
    JudgeOptions,
    ModelOptions,
    Thinking,
    check_no_model_options,
    given,
    make_endpoint,
    option,
)
lazy from ..building.named_model import load_on_device
lazy from ..evaluation import api, comparison
lazy from ..evaluation.folder import summary_of
lazy from ..evaluation.judge.verdicts import Judge
lazy from ..evaluation.report.terminal import notes, tables
lazy from ..evaluation.results import Comparison, ScoredRun
lazy from ..evaluation.run import Evaluation
lazy from ..evaluation.task import Task

Missing = Literal["error", "wrong", "skip"]
Data = Annotated[list[str], typer.Argument(help="A benchmark's name, a Hub id or a file. Several are scored as one.")]
Source = Annotated[str | None, option("A local copy of the benchmark, or another Hub id for it.")]
MetricName = Annotated[
    str | None,
    option("For open questions: exact, numeric, numeric:5%, math, f1, relaxed, anls, vqa or FILE.py:FUNCTION."),
]
AsJson = Annotated[bool, option("Print JSON in the place of tables.", "--json")]


def evaluate(
    data: Data,
    output: Annotated[Path, option("The run's folder. The same command resumes from it.")],
    reading: DataOptions,
    server: EndpointOptions,
    image_options: ImageOptions,
    loading: ModelOptions,
    judging: JudgeOptions,
    model: Annotated[str | None, option("Hub id or folder. Defaults to the SmolVLM graft.")] = None,
    strategy: Annotated[list[Strategy] | None, option("Repeat it to compare. Defaults to the model's own.")] = None,
    source: Source = None,
    metric: MetricName = None,
    open_instruction: Annotated[
        str | None, option('Closes open questions under direct and cod, as in "Answer with one word."')
    ] = None,
    without_media: Annotated[bool, option("Leave out images and audio.", "--no-images")] = False,
    limit: Annotated[int | None, option("Take a fixed random sample of questions.", min=1)] = None,
    keep_going: Annotated[bool, option("Count rows that are too long for the model as wrong.", "--keep-going")] = False,
    max_new_tokens: Annotated[int | None, option("For each reply. Defaults to 512.", min=1)] = None,
    max_description_tokens: Annotated[int | None, option("Defaults to 256.", min=1)] = None,
    confidence_threshold: Annotated[
        float | None, option("auto keeps a direct answer this probable. Defaults to 0.8.", min=0, max=1)
    ] = None,
    thinking: Thinking = None,
    temperature: Annotated[float | None, option("Decoding is greedy without it.", min=0)] = None,
    seed: Annotated[int | None, option("For sampling. Defaults to 0.")] = None,
    batch_size: Annotated[int | None, option("The most rows, or calls, at a time.", min=1)] = None,
    as_json: AsJson = False,
) -> None:
    """Answer a benchmark or your own questions, and score the replies. Runs under accelerate launch too."""
    remote = make_endpoint(model, **server)
    if remote:
        check_no_model_options(loading)
    judge = Judge(Endpoint(**judging)) if judging else None
    if remote and judging and "api_key_variable" not in server | judging:
        is_another_server = urlsplit(judging["url"]).netloc != urlsplit(remote.url).netloc
        if is_another_server and read_api_key(remote):
            raise InputError("One key would go to two servers. Set --api-key-variable or --judge-api-key-variable.")
    task = Task(data, metric, judge, limit, open_instruction, source=source, **reading)
    options = given(max_new_tokens=max_new_tokens, max_description_tokens=max_description_tokens, batch_size=batch_size)
    options |= given(confidence_threshold=confidence_threshold, temperature=temperature, seed=seed, thinking=thinking)
    options |= given(image_options=image_options)
    evaluation = Evaluation(task, output, strategy or [], without_media=without_media, keep_going=keep_going, **options)
    if remote:
        result = evaluation.run(remote, None)
    else:
        loaded, processor = load_on_device(model, **loading)
        result = evaluation.run(loaded, processor, model_name=model or "the SmolVLM graft")
    if evaluation.processes.rank == 0:
        _print(result, as_json)
        typer.echo(f"Saved to {output}.", err=True)


def score(
    data: Data,
    predictions: Annotated[Path, typer.Argument(help="A file with each question's id and the reply's text.")],
    reading: DataOptions,
    judging: JudgeOptions,
    output: Annotated[Path | None, option("A folder for the scores and the report.")] = None,
    source: Source = None,
    metric: MetricName = None,
    missing: Annotated[Missing, option("What becomes of a question with no prediction.")] = "error",
    ignore_extra: Annotated[bool, option("Pass over ids that DATA lacks.", "--ignore-extra")] = False,
    reply_column: Annotated[str | None, option("The field of PREDICTIONS with the reply.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score replies that exist already. It needs neither a model nor the media."""
    judge = Judge(Endpoint(**judging)) if judging else None
    options = reading | given(source=source, missing=missing, ignore_extra=ignore_extra, reply_column=reply_column)
    result = api.score(data, predictions, output_dir=output, metric=metric, judge=judge, **options)
    _print(result, as_json)
    if output:
        typer.echo(f"Saved to {output}.", err=True)


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Output folders of eval or score. The first is the baseline.")],
    report: Annotated[Path | None, option("A new HTML file for the comparison.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare runs on the same questions, with paired differences."""
    _print(comparison.compare(runs, report=report), as_json)


def _print(result: ScoredRun | Comparison, as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(summary_of(result), indent=2))
    else:
        Console().print(*tables(result), sep="\n")
    for note in notes(result):
        typer.echo(note, err=True)
