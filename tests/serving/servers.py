"""Our server on a loopback port, in this process."""

import base64
import contextlib
import io
import threading
import time
from types import SimpleNamespace

import httpx2
import openai

from tests import tiny
from transformers_vilamr.serving.access import bind
from transformers_vilamr.serving.limits import Limits
from transformers_vilamr.serving.server import make_app, make_server
from transformers_vilamr.serving.worker import Worker


@contextlib.contextmanager
def serving(model, processor, key=None, allow_urls=False, extend=lambda app, worker: None, **limits):
    worker = Worker(model, processor, Limits(**limits))
    with bind("127.0.0.1", 0) as listener, contextlib.closing(worker):
        listener.listen()
        extend(app := make_app(worker, "tiny", allow_urls=allow_urls), worker)
        server, root = make_server(app, listener, key), f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        with httpx2.Client(base_url=root, trust_env=False, timeout=60) as http:
            client = openai.OpenAI(base_url=f"{root}/v1", api_key=key or "none", max_retries=0, http_client=http)
            try:
                yield SimpleNamespace(
                    client=client, http=http, root=root, url=f"{root}/v1", worker=worker, server=server
                )
            finally:
                server.should_exit = True
                thread.join(30)
        assert not thread.is_alive()


def image_part(seed=0, size=(40, 30), **options):
    tiny.image(seed, size).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url, **options}}


def chat(text, *parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def ask(server, messages, stream=False, **fields):
    """The message's fields, with `finish_reason`, `logprobs` and `usage`, as the client puts them together."""
    arguments = {"model": "tiny", "messages": messages, "extra_body": fields}
    if stream:
        with server.client.chat.completions.stream(**arguments, stream_options={"include_usage": True}) as events:
            events.until_done()
            completion = events.current_completion_snapshot
    else:
        completion = server.client.chat.completions.create(**arguments)
    [choice] = completion.choices
    ending = {"finish_reason": choice.finish_reason, "logprobs": choice.logprobs, "usage": completion.usage}
    return SimpleNamespace(**{"description": None} | choice.message.model_dump() | ending)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
