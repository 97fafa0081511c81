"""What the server refuses, and how it bears clients that leave, a full queue, a fault and SIGTERM."""

import base64
import contextlib
import http.server
import io
import json
import logging
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile
from typer.testing import CliRunner

import transformers_vilamr as vilamr
from tests import tiny
from tests.serving.servers import ask, chat, image_part, serving, wait_until
from transformers_vilamr.cli import app
from transformers_vilamr.errors import InputError

PATH = "/v1/chat/completions"
GOOD = {"model": "tiny", "messages": chat("Why?"), "max_tokens": 2}


def at(url):
    return {"messages": chat("Why?", {"type": "image_url", "image_url": {"url": url}})}


def silence(seconds):
    soundfile.write(file := io.BytesIO(), np.zeros(100 * seconds), 100, format="WAV")
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"n": 2}, "n", "`n` is not supported"),
        ({"tools": [{"type": "function"}]}, "tools", "`tools`"),
        ({"frequency_penalty": 0.5}, "frequency_penalty", "other than as 0"),
        ({"stratgy": "cot"}, "stratgy", "`stratgy`"),
        ({"strategy": "fast"}, "strategy", "'cod+cot'"),
        ({"temperature": -1}, "temperature", "`temperature`"),
        ({"max_tokens": 5000}, "max_tokens", "4,096"),
        ({"max_completion_tokens": 3}, "max_tokens", "differ"),
        ({"top_logprobs": 2}, "top_logprobs", "needs `logprobs`"),
        ({"stop": [""]}, "stop.0", "`stop.0`"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "chat_template_kwargs", "--thinking"),
        ({"messages": []}, "messages", "`messages`"),
        ({"messages": chat("")}, None, "no `question`"),
        ({"messages": [*chat("Why?"), {"role": "assistant", "content": "Be"}]}, "messages", "the user's turn"),
        ({"messages": [{"role": "tool", "content": "3"}, *chat("Why?")]}, "messages", "tool use"),
        ({"messages": chat("Why?", {"type": "video_url"})}, "messages.0.content.0", "video_url"),
        ({"messages": chat("word " * 2000), "stream": True}, None, "reads 1024"),
        ({"messages": chat("Why?", *[image_part()] * 33)}, "messages", "limit is 32"),
        ({"messages": chat("Why?", silence(601))}, "messages", "600 seconds"),
        ({"messages": chat("Why?", silence(1))}, None, "has audio"),
        (at("data:image/png;base64,AAAA"), None, "not an image"),
        (at("data:image/png;base64,"), "messages", "base64"),
        (at(image_part()["image_url"]["url"][:-40]), None, "cannot be read"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, param, words):
    response = server.http.post(PATH, json=GOOD | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert words in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"messages": "\\ud800"}'], ids=len)
def test_a_body_that_is_no_request_gets_an_error_in_openais_form(server, body):
    response = server.http.post(PATH, content=body)
    assert response.status_code == 400 and response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_fields_that_change_nothing_and_a_reply_that_is_sent_back_are_taken(server):
    create = server.client.chat.completions.create
    first = create(**GOOD, n=1, presence_penalty=0, user="me", stop=None, top_p=0).choices[0].message
    assert first.content == create(**GOOD, temperature=1e-30).choices[0].message.content
    assert create(**GOOD | {"messages": [*chat("Why?"), first, *chat("And?")]}).usage.completion_tokens == 2


def test_models_and_health(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
    assert server.http.get("/health").json()["status"] == "ok"
    with pytest.raises(openai.NotFoundError, match="Ask for 'tiny'"):
        server.client.chat.completions.create(**GOOD | {"model": "gpt"})
    assert server.http.get("/docs").json()["error"]["message"] == "Not Found"


@pytest.fixture
def picture_host(tmp_path):
    tiny.image().save(tmp_path / "a.png")
    calls = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            calls.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), lambda *args: Handler(*args, directory=tmp_path)) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{host.server_port}/a.png", calls
        host.shutdown()


def test_no_path_is_read_and_no_url_is_fetched_unless_that_is_allowed(server, pair, picture_host, tmp_path):
    (url, calls), path = picture_host, str(tmp_path / "a.png")
    parts = [{"type": "image", "image": path}, {"type": "image_url", "image_url": {"url": "", "path": path}}]
    paths = [at(path), at(f"file://{path}"), {"images": [path]}, *({"messages": chat("?", part)} for part in parts)]
    paths.append({"messages": [{"role": "user", "content": "Why?", "images": [path]}]})
    paths.append({"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": url}}}})
    assert {server.http.post(PATH, json=GOOD | fields).status_code for fields in [*paths, at(url)]} == {400}
    assert calls == []
    with serving(*pair, allow_urls=True) as allowing:
        assert {allowing.http.post(PATH, json=GOOD | fields).status_code for fields in paths} == {400}
        fetched = ask(allowing, at(url)["messages"], strategy="direct", max_tokens=4)
    assert fetched.content == ask(server, chat("Why?", image_part()), strategy="direct", max_tokens=4).content


def connect(server, body, length=None):
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=20)
    head = f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def test_limits_hold_before_a_body_is_read_or_an_image_is_decoded(pair):
    with serving(*pair, body_bytes=5000, body_seconds=0.2, pixels=2000, context_tokens=100) as server:
        for length, status in [(5001, b" 413 "), (5000, b" 408 ")]:
            with connect(server, "", length) as connection:
                assert status in connection.recv(100)
        assert server.http.post(PATH, content=iter([b" " * 3000] * 2)).status_code == 413
        with pytest.raises(openai.BadRequestError, match="megapixels"):
            ask(server, chat("Why?", image_part(0), image_part(1)))
        with pytest.raises(openai.BadRequestError, match="reads 100"):
            ask(server, chat("word " * 100))


