"""The training sources, by name."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Literal

import datasets

from ...errors import InputError, counted
from ..benchmarks import vcr
from ..benchmarks.catalog import SCIENCEQA, TABMWP, VCR
from ..benchmarks.releases import Location, Release, describe_excluded, find_release, load_release
from ..benchmarks.rows import Fields
from . import readers

logger = logging.getLogger(__name__)

Group = Literal["knowledge", "commonsense", "science", "mixed", "captions"]
# What each group asks for before the answer. Captions are chats, which hold their own request.
_REQUESTS: dict[Group, str] = {
    "knowledge": "Give the reasons that lead to your answer",
    "commonsense": "Reason in detail about what the scene shows",
    "science": "Work through the problem one step at a time",
    "mixed": "Reason step by step",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source(Release):
    """
    Args:
        group: Sources of one group share a closing instruction.
    """

    group: Group


_ALL = (
    Source(
        name="aokvqa",
        title="A-OKVQA",
        group="knowledge",
        licence="Apache-2.0",
        read=readers.read_aokvqa,
        site="github.com/allenai/aokvqa",
        hub_id="HuggingFaceM4/A-OKVQA",
        splits=("train", "validation"),
        files=("aokvqa_v1p0_*.json",),
        media_folder="coco",
    ),
    Source(
        name="gpt_vqa",
        title="GPT-VQA",
        group="knowledge",
        licence="Apache-2.0 for its repository; not confirmed for the data",
        read=readers.read_gpt_vqa,
        site="github.com/opendatalab/MLLM-DataEngine (version 1.0)",
        files=("DataEngine_round*_data.json", "gptvqa_train_data.json"),
        media_folder="coco",
    ),
    Source(**VCR, title="VCR", group="commonsense", read=vcr.read_with_rationale, files=("vcr1annots/train.jsonl",)),
    Source(
        name="geo170k",
        title="Geo170K",
        group="science",
        licence="not confirmed",
        read=readers.read_geo170k,
        hub_id="Luckyjhg/Geo170K",
        splits=("qa_tuning",),
        files=("qa_tuning.json",),
        media_folder="images",
    ),
    Source(
        **SCIENCEQA, title="ScienceQA", group="science", read=readers.read_scienceqa, splits=("train", "validation")
    ),
    Source(
        **TABMWP,
        title="TabMWP",
        group="science",
        read=readers.read_tabmwp,
        files=("data/tabmwp/problems_train.json",),
    ),
    Source(
        name="sharegpt4v",
        title="ShareGPT4V",
        group="captions",
        licence="CC BY-NC 4.0",
        read=readers.read_llava,
        hub_id="Lin-Chen/ShareGPT4V",
        files=("sharegpt4v_filtered_676k.json", "sharegpt4v_instruct_gpt4-vision_cap100k.json"),
    ),
    Source(
        name="mcot_instruct",
        title="MCoT-Instruct",
        group="mixed",
        licence="none stated; its sources keep their own terms",
        read=readers.read_mcot_instruct,
        site="github.com/jingjing12110/ViLamr",
        hub_id="JingjingJiang/MCoT-Instruct",
        files=("mcot_instruct_v1_266k.json",),
    ),
)
SOURCES = {source.name: source for source in _ALL}


def find_source(data: object) -> Source | None:
    """The source that `data` names, if any."""
    return find_release(data, SOURCES)


def load_source(
    name: str,
    source: Location | None = None,
    *,
    media_root: Location | None = None,
    on_excluded: Callable[[dict[str, int]], object] | None = None,
    open_questions: bool = False,
    descriptions: bool = False,
) -> datasets.Dataset:
    """
    Read a training source into records, with its raw rationales and its group's closing instruction.

    Args:
        name: A key of `SOURCES`.
        source: A file or folder with a local copy, or a Hub id in place of the usual one.
        media_root: Where its relative paths start. Defaults to the folder of its file.
        on_excluded: Is given the number of rows left out for each reason, if any were. They are logged in any case.
        open_questions: For TabMWP: keep the questions without choices, which the ViLaMR paper leaves out.
        descriptions: For TabMWP: give each row its table's text as the `description`.
    """
    if (found := find_source(name)) is None:
        raise InputError(f"'{name}' is not a training source. Choose one of: {', '.join(SOURCES)}.")
    if open_questions or descriptions:
        if found.read is not readers.read_tabmwp:
            raise InputError(f"`open_questions` and `descriptions` are for TabMWP. Leave them out for {found.title}.")
        read = functools.partial(readers.read_tabmwp, open_questions=open_questions, descriptions=descriptions)
        found = dataclasses.replace(found, read=read)
    finish = functools.partial(_with_instruction, group=found.group)
    dataset, excluded = load_release(found, source, media_root, finish, keeps_broken_rows=False)
    if excluded:
        logger.warning(f"{found.title}: kept {counted(len(dataset), 'row')}, and {describe_excluded(excluded)}.")
        if on_excluded:
            on_excluded(dict(excluded))
    return dataset


def _with_instruction(fields: Fields, group: Group) -> Fields:
    if not fields.get("rationale"):
        return fields
    # A record with its own instruction is trained to end in "Answer:" and the letter.
    answer = "the right option's letter" if fields["choices"] else "a short answer"
    return fields | {"instruction": f"{_REQUESTS[group]}, then end with 'Answer:' and {answer}."}
