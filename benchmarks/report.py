"""
How long a large report takes to write, and to open and filter in the Chromium on PATH.

    python benchmarks/report.py --rows 25000

The rows are random words, as many as in MMBench's questions and ViLaMR-13B's replies, about 600 made-up photographs.
"""

import argparse
import itertools
import shutil
import tempfile
from pathlib import Path

import workloads
from measuring import measured, print_setting
from playwright.sync_api import sync_playwright

from transformers_vilamr.evaluation.api import score
from transformers_vilamr.evaluation.report import write_report

# Resolves once the browser has drawn what the last step changed.
DRAWN = "new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))"


def write(path: Path, count: int) -> None:
    distinct = workloads.questions(workloads.photo_files(600, path.parent), 7)
    rows = [
        row | {"id": number, "tags": {"category": number % 20}}
        for number, row in enumerate(itertools.islice(itertools.cycle(distinct), count))
    ]
    replies = [{"id": row["id"], "text": f"{row['rationale']}\nANSWER: A"} for row in rows]
    run = score(rows, replies)
    for title, seconds in [("without thumbnails", 0), ("with thumbnails", None)]:
        with measured() as measurement:
            write_report(path, run, thumbnail_seconds=seconds)
        print(f"write {count:,} replies {title}: {measurement.seconds:.2f} s, {path.stat().st_size / 1e6:.1f} MB")


def browse(path: Path) -> None:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        steps = {
            "open": lambda: page.goto(path.as_uri()),
            "filter": lambda: page.select_option("select[name=outcome]", "wrong"),
            "search": lambda: page.fill("input[name=search]", "blue table"),
        }
        for title, step in steps.items():
            with measured() as measurement:
                step()
                page.evaluate(DRAWN)
            print(f"{title}: {measurement.seconds:.2f} s, showing {page.inner_text('#count')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=25_000)
    arguments = parser.parse_args()
    print_setting()
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "report.html"), arguments.rows)
        browse(Path(folder, "report.html"))


if __name__ == "__main__":
    main()
