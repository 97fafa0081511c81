"""
Throughput and memory of `curate`, against a mock endpoint that runs in a process of its own.

    python benchmarks/curation.py 2000
    python benchmarks/curation.py 1000 --images rotated.jpg png webp
    python benchmarks/curation.py 2000 20000 --delay 0.005 --side 64 --steps describe rewrite

Each synthetic row has a photo of its own, and one call a step. The time is that of the whole of `curate`: reading,
checking, calling and writing, but not importing. The ideal is every slot busy all the time.
"""

import argparse
import asyncio
import importlib
import itertools
import json
import multiprocessing
import socket
import tempfile
from pathlib import Path

from measuring import Measurement, in_own_process, measured, print_setting
from PIL import ExifTags, Image

import transformers_vilamr as vilamr

SENTENCES = "The table lists each price, and the question asks for their sum. " * 8
# By a phrase of the prompt.
REPLIES = {
    b"Draft:": f"{SENTENCES}\nAnswer: A",
    b"Faithfulness: NUMBER": "Faithfulness: 0.9\nRelevance: 0.8\nCompleteness: 0.7",
    b"one task type": "external knowledge",
}
ROTATED = Image.Exif()
ROTATED[ExifTags.Base.Orientation] = 6
# By the end of the file's name.
SAVED_WITH = {
    "jpg": {"quality": 85},
    "rotated.jpg": {"quality": 85, "exif": ROTATED},
    "png": {"compress_level": 1},
    "webp": {"method": 0},
}


def serve(listener: socket.socket, delay: float) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while await reader.read(1):
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            request = await reader.readexactly(int(headers.partition(b"content-length:")[2].split()[0]))
            await asyncio.sleep(delay)
            text = next((reply for cue, reply in REPLIES.items() if cue in request[-4000:]), SENTENCES)
            choice = {"message": {"content": text}, "finish_reason": "stop"}
            usage = {"prompt_tokens": len(request), "completion_tokens": 100}
            body = json.dumps({"choices": [choice], "usage": usage}).encode()
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))

    async def forever() -> None:
        await (await asyncio.start_server(answer, sock=listener, backlog=1024, limit=2**22)).serve_forever()

    asyncio.run(forever())


def write_rows(folder: Path, count: int, side: int, suffix: str) -> Path:
    # Smooth noise, which takes about as many bytes as a photograph.
    bands = [Image.effect_noise((side // 4, side // 5), 48).resize((side, side * 3 // 4)) for _ in "RGB"]
    picture = Image.merge("RGB", bands)
    with (folder / "rows.jsonl").open("w") as file:
        for index in range(count):
            for bit in range(24):  # The row's number, in black and white squares.
                left, top = bit % 8 * 8, bit // 8 * 8
                picture.paste("white" if index >> bit & 1 else "black", (left, top, left + 8, top + 8))
            picture.save(folder / (name := f"{index}.{suffix}"), **SAVED_WITH[suffix])
            row = {"image": name, "question": f"What do {index} tickets cost?", "rationale": SENTENCES[:200]}
            file.write(json.dumps(row | {"choices": ["4", "5", "6", "7"], "answer": "A"}) + "\n")
    return folder / "rows.jsonl"


def curate(path: Path, endpoint: vilamr.Endpoint, steps: list[str]) -> Measurement:
    run = vilamr.curate
    for library in ("openai", "matplotlib.figure"):  # `curate` imports them on first use.
        importlib.import_module(library)
    with measured() as measurement:
        measurement.result = run(endpoint, None, path, path.parent / "out", steps=steps)
    return measurement


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("counts", type=int, nargs="+")
    parser.add_argument("--delay", type=float, default=0.2, help="Seconds for each call.")
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--side", type=int, default=640, help="The width of the images.")
    parser.add_argument("--images", nargs="+", choices=SAVED_WITH, default=["jpg"])
    parser.add_argument("--steps", nargs="+", default=["describe", "rewrite", "verify", "group"])
    arguments = parser.parse_args()
    print_setting()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.Process(target=serve, args=(listener, arguments.delay), daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        endpoint = vilamr.Endpoint(url, "mock", api_key_variable=None, concurrency=arguments.concurrency)
        for count, suffix in itertools.product(arguments.counts, arguments.images):
            with tempfile.TemporaryDirectory() as folder:
                path = write_rows(Path(folder), count, arguments.side, suffix)
                measurement = in_own_process(curate, path, endpoint, arguments.steps)
            summary, seconds = measurement.result, measurement.seconds
            calls = summary.calls.total()
            ideal = calls * arguments.delay / arguments.concurrency
            print(
                f"{count:,} rows of {suffix}, {summary.kept:,} kept: {calls:,} calls in {seconds:.1f} s, "
                f"{calls / seconds:.0f} a second, {ideal / seconds:.0%} of the ideal, {measurement.peak_gb:.3f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
