"""The benchmarks whose readers need nothing but a function."""

import re
from pathlib import Path, PurePosixPath

from ... import media
from ...errors import InputError
from .cells import as_list, bare_question, embedded_image, letter_at, letter_of, split_options, without_padding
from .releases import tails
from .rows import Excluded, Fields, RawRow

_MMSTAR_LABEL = r"(?:\bOptions: (?=A)|, (?!A)){}: "
_AIR_BENCH_GROUPS = {
    "speech_QA": "Speech",
    "speech_dialogue_QA": "Speech",
    "sound_QA": "Sound",
    "sound_generation_QA": "Sound",
    "music_QA": "Music",
    "music_generation_analysis_QA": "Music",
    "speech_and_sound_QA": "Mixed",
    "speech_and_music_QA": "Mixed",
}
PCA_DOMAINS = ("Autonomous Driving", "Domestic Robot", "Open-World Game")


def read_mmstar(row: RawRow) -> Fields:
    stem, options = split_options(row["question"], _MMSTAR_LABEL, "ABCD")
    if not options:
        stem, options = split_options(row["question"])
    if not options:
        raise InputError("its question does not end in options.")
    return {
        "id": row["index"],
        # A submission file has no images, and serves for scoring.
        "images": [embedded_image(row, row["image"]) if "image" in row else row.medium(f"images/{row['index']}.jpg")],
        "image_marks": ["<image 1>"] if "<image 1>" in row["question"] else [],
        "question": bare_question(stem),
        "choices": without_padding(options, row["answer"]),
        "answer": row["answer"],
        "tags": {"category": row["category"], "subcategory": row["l2_category"]},
    }


def read_realworldqa(row: RawRow) -> Fields:
    # Its closing instruction forbids reasoning.
    text = row["question"].partition("Please answer directly with")[0]
    question, choices = split_options(text)
    if not choices and re.fullmatch("[A-D]", str(row["answer"]).strip()):
        question, choices = split_options(text, r"\s{}[.:] ")
    return {
        "images": [row.medium(row["image"])],
        "question": question,
        "choices": choices,
        "answer": str(row["answer"]),
        "tags": {"question_type": "multiple-choice" if choices else "open"},
    }


def read_pca_bench(row: RawRow) -> Fields:
    """The question comes from the prompt, since only that says what the robot or the player holds."""
    if "question_prompt" in row:
        prompt, image = row["question_prompt"], row["image"]
        labels = row if row.get("actions") else _pca_labels(row)
        own_id = {}
    elif "index" in row:
        prompt = row.table.look_up(row.table.path.with_name("end2end_prompts.json"), "index", row["index"])["prompt"]
        image, labels = f"imgs/{row['image']}", row
        if (row.table.media_root / row["domain"]).is_dir():
            image = f"{row['domain']}/{image}"
        # This earlier edition has another order, so its ids must not be taken for the Hub's.
        own_id = {"id": f"{row['domain']}/{row['index']}"}
    else:
        raise InputError("it has labels, but no image or prompt. Put this file in a copy of the Hub's data set.")
    actions = as_list(labels["actions"])
    options = re.search(rf"\s\(?A[.)] ?{re.escape(actions[0].strip())}", prompt, re.IGNORECASE)
    return own_id | {
        "images": [row.medium(image)],
        "question": prompt[: options.start()] if options else prompt,
        "choices": actions,
        "answer": letter_at(labels["answer_index"], actions),
        "tags": {"category": "Open-World Game" if labels["domain"] == "Minecraft" else labels["domain"]},
    }


def _pca_labels(row: RawRow) -> RawRow:
    """The labels are published apart from the Hub's rows, and nothing but the position pairs them."""
    table = row.table
    domain = table.config or next((domain for domain in PCA_DOMAINS if domain in table.path.parts[-2:]), None)
    if domain is None:
        raise InputError(f"it has no labels, and is not in its domain's folder, such as '{PCA_DOMAINS[0]}'.")
    name = f"{domain.replace(' ', '-')}-test_open-meta.json"
    places = [
        folder / tail for folder in (table.media_root, table.path.parents[1]) for tail in tails(f"PCA-Bench/{name}")
    ]
    if (path := next(filter(Path.is_file, places), None)) is None:
        raise InputError(f"it has no labels. Get {name} from github.com/pkunlp-icler/PCA-EVAL, into the media root.")
    labels, prompt = table.look_up(path, None, row.position), row["question_prompt"].casefold()
    if 2 * sum(action.strip(" .").casefold() in prompt for action in labels["actions"]) < len(labels["actions"]):
        raise InputError(f"its prompt lacks the actions of the same row of '{path}'. They must be in the same order.")
    return labels


def read_geoqa(row: RawRow) -> Fields:
    stem, choices = split_options(row["text"])
    if not choices:
        raise InputError("its text does not end in options.")
    key = row.table.look_up(row.table.path.with_name("test_answers.jsonl"), "question_id", row["question_id"])
    return {
        "id": row["question_id"],
        "images": [row.medium(row["image"])],
        "question": bare_question(stem),
        "choices": choices,
        "answer": key["text"],
    }


def read_scienceqa(row: RawRow, splits: tuple[str, ...] = ("test",)) -> Fields | Excluded:
    """`problems.json` holds every split, and names each image "image.png". The Hub's rows have no split or id."""
    if row.get("split", splits[0]) not in splits:
        return Excluded("of other splits")
    if not (image := row["image"]):
        return Excluded("without an image")
    choices = as_list(row["choices"])
    return ({"id": row["id"]} if "id" in row else {}) | {
        "images": [row.medium(f"{row['split']}/{row['id']}/{image}" if isinstance(image, str) else image)],
        "context": (row["hint"] or "").strip(),
        "question": row["question"],
        "choices": choices,
        "answer": letter_at(row["answer"], choices),
        "tags": {"category": row["subject"], "subcategory": row["topic"], "grade": row["grade"]},
    }


def read_air_bench(row: RawRow) -> Fields | Excluded:
    task = row["task_name"]
    if task not in _AIR_BENCH_GROUPS:
        raise InputError(f"its task '{task}' is not one of AIR-Bench Chat's.")
    clip = row.medium(row.get("audio") or f"{task}_{row['dataset_name']}/{row['path']}")
    # The authors know of a few corrupt clips in this corpus, and say to skip them. A missing clip is still an error.
    if row["dataset_name"].lower() == "spokenwoz" and (not isinstance(clip, str) or Path(clip).is_file()):
        try:
            media.read_audio(clip)
        except InputError:
            return Excluded("with a corrupt SpokenWOZ clip")
    return {
        "id": row["uniq_id"],
        "audios": [clip],
        "question": row["question"],
        "answer": row["answer_gt"],
        "tags": {"category": _AIR_BENCH_GROUPS[task], "task": task, "annotation": str(row["meta_info"] or "")},
    }


def read_puzzlevqa(row: RawRow) -> Fields:
    """The caption and the explanation are left out: they give the answer away."""
    choices = [str(option) for option in as_list(row["options"])]
    path = PurePosixPath(row["image"]) if isinstance(row["image"], str) else None
    return ({"id": path.stem} if path else {}) | {
        "images": [row.medium(row["image"])],
        "question": row["question"],
        "choices": choices,
        "answer": letter_of(row["answer"], choices),
        "tags": {"category": path.parent.name if path else row.get("category")},
    }
