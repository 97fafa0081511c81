"""An OpenAI-compatible server on loopback that answers as a test tells it to."""

import base64
import dataclasses
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

HANG_UP = object()


@dataclasses.dataclass
class Raw:
    status: int
    body: object
    headers: dict = dataclasses.field(default_factory=dict)


def failure(status, message="No.", headers=None, **fields):
    """The client retries at once, unless `headers` say otherwise."""
    return Raw(status, {"error": {"message": message, **fields}}, headers or {"retry-after-ms": "1"})


def completion(content, finish_reason="stop", tokens=3, prompt_tokens=10, logprobs=None, **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    if logprobs:
        choice["logprobs"] = {"content": [{"token": token, "logprob": logprob} for token, logprob in logprobs]}
    usage = tokens and {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
    return {"choices": [choice], "usage": usage}


def parts(request, kind):
    contents = [message["content"] for message in request["messages"] if isinstance(message["content"], list)]
    return [part[kind] for content in contents for part in content if part["type"] == kind]


def images(request):
    files = [base64.b64decode(part["url"].partition(",")[2]) for part in parts(request, "image_url")]
    return [Image.open(io.BytesIO(file)) for file in files]


def last_text(request):
    content = request["messages"][-1]["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def echo(request):
    """Repeats the last message, and counts tokens for media."""
    num_media = len(parts(request, "image_url") + parts(request, "input_audio"))
    return completion(f"Re: {last_text(request)}", prompt_tokens=10 + 50 * num_media)


class MockEndpoint(ThreadingHTTPServer):
    """`respond` takes a request's body, and returns a response's body, a `Raw` or `HANG_UP`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.respond = echo
        self.requests, self.headers = [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.headers.append(self.headers)
        response = self.server.respond(request) if self.path == "/v1/chat/completions" else failure(404)
        if response is HANG_UP:
            return
        response = response if isinstance(response, Raw) else Raw(200, response)
        is_text = isinstance(response.body, str)
        body = (response.body if is_text else json.dumps(response.body)).encode()
        self.send_response(response.status)
        headers = {"Content-Type": "text/html" if is_text else "application/json", "Content-Length": len(body)}
        for name, value in (headers | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
