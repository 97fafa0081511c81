"""
Many clients of one OpenAI-compatible server: its throughput, and the time to the first token.

    python benchmarks/serving.py URL --model NAME [--describe-tokens 64]

Each client has a 512 px image of its own, and asks three questions about it, one after the other. Every server gets the
very same calls, so under Chain-of-Description the clients ask for the description themselves, once an image. Start the
server afresh for each run, or it may remember the images.
"""

import argparse
import base64
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import openai
import workloads

from transformers_vilamr.chat.prompts import Prompts
from transformers_vilamr.generation.endpoint import VERBATIM_HEADER

# They invite long replies, so that each server writes about as many tokens.
QUESTIONS = (
    "What does this picture show? Explain in detail.",
    "Which colors stand out, and where are they? Explain in detail.",
    "What could this picture be used for? Explain in detail.",
)


class Call(NamedTuple):
    text: str
    seconds_to_first_token: float
    tokens: int
    prompt_tokens: int


def call(client: openai.OpenAI, model: str, messages: list, limit: int) -> Call:
    start, first, text, usage = time.perf_counter(), None, "", None
    options = {"max_tokens": limit, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    for chunk in client.chat.completions.create(model=model, messages=messages, **options):
        usage = chunk.usage or usage
        if chunk.choices and (piece := chunk.choices[0].delta.content):
            first, text = first or time.perf_counter() - start, text + piece
    if first is None or usage is None:
        raise SystemExit("The server sent no text or no token counts.")
    return Call(text, first, usage.completion_tokens, usage.prompt_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--model", required=True)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--answer-tokens", type=int, default=24)
    parser.add_argument("--describe-tokens", type=int, default=0, help="0 asks the questions directly")
    arguments = parser.parse_args()
    client = openai.OpenAI(
        base_url=arguments.url, api_key="none", max_retries=0, timeout=900, default_headers={VERBATIM_HEADER: "true"}
    )

    def converse(photo: Path, questions: tuple[str, ...] = QUESTIONS) -> list[Call]:
        url = f"data:image/png;base64,{base64.b64encode(photo.read_bytes()).decode()}"

        def with_image(text: str) -> list:
            parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
            return [{"role": "user", "content": parts}]

        if not arguments.describe_tokens:
            return [call(client, arguments.model, with_image(text), arguments.answer_tokens) for text in questions]
        opening = with_image(Prompts().describe_image)
        described = call(client, arguments.model, opening, arguments.describe_tokens)
        opening.append({"role": "assistant", "content": described.text})
        chats = ([*opening, {"role": "user", "content": text}] for text in questions)
        return [described, *(call(client, arguments.model, chat, arguments.answer_tokens) for chat in chats)]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(arguments.clients) as clients:
        warm_up, *photos = workloads.photo_files(1 + arguments.clients, Path(folder), side=512)
        converse(warm_up, QUESTIONS[:1])
        start = time.perf_counter()
        talks = list(clients.map(converse, photos))
        seconds = time.perf_counter() - start

    calls = [one for talk in talks for one in talk]
    cells = {
        "Seconds": f"{seconds:.1f}",
        "Questions a second": f"{len(QUESTIONS) * len(talks) / seconds:.2f}",
        "New tokens": f"{sum(one.tokens for one in calls):,}",
        "Prompt tokens": f"{sum(one.prompt_tokens for one in calls):,}",
        "Median first token, new image": f"{statistics.median(talk[0].seconds_to_first_token for talk in talks):.2f} s",
        "Later calls": f"{statistics.median(one.seconds_to_first_token for talk in talks for one in talk[1:]):.2f} s",
    }
    print(f"| {' | '.join(cells)} |\n{'|---' * len(cells)}|\n| {' | '.join(cells.values())} |")


if __name__ == "__main__":
    main()
