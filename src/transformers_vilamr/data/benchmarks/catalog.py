"""The benchmarks, by name."""

import dataclasses
import logging
import re
from pathlib import Path
from typing import Any, Literal

import datasets

from ...errors import InputError
from ..loading import load_examples
from . import documents, mmbench, mmmu, readers, vcr
from .authors import is_authors_file, load_authors_questions
from .releases import Location, Release, describe_excluded, find_release, load_release

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Benchmark(Release):
    """
    Args:
        size: How many records the whole of it has.
        metric: How its rows without choices are scored.
        open_instruction: What closes those rows, unless the strategy reasons.
    """

    size: int
    metric: Literal["exact", "relaxed", "anls", "vqa", "mmmu", "tabmwp", "mathvista", "judge"] = "exact"
    open_instruction: str | None = None


# What these three have in common with their training splits, which are among the sources.
VCR: dict[str, Any] = {
    "name": "vcr",
    "licence": "research use only (not confirmed)",
    "site": "visualcommonsense.com",
    "media_folder": "vcr1images",
}
SCIENCEQA: dict[str, Any] = {
    "name": "scienceqa",
    "licence": "CC BY-NC-SA 4.0",
    "site": "github.com/lupantech/ScienceQA",
    "hub_id": "derek-thomas/ScienceQA",
    "configs": ("ScienceQA-IMG",),
    "files": ("data/scienceqa/problems.json",),
    "media_folder": "images",
}
TABMWP: dict[str, Any] = {"name": "tabmwp", "licence": "CC BY-NC-SA 4.0", "site": "github.com/lupantech/PromptPG"}
_WORD_OR_PHRASE = "Answer the question using a single word or phrase."
_MMMU_PRO = Benchmark(
    name="mmmu_pro",
    title="MMMU-Pro (10 options)",
    size=1730,
    licence="Apache-2.0",
    read=mmmu.read_mmmu,
    hub_id="MMMU/MMMU_Pro",
    configs=("standard (10 options)",),
    splits=("test",),
)
_MMBENCH_DEV = Benchmark(
    name="mmbench_dev",
    title="MMBench dev",
    size=4329,
    licence="Apache-2.0",
    read=mmbench.read_mmbench,
    site="github.com/open-compass/MMBench",
    hub_id="lmms-lab-encoder/MMBench",
    configs=("en",),
    splits=("dev",),
    files=("MMBench_DEV_EN.tsv", "MMBench_DEV_EN_legacy.tsv"),
)
_ALL = (
    Benchmark(
        name="mmmu",
        title="MMMU validation",
        size=900,
        metric="mmmu",
        open_instruction="Answer with only a number, a word or a short phrase.",
        licence="Apache-2.0",
        read=mmmu.read_mmmu_validation,
        hub_id="MMMU/MMMU",
        configs=tuple(sorted(mmmu.DISCIPLINES)),
        splits=("validation",),
    ),
    _MMMU_PRO,
    dataclasses.replace(
        _MMMU_PRO, name="mmmu_pro_val", title="MMMU-Pro (validation rows)", size=577, read=mmmu.read_mmmu_validation
    ),
    Benchmark(
        name="mmstar",
        title="MMStar",
        size=1500,
        licence="none stated",
        read=readers.read_mmstar,
        hub_id="Lin-Chen/MMStar",
        splits=("val",),
        files=("mmstar.parquet", "MMStar.tsv"),
    ),
    Benchmark(
        name="realworldqa",
        title="RealWorldQA",
        size=765,
        open_instruction="Answer with only one word or number.",
        licence="CC BY-ND 4.0 (not confirmed)",
        read=readers.read_realworldqa,
        hub_id="xai-org/RealworldQA",
        splits=("test",),
    ),
    Benchmark(
        name="pca_bench",
        title="PCA-Bench (open track)",
        size=317,
        licence="none stated",
        read=readers.read_pca_bench,
        site="github.com/pkunlp-icler/PCA-EVAL",
        hub_id="PCA-Bench/PCA-Bench-V1",
        configs=readers.PCA_DOMAINS,
        splits=("test_open",),
        files=("pca-eval/data/v1.0/*/meta_data.json",),
    ),
    _MMBENCH_DEV,
    dataclasses.replace(
        _MMBENCH_DEV,
        name="mmbench_test",
        title="MMBench test",
        size=6666,
        splits=("test",),
        files=("MMBench_TEST_EN.tsv", "MMBench_TEST_EN_legacy.tsv"),
    ),
    Benchmark(**VCR, title="VCR validation", size=2 * 26534, read=vcr.read_vcr, files=("vcr1annots/val.jsonl",)),
    Benchmark(
        name="gd_vcr",
        title="GD-VCR",
        size=886,
        licence="MIT",
        read=vcr.read_gd_vcr,
        site="github.com/WadeYin9712/GD-VCR",
        files=("val.jsonl",),
    ),
    Benchmark(
        name="geoqa",
        title="GeoQA test",
        size=754,
        licence="none stated",
        read=readers.read_geoqa,
        site="github.com/pipilurj/G-LLaVA",
        files=("playground/data/test_questions.jsonl",),
        media_folder="images",
    ),
    Benchmark(**SCIENCEQA, title="ScienceQA-IMG test", size=2017, read=readers.read_scienceqa, splits=("test",)),
    Benchmark(
        name="air_bench",
        title="AIR-Bench Chat",
        size=2200,
        metric="judge",
        # The judge rewards completeness, so no strategy may be told to be briefer than another.
        open_instruction="",
        licence="Apache-2.0; its source corpora keep their own terms",
        read=readers.read_air_bench,
        hub_id="qyang1021/AIR-Bench-Dataset",
        configs=("Chat",),
        splits=("speech", "sound", "music", "mixed"),
        files=("Chat/Chat_meta.json",),
        hub_media="Chat/*",
    ),
    Benchmark(
        name="puzzlevqa",
        title="PuzzleVQA",
        size=2000,
        licence="MIT",
        read=readers.read_puzzlevqa,
        site="github.com/declare-lab/LLM-PuzzleTest",
        hub_id="declare-lab/PuzzleVQA",
        splits=("train",),
        files=("PuzzleVQA/data/*.json",),
    ),
    Benchmark(
        **TABMWP,
        title="TabMWP test",
        size=7686,
        metric="tabmwp",
        open_instruction="Answer with only a number.",
        read=documents.read_tabmwp,
        files=("data/tabmwp/problems_test.json", "data/tabmwp/problems_test1k.json"),
    ),
    Benchmark(
        name="chartqa",
        title="ChartQA test",
        size=2500,
        metric="relaxed",
        open_instruction="Answer the question with a single word.",
        licence="GPL-3.0 (not confirmed)",
        read=documents.read_chartqa,
        site="github.com/vis-nlp/ChartQA",
        hub_id="lmms-lab-encoder/ChartQA",
        splits=("test",),
        files=("ChartQA Dataset/test/test_*.json",),
        media_folder="png",
    ),
    Benchmark(
        name="docvqa",
        title="DocVQA validation",
        size=5349,
        metric="anls",
        open_instruction=_WORD_OR_PHRASE,
        licence="its portal's terms (not confirmed)",
        read=documents.read_docvqa,
        site="rrc.cvc.uab.es/?ch=17",
        hub_id="lmms-lab-encoder/DocVQA",
        configs=("DocVQA",),
        splits=("validation",),
        files=("val_v1.0_withQT.json", "val/val_v1.0.json"),
    ),
    Benchmark(
        name="textvqa",
        title="TextVQA validation",
        size=5000,
        metric="vqa",
        open_instruction=_WORD_OR_PHRASE,
        licence="CC BY 4.0 (not confirmed)",
        read=documents.read_textvqa,
        site="textvqa.org",
        hub_id="lmms-lab-encoder/textvqa",
        splits=("validation",),
        files=("TextVQA_0.5.1_val.json",),
        media_folder="train_images",
    ),
    Benchmark(
        name="mathvista",
        title="MathVista testmini",
        size=1000,
        metric="mathvista",
        open_instruction="Answer with only the final value.",
        licence="CC BY-SA 4.0 (not confirmed)",
        read=documents.read_mathvista,
        site="github.com/lupantech/MathVista",
        hub_id="AI4Math/MathVista",
        splits=("testmini",),
        files=("data/testmini.json",),
    ),
)
BENCHMARKS = {benchmark.name: benchmark for benchmark in _ALL}


