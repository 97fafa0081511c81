"""
How time and memory grow with the number of rows, on a tiny model so that its weights do not count.

    python benchmarks/scaling.py prepare 266000 2660000
    python benchmarks/scaling.py check 100000 1000000
    python benchmarks/scaling.py generate 100 1000

`prepare` reads a JSON Lines file and makes a trainer, with all its checks. Two rows share each small JPEG.
`check` only reads the same file and makes the checks that need no model.
`generate` answers with Chain-of-Description, one image a row.
At every size, the files are read from the disk. Linux only.
"""

import argparse
import io
import json
import os
import tempfile
from pathlib import Path

import workloads
from measuring import Measurement, in_own_process, measured, print_setting
from PIL import Image

import transformers_vilamr as vilamr
from transformers_vilamr.data.checking import check_examples


def write_rows(folder: Path, count: int, rows_per_image: int) -> Path:
    Image.effect_noise((48, 48), 64).convert("RGB").save(buffer := io.BytesIO(), "JPEG")
    texts = workloads.questions([folder] * 4000, 1)
    with (folder / "rows.jsonl").open("w") as file:
        for index in range(count):
            name = f"{index // rows_per_image}.jpg"
            if index % rows_per_image == 0:  # A comment after the header makes each file's content its own.
                comment = b"\xff\xfe\x00\x0a" + index.to_bytes(8)
                (folder / name).write_bytes(buffer.getvalue()[:2] + comment + buffer.getvalue()[2:])
            pool = "understanding" if index % 7 < 2 else "reasoning"
            file.write(json.dumps(texts[index % len(texts)] | {"images": [name], "pool": pool}) + "\n")
    return folder / "rows.jsonl"


def drop_from_memory(folder: Path) -> None:
    """Or else a small run would find its files in the page cache, and only a large one would read the disk."""
    os.sync()
    for entry in os.scandir(folder):
        descriptor = os.open(entry, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def prepare(path: Path) -> Measurement:
    model, processor = workloads.load("tiny")
    args = vilamr.ViLaMRTrainingConfig(str(path.parent / "out"), feature_cache_dir=str(path.parent / "features"))
    with measured() as measurement:
        vilamr.ViLaMRTrainer(model, args, train_dataset=vilamr.load_examples(path), processing_class=processor)
    return measurement


def check(path: Path) -> Measurement:
    with measured() as measurement:
        check_examples(vilamr.load_examples(path))
    return measurement


def generate(path: Path) -> Measurement:
    model, processor = workloads.load("tiny")
    with measured() as measurement:
        vilamr.generate(
            model, processor, vilamr.load_examples(path), "cod", max_new_tokens=8, max_description_tokens=64
        )
    return measurement


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    jobs = {"prepare": (prepare, 2), "check": (check, 2), "generate": (generate, 1)}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("counts", type=int, nargs="+")
    arguments = parser.parse_args()
    job, rows_per_image = jobs[arguments.job]
    print_setting()
    for count in arguments.counts:
        with tempfile.TemporaryDirectory() as folder:
            path = write_rows(Path(folder), count, rows_per_image)
            drop_from_memory(path.parent)
            measurement = in_own_process(job, path)
        print(f"{count:,} rows: {measurement.seconds:.1f} s, {measurement.peak_gb:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
