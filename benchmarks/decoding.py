"""
The time of one request's tokens: stock `generate`, the engine, and the engine once it has compiled its step.

    python benchmarks/decoding.py [--model NAME | --paper-shape] [--dtype DTYPE]

Each figure is the median time between two tokens of a description. Compiling is timed with an empty cache, and again
with the cache that this leaves. On a GPU, compiling means capturing a CUDA graph.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import workloads
from measuring import Measurement, in_own_process, print_setting
from transformers import CompileConfig

import transformers_vilamr as vilamr

TOKENS = 128


def token_times(side: str, model_name: str, dtype: str, photo: Path, cache: str) -> Measurement:
    """Its result is (the median time of a token, the time that the slower ones added, the text)."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    model, processor = workloads.load(model_name, dtype)
    times: list[float] = []

    def note_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    question = vilamr.Prompts().describe_image
    options = {"max_new_tokens": TOKENS, "do_sample": False, "logits_processor": [note_time]}
    if side == "stock":
        chat = [
            {"role": "user", "content": [{"type": "image", "image": str(photo)}, {"type": "text", "text": question}]}
        ]
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(model.device, model.dtype)
        ids = model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :]
        text = processor.decode(ids, skip_special_tokens=True).strip()
    else:
        options |= {"disable_compile": True} if side == "eager" else {"compile_config": CompileConfig()}
        row = {"image": photo, "question": question, "instruction": ""}
        [reply] = vilamr.generate(model, processor, [row], "direct", **options)
        text = reply.text
    steps = [later - earlier for earlier, later in itertools.pairwise(times)]
    median = statistics.median(steps)
    return Measurement(result=(median, sum(steps) - median * len(steps), text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    workloads.add_model_arguments(parser)
    arguments = parser.parse_args()
    print_setting()
    print("| Side | A token | Ratio | Setting up | Same text |\n|---|---|---|---|---|")
    sides = {"stock": "Stock", "eager": "Ours", "cold": "Ours, compiled", "warm": "Ours, compiled from the cache"}
    with tempfile.TemporaryDirectory() as folder:
        [photo], results = workloads.photo_files(1, Path(folder)), {}
        for side, title in sides.items():
            settings = arguments.model or "default-shape", arguments.dtype, photo, folder
            token, setting_up, text = results[side] = in_own_process(token_times, side, *settings).result
            cells = f"{token * 1e3:.1f} ms | {results['stock'][0] / token:.2f}x | {setting_up:.1f} s"
            print(f"| {title} | {cells} | {'yes' if text == results['stock'][2] else 'no'} |", flush=True)
    if (saved := results["eager"][0] - results["warm"][0]) > 0:
        cold, warm = ((results[side][1] - results["eager"][1]) / saved for side in ("cold", "warm"))
        print(f"\nCompiling is repaid after {cold:,.0f} tokens, or after {warm:,.0f} from the cache.")


if __name__ == "__main__":
    main()
