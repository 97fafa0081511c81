"""`vilamr curate`."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from ..curation.settings import STEPS
from ..errors import InputError
from ..generation.endpoint import Endpoint
from ..runtime.user_functions import load_function
from .data_options import DataOptions, with_data_options
from .endpoint_options import ApiKeyVariable, EndpointUrl, ExtraBody, TokenCapField, make_endpoint
from .models import load_on_device, register_for_function

app = typer.Typer()

StepName = enum.StrEnum("StepName", {name: name for name in STEPS})  # type: ignore[misc]


def _option(panel: str, text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **settings)


@app.command()
@with_data_options
def curate(
    data: Annotated[list[str], typer.Argument(help="Files, Hub ids, or sources as NAME or NAME=LOCAL_COPY.")],
    output: Annotated[Path, typer.Option(help="A new folder, or an earlier run's, to go on with.")],
    data_options: DataOptions,
    model: Annotated[str | None, typer.Option(help="Its name on the endpoint, or else a Hub id or folder.")] = None,
    step: Annotated[list[StepName] | None, typer.Option(help="Repeat it for each. Defaults to all four.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the calls and show the prompts only.")] = False,
    licence: Annotated[str | None, typer.Option(help="Of your own rows, for the card.")] = None,
    limit: Annotated[int | None, _option("Rows", "Only the first so many, from all sources alike.", min=1)] = None,
    where: Annotated[
        list[str] | None, _option("Rows", "Only rows with this field or tag: NAME, NAME=A|B or NAME!=A|B.")
    ] = None,
    size: Annotated[list[str] | None, _option("Rows", "A random sample of one source.", metavar="SOURCE=ROWS")] = None,
    leak_check: Annotated[
        list[str] | None, _option("Rows", "Remove the rows of a benchmark: NAME, NAME=LOCAL_COPY or a file.")
    ] = None,
    threshold: Annotated[float, _option("Steps", "The lowest mean score that is kept.", min=0, max=1)] = 0.6,
    verify_with_image: Annotated[bool, _option("Steps", "Show the verifier the image.")] = False,
    rule: Annotated[
        str | None,
        _option("Steps", "Gives a record's pool.", metavar="FILE.py:FUNCTION", callback=register_for_function),
    ] = None,
    keep_descriptions: Annotated[bool, _option("Steps", "Write the descriptions, for training on them.")] = True,
    describer_model: Annotated[str | None, _option("Steps", "Another model for the step describe.")] = None,
    describer_endpoint: Annotated[str | None, _option("Steps", "Its API, if not --endpoint.", metavar="URL")] = None,
    describer_api_key_variable: Annotated[str | None, _option("Steps", "The variable with that API's key.")] = None,
    max_new_tokens: Annotated[int, _option("Calls", "The limit for each reply.", min=1)] = 1024,
    temperature: Annotated[float, _option("Calls", "Above 0, new replies are sampled.", min=0)] = 0.0,
    concurrency: Annotated[int | None, _option("Calls", "The most at a time. 8 for an endpoint.", min=1)] = None,
    timeout: Annotated[float | None, _option("Endpoint", "Seconds to wait for a reply. Defaults to 600.")] = None,
    max_retries: Annotated[int | None, _option("Endpoint", "Repeats of a call. Defaults to 5.")] = None,
    endpoint: EndpointUrl = None,
    api_key_variable: ApiKeyVariable = None,
    token_cap_field: TokenCapField = None,
    extra_body: ExtraBody = None,
) -> None:
    """Make chain-of-thought training data: describe, rewrite, verify and group. Run it again to resume or retry."""
    from ..curation import api, inputs  # Slow to import.

    waiting: dict[str, Any] = {"timeout": timeout, "max_retries": max_retries}
    server: dict[str, Any] = {"api_key_variable": api_key_variable, "token_cap_field": token_cap_field}
    if endpoint or not describer_endpoint:  # Otherwise these are for the describer alone.
        server |= waiting
    remote = make_endpoint(endpoint, model, extra_body, **server)
    if describer_endpoint:
        # It gets only a key that is named for it, never the main endpoint's.
        given = {name: value for name, value in waiting.items() if value is not None}
        remote_describer: Endpoint | None = Endpoint(
            describer_endpoint, describer_model or "", api_key_variable=describer_api_key_variable, **given
        )
    elif describer_api_key_variable:
        raise InputError("--describer-api-key-variable needs --describer-endpoint.")
    else:
        remote_describer = make_endpoint(endpoint, describer_model, extra_body, **server) if describer_model else None

    api.check_output(output, *inputs.locations([*data, *(leak_check or [])]))
    examples = inputs.load_inputs(data, where or [], size or [], **data_options)
    benchmarks = inputs.load_leak_checks(leak_check or [])
    pool_of = load_function(rule) if rule else None
    labeller, processor = (remote, None) if remote or not model else load_on_device(model)
    summary = api.curate(
        labeller,
        processor,
        examples,
        output,
        steps=[name.value for name in step] if step else STEPS,  # type: ignore[misc]
        threshold=threshold,
        verify_with_image=verify_with_image,
        rule=pool_of,
        leak_check=benchmarks,
        describer=remote_describer or (load_on_device(describer_model) if describer_model else None),
        keep_descriptions=keep_descriptions,
        licence=licence,
        limit=limit,
        dry_run=dry_run,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        batch_size=concurrency,
    )
    for name, prompt in summary.first_prompts.items():
        typer.secho(f"The first prompt of {name}:", bold=True)
        typer.echo(prompt + "\n")
    typer.echo(summary)
    if dry_run:
        typer.echo("This was a dry run: nothing was sent or written.")
        return
    if summary.failed:
        typer.echo(f"'{output / 'failed.jsonl'}' gives the causes. Run the same command again to retry those rows.")
    if not summary.kept:
        raise InputError(f"No row was kept. The files in '{output}' say why.")
    typer.echo(f"The data set and its card are in '{output}'.")
