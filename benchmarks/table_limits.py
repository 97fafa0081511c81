"""
What it takes to refuse a table past each limit. The files are synthetic.

    python benchmarks/table_limits.py

Each runs in a process that may take only 1 GB more than its imports did. Linux only.
"""

import gzip
import json
import resource
import tempfile
import zipfile
from pathlib import Path

import openpyxl
import psutil
from measuring import Measurement, in_own_process, measured, print_setting

import transformers_vilamr as vilamr

HEADROOM_BYTES = 10**9
SHEET = "xl/worksheets/sheet1.xml"


def write_gzip(path: Path) -> None:
    """Ten gigabytes of blank lines, as members that follow each other."""
    path.write_bytes(gzip.compress(b"\n" * 10**7) * 1000)


def write_workbook(path: Path, rows: bytes, copies: int = 1) -> None:
    workbook = openpyxl.Workbook()
    workbook.active.append(["question"])
    workbook.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    head, end, tail = parts.pop(SHEET).partition(b"</sheetData>")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
        with archive.open(SHEET, "w") as sheet:
            sheet.writelines([head, *[rows] * copies, end, tail])


CASES = {
    "A question of 50 million characters": (
        "t.jsonl",
        lambda path: path.write_text(json.dumps({"question": "x" * 5 * 10**7})),
    ),
    "The same in a CSV cell": ("t.csv", lambda path: path.write_text("question\n" + "x" * 5 * 10**7)),
    "A row with a million images": ("t.jsonl", lambda path: path.write_text(json.dumps({"images": ["a.png"] * 10**6}))),
    "Lists nested 10 million deep": ("t.json", lambda path: path.write_text("[" * 10**7)),
    "A cell nested 400,000 deep": ("t.csv", lambda path: path.write_text("options\n" + "[" * 400_000 + "]" * 400_000)),
    "A gzip that unpacks to 10 GB": ("t.jsonl.gz", write_gzip),
    "An xlsx that unpacks to 600 MB": ("t.xlsx", lambda path: write_workbook(path, b"<row/>" * 10**6, 100)),
    "An xlsx with row 2,000,000,000": ("t.xlsx", lambda path: write_workbook(path, b'<row r="2000000000"/>')),
    "An xlsx of 50,000 rows, 16,384 wide": (
        "t.xlsx",
        lambda path: write_workbook(path, b'<row><c r="XFD2"/></row>', 50_000),
    ),
}


def refuse(path: Path) -> Measurement:
    load, memory = vilamr.load_examples, psutil.Process().memory_info()
    resource.setrlimit(resource.RLIMIT_AS, (memory.vms + HEADROOM_BYTES, resource.RLIM_INFINITY))
    with measured() as measurement:
        try:
            load(path)
            measurement.result = "NOT REFUSED"
        except ValueError as error:
            measurement.result = f"{str(error).replace(str(path), path.name):.90}"
    measurement.peak_gb = max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - memory.rss, 0) / 1e9
    return measurement


def main() -> None:
    print_setting()
    print("| Input | Seconds | Added memory (GB) | Outcome |\n|---|---|---|---|")
    for name, (file_name, write) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, file_name))
            measurement = in_own_process(refuse, path)
        print(f"| {name} | {measurement.seconds:.2f} | {measurement.peak_gb:.2f} | {measurement.result} |", flush=True)


if __name__ == "__main__":
    main()
