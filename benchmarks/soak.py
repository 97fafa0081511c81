"""
The memory of `vilamr serve` over thousands of requests to a tiny random model, a tenth of them broken or abandoned.

    python benchmarks/soak.py [--requests 5000]

It fails if a good request is not answered, or if the server still holds a request at the end.
"""

import argparse
import collections
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

import transformers_vilamr as vilamr
from tests import tiny
from tests.serving.servers import chat, image_part
from transformers_vilamr.chat.prompts import STRATEGIES

CLIENTS, PATH = 16, "/v1/chat/completions"
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
FAULTS = (
    {"n": 3},
    {"messages": chat("word " * 3000)},
    {"messages": chat("Why?", {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}})},
    {"response_format": {"type": "json_schema"}},
)


def send(http: httpx2.Client, number: int) -> str:
    """What became of the request. Three in a row share an image."""
    generator, image = random.Random(number), number // 3
    body = {
        "messages": chat(f"What is {number}?", image_part(image, (32 + image % 8, 32))),
        "strategy": generator.choice(STRATEGIES),
        "stream": generator.random() < 0.5,
        "max_tokens": 4,
        "max_description_tokens": 4,
    }
    body |= generator.choice([{}, {}, {"temperature": 1.0}, {"logprobs": True}, {"response_format": SCHEMA}])
    if number % 20 == 9:
        return "refused" if http.post(PATH, json=body | generator.choice(FAULTS)).status_code == 400 else "wrong"
    if number % 20 == 19:
        content = json.dumps(body | {"max_tokens": 500}).encode()
        head = f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n".encode()
        with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
            connection.sendall(head + content[: generator.choice([100, None, None])])
            time.sleep(generator.random() / 5)
        return "abandoned"
    response = http.post(PATH, json=body)
    is_whole = response.text.endswith("data: [DONE]\n\n") if body["stream"] else response.status_code == 200
    return "answered" if is_whole else "wrong"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=5000)
    total, outcomes = parser.parse_args().requests, collections.Counter[str]()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny.save(folder / "model", *vilamr.graft(tiny.smolvlm(folder / "donor"), tiny.conv_tower(folder / "conv")))
        # The cache is small, so that it fills early on.
        options = ["--model", str(folder / "model"), "--port", "0", "--no-key", "--cache-gb", "0.01"]
        command = [sys.executable, "-m", "transformers_vilamr.cli", "serve", *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                root = server.stdout.readline().split()[-1].removesuffix("/v1")
                with (
                    httpx2.Client(base_url=root, timeout=60, trust_env=False) as http,
                    ThreadPoolExecutor(CLIENTS) as pool,
                ):
                    print("| Requests | Resident memory |\n|---|---|")
                    for done, outcome in enumerate(pool.map(send, [http] * total, range(total)), 1):
                        outcomes[outcome] += 1
                        if done % max(total // 10, 1) == 0:
                            print(
                                f"| {done:,} | {psutil.Process(server.pid).memory_info().rss / 1e6:.1f} MB |",
                                flush=True,
                            )
                    time.sleep(1)
                    health = http.get("/health").json()
            finally:
                server.terminate()
    print(dict(outcomes), health)
    if outcomes["wrong"] or health["requests"] or health["generating"]:
        raise SystemExit("The soak failed.")


if __name__ == "__main__":
    main()
