"""`vilamr serve`."""

import contextlib
import importlib.util
import os
import signal
import sys
import tempfile
from typing import Annotated

import typer

from ..chat.prompts import Strategy
from ..errors import InputError
from ..serving.limits import Limits
from .options import ImageOptions, ModelOptions, Thinking, option, panel
lazy from ..building.named_model import load_on_device
lazy from ..generation.backends import processor_for
lazy from ..serving.access import KEY_VARIABLE, bind, read_key
lazy from ..serving.page import add_page
lazy from ..serving.server import make_app, make_server
lazy from ..serving.worker import Worker

_access, _limit = map(panel, ["Access", "Limits"])


def serve(
    image_options: ImageOptions,
    loading: ModelOptions,
    model: Annotated[str | None, option("Hub id or folder. Defaults to the SmolVLM graft.")] = None,
    name: Annotated[str | None, option("What clients call it. Defaults to --model, or else to vilamr.")] = None,
    strategy: Annotated[Strategy | None, option("Unless a request names one. Defaults to the model's own.")] = None,
    instruction: Annotated[str | None, option("Closes each question. '' adds nothing to a client's words.")] = None,
    thinking: Thinking = None,
    ui: Annotated[bool, option("Also serve a web page to chat on.", "--ui")] = False,
    host: Annotated[str, _access("Any other than this machine's own needs a key in VILAMR_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, _access("0 takes a free one.", min=0, max=65535)] = 8000,
    no_key: Annotated[bool, _access("Let anyone in who can reach the host.", "--no-key")] = False,
    allow_urls: Annotated[bool, _access("Download media that a request names by URL.", "--allow-urls")] = False,
    batch_size: Annotated[int | None, _limit("Requests that run together. Follows the free memory.", min=1)] = None,
    max_requests: Annotated[int, _limit("Running and waiting. Further ones get a 429.", min=1)] = Limits.requests,
    max_body_mb: Annotated[float, _limit("Of a request.", min=0.001)] = Limits.body_bytes / 1e6,
    max_megapixels: Annotated[float, _limit("Of a request's images together.", min=0.001)] = Limits.pixels / 1e6,
    max_new_tokens: Annotated[int, _limit("That a request may ask for.", min=1)] = Limits.new_tokens,
    max_context_tokens: Annotated[int, _limit("Of a prompt with its reply.", min=2)] = Limits.context_tokens,
    cache_gb: Annotated[float, _limit("For the KV cache of recent images.", min=0)] = Limits.cache_bytes / 1e9,
) -> None:
    """Serve a model behind an OpenAI-compatible API."""
    limits = Limits(
        requests=max_requests,
        body_bytes=int(max_body_mb * 1e6),
        pixels=int(max_megapixels * 1e6),
        new_tokens=max_new_tokens,
        context_tokens=max_context_tokens,
        cache_bytes=cache_gb * 1e9,
    )
    if ui and not importlib.util.find_spec("gradio"):
        raise InputError("--ui needs Gradio. Run `pip install gradio`.")
    name, key = name or model or "vilamr", None if no_key else read_key()
    with bind(host, port, no_key) as listener, tempfile.TemporaryDirectory(prefix="vilamr-") as uploads:
        loaded, processor = load_on_device(model, **loading)
        processor = processor_for(loaded, processor, image_options)
        with contextlib.closing(Worker(loaded, processor, limits, strategy, thinking, batch_size)) as worker:
            app = make_app(worker, name, instruction, allow_urls)
            if ui:
                # Gradio's own folder is shared with other users and programs, and outlasts the server.
                os.environ |= {"GRADIO_TEMP_DIR": uploads, "GRADIO_ANALYTICS_ENABLED": "False"}
                add_page(app, worker, name, instruction)
            address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            # Once it has finished, uvicorn raises the signal again, which would end the process before it cleans up.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            listener.listen()
            typer.echo(f"Serving '{name}' at {address}/v1" + f", with the key in {KEY_VARIABLE}" * bool(key))
            if ui:
                typer.echo(f"The page is at {address}")
            make_server(app, listener, key).run([listener])
