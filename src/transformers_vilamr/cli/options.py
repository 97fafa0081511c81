"""The groups of options that several commands share."""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer

from ..errors import InputError
from ..generation.endpoint import Endpoint
lazy from ..training.recipes.yaml_files import read_value

type Command = Callable[..., None]
# The keyword arguments that the user gave. Those left out keep the defaults of the function that takes them.
type Options = dict[str, Any]
DtypeName = Literal["float32", "bfloat16", "float16"]


def panel(title: str) -> Callable[..., Any]:
    """Makes options that `--help` lists under `title`. Each takes its help text first."""
    return lambda text, *names, **settings: typer.Option(*names, help=text, rich_help_panel=title, **settings)


def with_option_groups(command: Command) -> Command:
    """
    Expand each parameter of the form `Annotated[Options, function]` into that function's own parameters.

    The user sees those as options, and the command gets what the function makes of them.
    """
    own = inspect.signature(command).parameters
    hints = {name: get_args(parameter.annotation) for name, parameter in own.items()}
    groups = {name: hint[1] for name, hint in hints.items() if hint[:1] == (Options,)}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{key: arguments.pop(key) for key in inspect.signature(group).parameters})
        command(**arguments)

    parameters = [parameter for name, parameter in own.items() if name not in groups]
    parameters += [each for group in groups.values() for each in inspect.signature(group).parameters.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def given(**options: Any) -> Options:
    return {name: value for name, value in options.items() if value is not None}


option, _data, _endpoint, _judge = map(panel, ["Options", "Reading the data", "Endpoint", "Judge"])
_model = panel("Loading a local model")


def _data_options(
    media_root: Annotated[Path | None, _data("Where relative paths start. Defaults to the data's folder.")] = None,
    column: Annotated[list[str] | None, _data("Your column for a field. Repeatable.", metavar="FIELD=NAME")] = None,
    config: Annotated[str | None, _data("The configuration of a data set on the Hub.")] = None,
    split: Annotated[str | None, _data("The split of a data set, or the sheet of a workbook.")] = None,
    encoding: Annotated[str | None, _data("Of a text file that is not Unicode, such as cp1252.")] = None,
    allow_urls: Annotated[bool | None, _data("Download the media that rows name by URL.", "--allow-urls")] = None,
) -> Options:
    """The arguments of `load_examples`."""
    columns: dict[str, list[str]] = {}
    for pair in column or []:
        field, _, name = pair.partition("=")
        if not (field and name):
            raise InputError(f"--column takes FIELD=NAME, as in question=Frage, but got '{pair}'.")
        columns.setdefault(field, []).append(name)
    options = given(media_root=media_root, config=config, split=split, encoding=encoding, allow_urls=allow_urls)
    return options | given(columns=columns or None)


def _image_options(
    image_option: Annotated[
        list[str] | None, option("A setting of the image processor, as max_tiles=4. Repeatable.", metavar="NAME=VALUE")
    ] = None,
) -> Options:
    """The `image_options` of `generate`. Values are written as in a recipe."""
    options: Options = {}
    for pair in image_option or []:
        name, _, value = map(str.strip, pair.partition("="))
        if not (name and value):
            raise InputError(f"--image-option takes NAME=VALUE, as in max_tiles=4, but got '{pair}'.")
        if name in options:
            raise InputError(f"--image-option sets `{name}` twice. Keep one.")
        options[name] = read_value(f"image-option {name}", value, Any)
    return options


def _model_options(
    dtype: Annotated[DtypeName | None, _model("Defaults to the model's own where that is fast.")] = None,
    device_map: Annotated[
        str | None, _model("A device such as cuda:1 or cpu, or auto to use all. Defaults to the GPU.", metavar="DEVICE")
    ] = None,
    load_in_4bit: Annotated[bool | None, _model("Quantise it as the QLoRA recipe does.", "--load-in-4bit")] = None,
    quantize: Annotated[Literal["int8"] | None, _model("Faster on a CPU, and smaller. Some replies change.")] = None,
) -> Options:
    """The arguments of `load_on_device`."""
    return given(dtype=dtype, device_map=device_map, load_in_4bit=load_in_4bit, quantize=quantize)


def _endpoint_options(
    endpoint: Annotated[str | None, _endpoint("An OpenAI-style API. --model names its model.", metavar="URL")] = None,
    api_key_variable: Annotated[str | None, _endpoint("The variable with its key. Defaults to VILAMR_API_KEY.")] = None,
    token_cap_field: Annotated[str | None, _endpoint("max_tokens, if it does not take max_completion_tokens.")] = None,
    extra_body: Annotated[str | None, _endpoint("More fields for each request.", metavar="JSON")] = None,
    timeout: Annotated[float | None, _endpoint("Seconds to wait for a reply. Defaults to 600.")] = None,
    max_retries: Annotated[int | None, _endpoint("Repeats of a call. Defaults to 5.")] = None,
) -> Options:
    """The arguments of `Endpoint`, except for the model."""
    try:
        body = None if extra_body is None else {**json.loads(extra_body)}
    except json.JSONDecodeError, TypeError:
        raise InputError("""--extra-body must be a JSON object, such as '{"top_k": 20}'.""") from None
    server = given(url=endpoint, api_key_variable=api_key_variable, token_cap_field=token_cap_field, extra_body=body)
    return server | given(timeout=timeout, max_retries=max_retries)


def _judge_options(
    judge_endpoint: Annotated[str | None, _judge("The API of a model that marks replies.", metavar="URL")] = None,
    judge_model: Annotated[str | None, _judge("Its name there.")] = None,
    judge_api_key_variable: Annotated[str | None, _judge("Its key's variable. Defaults to VILAMR_API_KEY.")] = None,
) -> Options:
    """The arguments of the judge's `Endpoint`."""
    options = given(url=judge_endpoint, model=judge_model, api_key_variable=judge_api_key_variable)
    if options and not (judge_endpoint and judge_model):
        raise InputError("A judge needs both --judge-endpoint and --judge-model.")
    return options


Thinking = Annotated[bool | None, option("Have a thinking model think. Defaults to how it was tuned, or else to off.")]
DataOptions = Annotated[Options, _data_options]
ImageOptions = Annotated[Options, _image_options]
ModelOptions = Annotated[Options, _model_options]
EndpointOptions = Annotated[Options, _endpoint_options]
JudgeOptions = Annotated[Options, _judge_options]


def check_no_model_options(options: Options) -> None:
    """For a command that loads no model, since an endpoint answers."""
    if options:
        flag = f"--{next(iter(options)).replace('_', '-')}"
        raise InputError(f"{flag} is for a local model. An endpoint's server decides how its model is loaded.")


def make_endpoint(model: str | None, url: str | None = None, **options: Any) -> Endpoint | None:
    if url is None and options:
        raise InputError(f"--{next(iter(options)).replace('_', '-')} needs --endpoint.")
    return None if url is None else Endpoint(url, model or "", **options)