def find_benchmark(data: object) -> Benchmark | None:
    """The benchmark that `data` names, if any. A folder of the same name is written "./name"."""
    return find_release(data, BENCHMARKS)


def load_benchmark(
    name: str, source: Location | None = None, *, media_root: Location | None = None
) -> datasets.Dataset:
    """
    Read a benchmark into records.

    Args:
        name: A key of `BENCHMARKS`.
        source: A file or folder with a local copy, or a Hub id in place of the usual one.
        media_root: Where its relative paths start. Defaults to the folder of its file.
    """
    if (benchmark := find_benchmark(name)) is None:
        raise InputError(f"'{name}' is not a benchmark. Choose one of: {', '.join(BENCHMARKS)}.")
    dataset, excluded = load_release(benchmark, source, media_root)
    if len(dataset) != benchmark.size:
        logger.warning(
            f"{benchmark.title} has {benchmark.size:,} rows, but this copy gives {len(dataset):,}"
            f"{f' ({describe_excluded(excluded)})' if excluded else ''}. Scores are for these rows only."
        )
    return dataset


def load_questions(
    data: Any, source: Location | None = None, media_root: Location | None = None, **options: Any
) -> datasets.Dataset:
    """Records from a benchmark's name, the ViLaMR authors' question file, or whatever `load_examples` reads."""
    given = [name for name, value in options.items() if value]
    if benchmark := find_benchmark(data):
        if given:
            raise InputError(f"{benchmark.title} has a reader of its own, which takes no `{given[0]}`. Leave that out.")
        return load_benchmark(benchmark.name, source, media_root=media_root)
    if source is not None:
        raise InputError(f"A source needs a benchmark's name, and '{data}' is none of: {', '.join(BENCHMARKS)}.")
    if isinstance(data, str) and re.fullmatch(r"[\w -]+", data) and not Path(data).exists():
        raise FileNotFoundError(f"'{data}' is no file or folder, and none of the benchmarks: {', '.join(BENCHMARKS)}.")
    if not given and isinstance(data, str | Path) and is_authors_file(path := Path(data).expanduser()):
        return load_authors_questions(path, media_root)
    return load_examples(data, media_root, **options)