def test_a_pdf_is_refused_before_it_is_drawn(server):
    url = "data:image/png;base64," + base64.b64encode(b"%PDF-1.7").decode()
    with pytest.raises(openai.BadRequestError, match="draws no PDF"):
        ask(server, chat("Why?", {"type": "image_url", "image_url": {"url": url}}))


def test_a_key_is_needed_if_there_is_one(pair):
    with serving(*pair, key="sesame") as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="sesam").models.list()
        statuses = [server.http.get(path).status_code for path in ("/v1/models", "/", "/health")]
        assert statuses == [401, 401, 200]
        assert server.http.get("/v1/models", auth=("anyone", "sesame")).status_code == 200
        assert ask(server, chat("Why?"), max_tokens=2).content


@pytest.mark.parametrize("headers", [{"Host": "other.test"}, {"Origin": "http://other.test"}, {"Origin": "null"}])
def test_without_a_key_other_sites_pages_are_kept_out(server, headers):
    assert server.http.post(PATH, json=GOOD, headers=headers).status_code == 403


def test_an_open_address_without_a_key_or_a_taken_port_is_refused_before_the_model_loads(server):
    for options, words in [("--host 0.0.0.0", "needs a key"), (f"--port {server.http.base_url.port}", "--port")]:
        error = CliRunner().invoke(app, ["serve", "--model", "absent", *options.split()]).exception
        assert isinstance(error, InputError) and words in str(error)


@contextlib.contextmanager
def paced(model):
    """Each step of the model waits for the semaphore."""
    steps = threading.Semaphore(0)
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: steps.acquire(timeout=20) and None)
    try:
        yield steps
    finally:
        steps.release(10_000)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_and_a_client_that_leaves_frees_its_place(assembled, stream):
    body = json.dumps({"messages": chat("Why?", image_part()), "stream": stream})
    with paced(assembled[0]) as steps, serving(*assembled, requests=1) as server:
        with connect(server, body):
            wait_until(lambda: server.worker.num_generating == 1)
            with pytest.raises(openai.RateLimitError) as refusal:
                ask(server, chat("Why?"))
            assert refusal.value.response.headers["retry-after"] == "1"
        wait_until(lambda: server.worker.num_requests == 0)
        steps.release(2)
        wait_until(lambda: server.http.get("/health").json() == {"status": "ok", "requests": 0, "generating": 0})
        steps.release(10)
        assert ask(server, chat("Why?"), max_tokens=2).content


def test_a_description_goes_on_for_those_who_wait_when_its_first_client_leaves(assembled):
    messages, fields = chat("Why?", image_part(7)), {"max_tokens": 4, "max_description_tokens": 30}
    [expected] = vilamr.generate(*assembled, [{"messages": messages}], max_new_tokens=4, max_description_tokens=30)
    with paced(assembled[0]) as steps, serving(*assembled) as slow, ThreadPoolExecutor() as clients:
        with connect(slow, json.dumps({"messages": messages, **fields})):
            wait_until(lambda: slow.worker.num_generating == 1)
            second = clients.submit(ask, slow, messages, True, **fields)
            wait_until(lambda: slow.worker._inbox.qsize() == 1 or len(slow.worker._jobs) == 2)
        wait_until(lambda: slow.worker.num_requests == 1)
        steps.release(1000)
        assert (second.result().description, second.result().content) == (expected.description, expected.text)


@pytest.mark.parametrize("stream", [False, True])
def test_the_server_outlives_a_fault_and_logs_neither_prompt_nor_key(assembled, caplog, stream):
    prompt, key, faults = "my secret words", "sesame", [1]

    def fail_once(*_):
        if faults:
            raise KeyError(prompt * faults.pop())

    assembled[0].get_input_embeddings().register_forward_pre_hook(fail_once)
    with caplog.at_level(logging.INFO), serving(*assembled, key=key) as server:
        with pytest.raises(openai.APIError, match="failed with a KeyError"):
            ask(server, chat(prompt), stream)
        assert ask(server, chat(prompt), stream, max_tokens=2).content
        server.http.get(f"/v1/models?key={key}")
    logged = "".join(record.getMessage() for record in caplog.records if not record.name.startswith("httpx"))
    assert "fail_once" in logged and prompt not in logged and key not in logged


def test_the_command_finishes_what_is_running_on_sigterm(checkpoint):
    command = [sys.executable, "-c", "import vilamr_launcher; vilamr_launcher.main()", "serve", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, "--model", checkpoint, "--name", "tiny"], **pipes) as process:
        try:
            url = re.fullmatch(r"Serving 'tiny' at (http://127\.0\.0\.1:\d+/v1)\n", process.stdout.readline())[1]
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
            chunks = client.chat.completions.create(**GOOD | {"max_tokens": 300}, stream=True)
            next(chunks)
            process.send_signal(signal.SIGTERM)
            assert [chunk.choices[0].finish_reason for chunk in chunks][-1] in ("stop", "length")
            assert process.communicate(timeout=20)[0] == "" and process.returncode == 0
        finally:
            process.kill()
