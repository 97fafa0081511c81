"""`vilamr curate`."""

from pathlib import Path
from typing import Annotated

import typer

from ..curation.settings import Step
from ..errors import InputError, printable
from .options import (
    DataOptions,
    EndpointOptions,
    ImageOptions,
    ModelOptions,
    Thinking,
    check_no_model_options,
    given,
    make_endpoint,
    option,
    panel,
)
lazy from ..building.named_model import load_on_device
lazy from ..curation import api, inputs
lazy from ..runtime.user_functions import load_function

_rows, _steps, _calls = panel("Rows"), panel("Steps"), panel("Calls")


def curate(
    data: Annotated[list[str], typer.Argument(help="Files, Hub ids, or sources as NAME or NAME=LOCAL_COPY.")],
    output: Annotated[Path, option("A new folder, or an earlier run's, to go on with.")],
    reading: DataOptions,
    server: EndpointOptions,
    image_options: ImageOptions,
    loading: ModelOptions,
    model: Annotated[str | None, option("Its name on the endpoint, or else a Hub id or folder.")] = None,
    step: Annotated[list[Step] | None, option("Repeat it for each. Defaults to all four.")] = None,
    dry_run: Annotated[bool, option("Count the calls and show the prompts only.", "--dry-run")] = False,
    licence: Annotated[str | None, option("Of your own rows, for the card.")] = None,
    limit: Annotated[int | None, _rows("Only the first so many, from all sources alike.", min=1)] = None,
    where: Annotated[list[str] | None, _rows("Only rows with this field or tag: NAME, NAME=A|B or NAME!=A|B.")] = None,
    size: Annotated[list[str] | None, _rows("A random sample of one source.", metavar="SOURCE=ROWS")] = None,
    leak_check: Annotated[list[str] | None, _rows("Remove a benchmark's rows: NAME, NAME=COPY or a file.")] = None,
    threshold: Annotated[float, _steps("The lowest mean score that is kept.", min=0, max=1)] = 0.6,
    verify_with_image: Annotated[bool, _steps("Show the verifier the image.")] = False,
    rule: Annotated[str | None, _steps("Gives a record's pool.", metavar="FILE.py:FUNCTION")] = None,
    keep_descriptions: Annotated[bool, _steps("Write the descriptions, for training on them.")] = True,
    describer_model: Annotated[str | None, _steps("Another model for the step describe.")] = None,
    describer_endpoint: Annotated[str | None, _steps("Its API, if not --endpoint.", metavar="URL")] = None,
    describer_api_key_variable: Annotated[str | None, _steps("The variable with that API's key.")] = None,
    max_new_tokens: Annotated[int, _calls("The limit for each reply.", min=1)] = 1024,
    temperature: Annotated[float, _calls("Above 0, new replies are sampled.", min=0)] = 0.0,
    thinking: Thinking = None,
    concurrency: Annotated[int | None, _calls("The most at a time. 8 for an endpoint.", min=1)] = None,
) -> None:
    """Make chain-of-thought training data: describe, rewrite, verify and group. Run it again to resume or retry."""
    if describer_api_key_variable and not describer_endpoint:
        raise InputError("--describer-api-key-variable needs --describer-endpoint.")
    describer_server = server
    if describer_endpoint:
        # It gets only a key that is named for it, never the main endpoint's.
        waiting = {name: server[name] for name in server.keys() & {"timeout", "max_retries"}}
        describer_server = waiting | {"url": describer_endpoint, "api_key_variable": describer_api_key_variable}
        server = server if "url" in server else {name: server[name] for name in server.keys() - waiting.keys()}
    remote = make_endpoint(model, **server)
    describer = make_endpoint(describer_model, **describer_server) if describer_model or describer_endpoint else None
    if remote and (describer or not describer_model):
        check_no_model_options(loading)

    api.check_output(output, *inputs.locations([*data, *(leak_check or [])]))
    examples = inputs.load_inputs(data, where or [], size or [], **reading)
    benchmarks = inputs.load_leak_checks(leak_check or [])
    options = given(steps=step, threshold=threshold, verify_with_image=verify_with_image, leak_check=benchmarks)
    options |= given(rule=load_function(rule) if rule else None, keep_descriptions=keep_descriptions, licence=licence)
    options |= given(max_new_tokens=max_new_tokens, temperature=temperature, batch_size=concurrency, thinking=thinking)
    options |= given(image_options=image_options)
    labeller, processor = (remote, None) if remote or not model else load_on_device(model, **loading)
    options["describer"] = describer or (load_on_device(describer_model, **loading) if describer_model else None)
    summary = api.curate(labeller, processor, examples, output, limit=limit, dry_run=dry_run, **options)
    for name, prompt in summary.first_prompts.items():
        typer.secho(f"The first prompt of {name}:", bold=True)
        typer.echo(printable(prompt, keep="\n\t") + "\n")
    typer.echo(printable(summary, keep="\n"))
    if dry_run:
        typer.echo("This was a dry run: nothing was sent or written.")
        return
    if summary.failed:
        typer.echo(f"'{output / 'failed.jsonl'}' gives the causes. Run the same command again to retry those rows.")
    if not summary.kept:
        raise InputError(f"No row was kept. The files in '{output}' say why.")
    typer.echo(f"The data set and its card are in '{output}'.")
