"""`vilamr eval`, `score` and `compare`."""

import enum
import json
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer
from rich.console import Console

from ..errors import InputError
from ..generation.endpoint import read_api_key
from .data_options import DataOptions, with_data_options
from .endpoint_options import ApiKeyVariable, EndpointUrl, ExtraBody, TokenCapField, make_endpoint
from .models import load_on_device, register_for_function
from .options import DtypeName, StrategyName
lazy from ..evaluation.judge.verdicts import Judge
lazy from ..evaluation.results import Comparison, ScoredRun

app = typer.Typer()

Missing = enum.StrEnum("Missing", ["error", "wrong", "skip"])
Data = Annotated[str, typer.Argument(help="A benchmark's name, a Hub id or a file.")]
Source = Annotated[str | None, typer.Option(help="A local copy of the benchmark, or another Hub id for it.")]
MetricName = Annotated[
    str | None,
    typer.Option(
        help="For open questions: exact, numeric, numeric:0.01, numeric:5%, f1 or FILE.py:FUNCTION.",
        callback=register_for_function,
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in the place of tables.")]
JudgeUrl = Annotated[
    str | None, typer.Option(metavar="URL", help="The API of a model that marks replies.", rich_help_panel="Judge")
]
JudgeModel = Annotated[str | None, typer.Option(help="Its name there.", rich_help_panel="Judge")]
JudgeKeyVariable = Annotated[
    str | None, typer.Option(help="The variable with its key. Defaults to VILAMR_API_KEY.", rich_help_panel="Judge")
]


@app.command("eval")
@with_data_options
def evaluate(
    data: Data,
    output: Annotated[Path, typer.Option(help="The run's folder. The same command resumes from it.")],
    data_options: DataOptions,
    model: Annotated[str | None, typer.Option(help="Hub id or folder. Defaults to the SmolVLM graft.")] = None,
    strategy: Annotated[
        list[StrategyName] | None, typer.Option(help="Repeat it to compare several. Defaults to the model's own.")
    ] = None,
    source: Source = None,
    metric: MetricName = None,
    open_instruction: Annotated[
        str | None, typer.Option(help='Closes open questions under direct and cod, as in "Answer with one word."')
    ] = None,
    without_media: Annotated[bool, typer.Option("--no-images", help="Leave out images and audio.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Take a fixed random sample of questions.")] = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Count rows that are too long for the model as wrong.")
    ] = False,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="For each reply. Defaults to 512.")] = None,
    max_description_tokens: Annotated[int | None, typer.Option(min=1, help="Defaults to 256.")] = None,
    confidence_threshold: Annotated[
        float | None, typer.Option(min=0, max=1, help="auto keeps a direct answer this probable. Defaults to 0.8.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="Decoding is greedy without it.")] = None,
    seed: Annotated[int | None, typer.Option(help="For sampling. Defaults to 0.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="The most rows, or calls, at a time.")] = None,
    dtype: Annotated[DtypeName | None, typer.Option(help="Defaults to the model's own where that is fast.")] = None,
    endpoint: EndpointUrl = None,
    api_key_variable: ApiKeyVariable = None,
    token_cap_field: TokenCapField = None,
    extra_body: ExtraBody = None,
    judge_endpoint: JudgeUrl = None,
    judge_model: JudgeModel = None,
    judge_api_key_variable: JudgeKeyVariable = None,
    as_json: AsJson = False,
) -> None:
    """Answer a benchmark or your own questions, and score the replies. Runs under accelerate launch too."""
    from ..evaluation.run import Evaluation  # They import datasets, which `ask` need not wait for.
    from ..evaluation.task import Task

    remote = make_endpoint(
        endpoint, model, extra_body, api_key_variable=api_key_variable, token_cap_field=token_cap_field
    )
    if remote and dtype:
        raise InputError("--dtype is for a local model. An endpoint's server decides its own.")
    judge = _judge(judge_endpoint, judge_model, judge_api_key_variable)
    if remote and judge_endpoint and not (api_key_variable or judge_api_key_variable):
        is_another_server = urlsplit(judge_endpoint).netloc != urlsplit(remote.url).netloc
        if is_another_server and read_api_key(remote):
            raise InputError("One key would go to two servers. Set --api-key-variable or --judge-api-key-variable.")
    evaluation = Evaluation(
        Task(data, metric, judge, limit, open_instruction, source=source, **data_options),
        output,
        [name.value for name in strategy or ()],  # type: ignore[misc]
        without_media=without_media,
        keep_going=keep_going,
        batch_size=batch_size,
        max_new_tokens=max_new_tokens,
        max_description_tokens=max_description_tokens,
        confidence_threshold=confidence_threshold,
        seed=seed,
        **({} if temperature is None else {"temperature": temperature}),
    )
    if remote:
        result = evaluation.run(remote, None)
    else:
        loaded, processor = load_on_device(model, dtype and dtype.value)
        result = evaluation.run(loaded, processor, model_name=model or "the SmolVLM graft")
    if evaluation.processes.rank == 0:
        _print(result, as_json)
        typer.echo(f"Saved to {output}.", err=True)


@app.command()
@with_data_options
def score(
    data: Data,
    predictions: Annotated[Path, typer.Argument(help="A file with each question's id and the reply's text.")],
    data_options: DataOptions,
    output: Annotated[Path | None, typer.Option(help="A folder for the scores and the report.")] = None,
    source: Source = None,
    metric: MetricName = None,
    missing: Annotated[Missing, typer.Option(help="What becomes of a question with no prediction.")] = Missing.error,
    ignore_extra: Annotated[bool, typer.Option("--ignore-extra", help="Pass over ids that DATA lacks.")] = False,
    reply_column: Annotated[str | None, typer.Option(help="The field of PREDICTIONS with the reply.")] = None,
    judge_endpoint: JudgeUrl = None,
    judge_model: JudgeModel = None,
    judge_api_key_variable: JudgeKeyVariable = None,
    as_json: AsJson = False,
) -> None:
    """Score replies that exist already. It needs neither a model nor the media."""
    from ..evaluation import api

    result = api.score(
        data,
        predictions,
        output_dir=output,
        metric=metric,
        judge=_judge(judge_endpoint, judge_model, judge_api_key_variable),
        missing=missing.value,  # type: ignore[arg-type]
        ignore_extra=ignore_extra,
        reply_column=reply_column,
        source=source,
        **data_options,
    )
    _print(result, as_json)
    if output:
        typer.echo(f"Saved to {output}.", err=True)


@app.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(help="Output folders of eval or score. The first is the baseline.")],
    report: Annotated[Path | None, typer.Option(help="A new HTML file for the comparison.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare runs on the same questions, with paired differences."""
    from ..evaluation import comparison

    _print(comparison.compare(runs, report=report), as_json)


def _judge(url: str | None, model: str | None, key_variable: str | None) -> Judge | None:
    from ..evaluation.judge.verdicts import Judge

    if (url or model or key_variable) and not (url and model):
        raise InputError("A judge needs both --judge-endpoint and --judge-model.")
    endpoint = make_endpoint(url, model, api_key_variable=key_variable)
    return Judge(endpoint) if endpoint else None


def _print(result: ScoredRun | Comparison, as_json: bool) -> None:
    from ..evaluation.folder import summary_of
    from ..evaluation.report.terminal import notes, tables

    if as_json:
        typer.echo(json.dumps(summary_of(result), indent=2))
    else:
        Console().print(*tables(result), sep="\n")
    for note in notes(result):
        typer.echo(note, err=True)
