"""The question files that the ViLaMR authors publish beside their model's replies."""

import collections
from pathlib import Path

import datasets

from ..tables import open_table
from .cells import as_list, letter_at
from .mmbench import circular_tags
from .releases import Location, Release, load_release
from .rows import Fields, RawRow


def is_authors_file(path: Path) -> bool:
    if not path.is_file() or not {".json", ".jsonl"} & {suffix.lower() for suffix in path.suffixes}:
        return False
    _, first_row = next(iter(open_table(path).rows), (0, None))
    return isinstance(first_row, dict) and {"question_id", "choice", "img_dir"} <= first_row.keys()


def load_authors_questions(path: Path, media_root: Location | None) -> datasets.Dataset:
    """We-Math's rows share ids. The first with an id keeps it, and the later ones add "#2", "#3" and so on."""
    uses: collections.Counter[str] = collections.Counter()

    def read(row: RawRow) -> Fields:
        question_id, choices = str(row["question_id"]), as_list(row["choice"])
        uses[question_id] += 1
        return {
            "id": question_id if uses[question_id] == 1 else f"{question_id}#{uses[question_id]}",
            "source": None,
            "images": [row.medium(row["img_dir"])],
            "context": row.get("context"),
            "question": row["question"],
            "choices": choices,
            "answer": None if row.get("answer") is None else letter_at(row["answer"], choices),
            "tags": _tags(row),
        }

    release = Release(name="", title="the ViLaMR authors' questions", licence="", read=read)
    return load_release(release, path, media_root)[0]


def _tags(row: RawRow) -> dict[str, str | None]:
    if str(row["img_dir"]).startswith("mmstar/"):  # It has MMBench's columns, but `category` is the coarser one.
        return {"category": row.get("category"), "subcategory": row.get("l2_category")}
    return circular_tags(row) if "index" in row and "l2_category" in row else {"region": row.get("region")}
