"""
Chain-of-Description in a warm engine beside another server of the same model, such as llama.cpp's.

    python benchmarks/peer.py URL [--model NAME] [--dtype DTYPE] [--image-option NAME=VALUE]

URL is any OpenAI-compatible server, which is idle while our side runs. Each request has an image that neither side has
seen, a description of 128 tokens and an answer of 8. Neither side may stop early: the peer is sent `ignore_eos`.
"""

import argparse
import tempfile
import time
from pathlib import Path

import workloads
import yaml
from measuring import print_setting
from transformers import CompileConfig

import transformers_vilamr as vilamr
from transformers_vilamr.building.named_model import load_on_device
from transformers_vilamr.data.checking import CheckedRecords
from transformers_vilamr.data.record import to_record
from transformers_vilamr.generation.backends import open_backend, processor_for
from transformers_vilamr.generation.requests import Backend, RequestQueue
from transformers_vilamr.generation.strategies import Planner, Reply

DESCRIPTION_TOKENS, ANSWER_TOKENS = 128, 8


def answer(backend: Backend, rows: list[dict]) -> float:
    """The seconds that it takes. The back end stays open between calls, as a server's does."""
    start, replies = time.perf_counter(), list[Reply]()
    planner = Planner(
        records=CheckedRecords([to_record(row, position) for position, row in enumerate(rows)]),
        prompts=vilamr.Prompts(strategy="cod"),
        max_new_tokens=ANSWER_TOKENS,
        max_description_tokens=DESCRIPTION_TOKENS,
        confidence_threshold=1,
        seed=0,
        on_reply=lambda _, reply: replies.append(reply),
    )
    backend.run(RequestQueue(planner.requests(planner.check(backend))))
    if {reply.description_tokens + reply.new_tokens for reply in replies} != {DESCRIPTION_TOKENS + ANSWER_TOKENS}:
        raise SystemExit("A reply stopped early, so the two sides would not do the same work.")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--image-option", nargs="*", default=["do_image_splitting=false"], metavar="NAME=VALUE")
    arguments = parser.parse_args()
    print_setting()
    image_options = {
        name: yaml.safe_load(value) for name, _, value in (one.partition("=") for one in arguments.image_option)
    }

    with tempfile.TemporaryDirectory() as folder:
        rows = workloads.questions(workloads.photo_files(10, Path(folder), side=512), 1)
        warm_up, *jobs = rows[:1], rows[1:2], rows[2:]

        def times(*settings: object) -> list[float]:
            with open_backend(*settings) as backend:
                answer(backend, warm_up)
                return [answer(backend, job) for job in jobs]

        peer = vilamr.Endpoint(arguments.url, "peer", extra_body={"ignore_eos": True}, verify_media=False)
        theirs = times(peer, None, 8, {})
        print(
            f"| Side | One request | Eight at once |\n|---|---|---|\n| Peer | {theirs[0]:.1f} s | {theirs[1]:.1f} s |"
        )
        for quantize in (None, "int8"):
            model, processor = load_on_device(arguments.model, arguments.dtype, quantize=quantize)
            stop_tokens = [model.generation_config.eos_token_id, processor.tokenizer.eos_token_id]
            options = {"suppress_tokens": stop_tokens, "compile_config": CompileConfig()}
            ours = times(model, processor_for(model, processor, image_options), None, options)
            cells = [f"{mine:.1f} s, {peers / mine:.2f}x" for mine, peers in zip(ours, theirs, strict=True)]
            print(f"| Ours, {quantize or arguments.dtype} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
