"""Each benchmark, from a sample to a score. Whatever is not read from `samples` or `shared_data` is synthetic."""

import base64
import csv
import gzip
import json
import re
import shutil

import datasets
import huggingface_hub
import numpy as np
import openpyxl
import pandas as pd
import pytest
import soundfile

import transformers_vilamr as vilamr
from tests.data.copies import (
    by_id,
    image_cell,
    png,
    read_json,
    with_vcr_rationales,
    write_json,
    write_shard,
    write_vcr_media,
)
from tests.generation.mock_endpoint import MockEndpoint, completion, last_text, parts
from transformers_vilamr import Endpoint, Judge
from transformers_vilamr.chat.messages import media_parts, to_messages
from transformers_vilamr.chat.prompts import Prompts
from transformers_vilamr.data.benchmarks import BENCHMARKS, load_benchmark, load_questions
from transformers_vilamr.data.benchmarks.mmbench import write_submission
from transformers_vilamr.data.checking import check_examples
from transformers_vilamr.data.record import to_record
from transformers_vilamr.evaluation import api
from transformers_vilamr.evaluation.report.terminal import notes


def score(dataset, replies):
    """The scores of replies, given by id. A row that has none is answered rightly."""
    return api.score(
        dataset, [{"id": row["id"], "text": replies.get(row["id"], row["answer"])} for row in dataset]
    ).scores


def prompt_of(record):
    return to_messages(to_record(record, 0), Prompts(), reason=False)


def test_mmmu_keeps_open_questions_open(samples, tmp_path):
    outputs = read_json(samples / "mmmu_val/output.json")
    for output in outputs:
        row = {
            "id": output["id"],
            "question": "What is <image 1>?",
            "options": str(list(output.get("index2ans", {}).values())),
            "explanation": "See <image 2>.",
            "answer": str(output["answer"]),
            "topic_difficulty": "Easy",
            "question_type": output["question_type"].replace("short-answer", "open"),
        } | {f"image_{number}": image_cell(number) if number < 3 else None for number in range(1, 8)}
        subject = tmp_path / "MMMU" / output["id"].removeprefix("validation_").rpartition("_")[0]
        write_shard(subject, "validation", [row]).rename(subject / f"validation-{output['id']}.parquet")
    write_shard(subject, "test", [row | {"id": "test_Math_1"}])

    dataset = load_benchmark("mmmu", tmp_path / "MMMU")
    records = by_id(dataset)
    assert records.keys() == {output["id"] for output in outputs}
    assert records["validation_Accounting_1"]["choices"] == ["$6", "$7", "$8", "$9"]
    ladder = records["validation_Math_15"]
    assert (ladder["choices"], ladder["answer"], ladder["accepted"]) == ([], "24/7", ["3.429"])
    assert [image["bytes"] for image in ladder["images"]] == [png(1)]  # Not the explanation's.
    assert records["validation_Basic_Medical_Science_10"]["tags"] == {
        "category": "Health & Medicine",
        "subcategory": "Basic_Medical_Science",
        "difficulty": "Easy",
    }
    replies = {"validation_Math_15": "So the speed is 3.43 ft/s.", "validation_Chemistry_30": "$M_2X_2$"}
    assert score(dataset, replies).accuracy == 100 * 7 / 8


@pytest.mark.parametrize("as_on_the_hub", [False, True])
def test_mmmu_pro(samples, tmp_path, as_on_the_hub):
    source = samples / "mmmu_pro/standard_10_options.jsonl"
    if as_on_the_hub:
        rows = [row | {f"image_{number}": image_cell(number) for number in range(1, 8)} for row in read_json(source)]
        write_shard(tmp_path / "standard (10 options)", "test", rows)
        write_shard(tmp_path / "standard (4 options)", "test", rows[:1])
        source = tmp_path
    dataset = load_benchmark("MMMU-Pro", source)
    records = by_id(dataset)
    assert len(records) == 9
    assert records["validation_Accounting_29"]["choices"] == ["A", "B", "Not enough information"]
    assert len(records["test_Computer_Science_61"]["choices"]) == 12
    assert len(media_parts(prompt_of(records["test_Geography_252"]))) == 35
    in_reading_order = [
        png(number) if as_on_the_hub else str(samples / f"mmmu_pro/images/test_Music_251_{number}.png")
        for number in (1, 4, 2, 5, 3)
    ]
    assert [part["image"] for part in media_parts(prompt_of(records["test_Music_251"]))] == in_reading_order
    assert score(dataset, {"test_Computer_Science_61": "Answer: L"}).unparsed == 0

    validation = load_benchmark("mmmu_pro_val", source)
    difficulties = score(validation, {"validation_Design_19": "A"}).breakdowns["difficulty"]
    assert {name: (round(found.value), found.total) for name, found in difficulties.items()} == {
        "Easy": (100, 1),
        "Medium": (100, 1),
        "Hard": (67, 3),
    }


def test_mmstar(samples, tmp_path):
    rows = read_json(samples / "mmstar/same_rows.jsonl")
    last_is_right = rows[2] | {"index": 273, "answer": "C"}
    write_shard(tmp_path / "data", "val", [row | {"image": image_cell()} for row in [*rows, last_is_right]])
    dataset = load_benchmark("mmstar", tmp_path)
    check_examples(dataset)
    records = by_id(dataset)
    assert {name: records[name]["choices"] for name in ("49", "268", "273", "1280", "1296")} == {
        "49": ["The first image", "The second image"],
        "268": ["nan", "Two", "One", "Cannot be determined"],
        "273": ["The first image", "The second image", "nan"],
        "1280": ["0.3", "Other Answers"],
        "1296": ["(A)", "(B)", "(C)", "(D)"],
    }
    assert records["0"]["choices"][1] == "The suitcase is beneath the cat."
    assert records["253"]["question"] == "What is the sum of 2002, 2003 and 2004?"
    assert records["776"]["question"] == "What is the difference between the highest and the lowest dark blue bar?"
    assert records["777"]["question"] == "Choose the answer for the missing picture."
    assert [part["type"] for part in prompt_of(records["1280"])[0]["content"]] == ["text", "image", "text"]

    submitted = load_benchmark("mmstar", samples / "mmstar/submission.xlsx")
    assert list(submitted["choices"]) == list(dataset["choices"])[:-1]
    scores = score(submitted, {str(row["index"]): row["prediction"] for row in rows})
    assert scores.accuracy == pytest.approx(100 * 4 / 9)
    assert scores.breakdowns["category"]["fine-grained perception"].value == 100


def test_realworldqa_keeps_open_questions_open(tmp_path):
    by_letter = "Please answer directly with only the letter of the correct option and nothing else."
    questions = {
        f"Which way?\n\nA. Left\nB. Right\n{by_letter}": "B",
        f"How far?\nA: Near\nB: Far, far away\nC: None\n{by_letter}": "C",
        f"Is it on? A. Yes B. No {by_letter}": "A",
        "How many cars?\nPlease answer directly with a single word or number.": "3",
        "Is the light on?\nPlease answer directly with a single word or number.": "Yes",
    }
    rows = [{"image": image_cell(), "question": question, "answer": answer} for question, answer in questions.items()]
    dataset = load_benchmark("realworldqa", write_shard(tmp_path, "test", rows))
    assert list(dataset["choices"]) == [["Left", "Right"], ["Near", "Far, far away", "None"], ["Yes", "No"], [], []]
    assert dataset[0]["question"] == "Which way?"
    assert dataset[3]["question"] == "How many cars?"
    assert score(dataset, {"3": "4", "4": "yes."}).accuracy == 80


def test_pca_bench_asks_with_the_prompt(samples):
    dataset = load_benchmark("pca_bench", samples / "pca_bench")
    robot = by_id(dataset)["Domestic Robot/0"]
    assert robot["question"].endswith("eggs in your hands. Based on the image, what action should you do next?")
    assert (len(robot["choices"]), robot["answer"]) == (6, "A")
    assert robot["images"][0]["path"] == str(samples / "pca_bench/v1.0/Domestic Robot/imgs/FloorPlan10_Rotation_3.png")
    assert all(question.endswith("?") for question in dataset["question"])
    domains = score(dataset, {"Domestic Robot/0": "B"}).breakdowns["category"]
    assert {name: round(found.value) for name, found in domains.items()} == {
        "Autonomous Driving": 100,
        "Domestic Robot": 67,
        "Open-World Game": 100,
    }


def test_pca_bench_pairs_labels_by_position_and_checks_them(samples, tmp_path):
    labels = read_json(samples / "pca_bench/Open-World-Game-test_open-meta.json")
    rows = [
        {"image": image_cell(), "question_prompt": f"Task: {label['question']}. (A) {' (?) '.join(label['actions'])}"}
        for label in labels
    ]
    write_shard(tmp_path / "Open-World Game", "test_open", rows)
    with pytest.raises(ValueError, match=r"no labels\. Get Open-World-Game-test_open-meta\.json"):
        load_benchmark("pca_bench", tmp_path)
    with pytest.raises(ValueError, match="labels, but no image"):
        load_benchmark("pca_bench", samples / "pca_bench/Open-World-Game-test_open-meta.json")

    record = load_benchmark("pca_bench", tmp_path, media_root=samples / "pca_bench")[1]
    assert (record["question"], record["answer"]) == ("Task: Harvest milk.", "B")
    assert record["tags"] == {"category": "Open-World Game"}
    with_labels = write_shard(tmp_path / "all", "test_open", [a | b for a, b in zip(rows, labels, strict=True)])
    assert load_benchmark("pca_bench", with_labels)[1] == record

    write_json(tmp_path / "Open-World-Game-test_open-meta.json", labels[1:] + labels[:1])
    with pytest.raises(ValueError, match="same order"):
        load_benchmark("pca_bench", tmp_path)


@pytest.fixture
def mmbench_rows(samples):
    rows = read_json(samples / "mmbench/same_rows.jsonl")
    return [row | {"hint": None, "category": "ocr", "l2-category": "perception"} for row in rows]


def write_tsv(path, rows):
    """The first pass of each question holds its image, and the other passes refer to it."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], "image"], delimiter="\t")
        writer.writeheader()
        for row in rows:
            first = row["index"] % 1_000_000
            writer.writerow(row | {"image": base64.b64encode(png(first)).decode() if row["index"] == first else first})
    return path


def test_mmbench_is_the_same_from_every_copy_and_is_scored_circularly(mmbench_rows, tmp_path):
    mmbench_rows[0] |= {"hint": 'Two\nlines,\t"quoted"', "A": "None", "B": "NA"}
    write_tsv(tmp_path / "MMBench_DEV_EN.tsv", mmbench_rows[::-1])  # A reference may come before its image.
    hub_rows = [
        {column.replace("l2-", "L2-"): "nan" if value is None else value for column, value in row.items()}
        | {"image": image_cell(row["index"] % 1_000_000)}
        for row in mmbench_rows
    ]
    write_shard(tmp_path / "hub/en", "dev", hub_rows)
    write_shard(tmp_path / "hub/cn", "dev", hub_rows[:1])

    dataset = load_benchmark("mmbench_dev", tmp_path)
    records = by_id(dataset)
    assert records == by_id(load_benchmark("mmbench_dev", tmp_path / "hub"))
    assert (records["241"]["context"], records["241"]["choices"]) == ('Two\nlines,\t"quoted"', ["None", "NA"])
    assert (records["2000034"]["context"], records["2000034"]["images"][0]["bytes"]) == (None, png(34))
    assert records["2000034"]["tags"] == {"question_group": "34", "category": "perception", "subcategory": "ocr"}
    scores = score(dataset, {"3000221": "A"})
    assert scores.accuracy == pytest.approx(100 * 8 / 9)
    assert (round(scores.figures["circular"].value), scores.figures["circular"].total) == (67, 3)


def test_a_copy_that_went_through_pandas_is_the_same(mmbench_rows, tmp_path):
    original = write_tsv(tmp_path / "original.tsv", mmbench_rows)
    frame = pd.read_csv(original, sep="\t").astype({"index": float}).rename(columns={"l2-category": "L2 Category"})
    frame.to_csv(tmp_path / "copy.csv")
    write_json(tmp_path / "copy.json", frame.to_dict("records"))
    for name in ("copy.csv", "copy.json"):
        assert list(load_benchmark("mmbench_dev", tmp_path / name)) == list(load_benchmark("mmbench_dev", original))


def test_mmbench_refuses_a_lost_or_cut_image(mmbench_rows, tmp_path):
    with pytest.raises(ValueError, match="row 3: it needs the row with index 241"):
        load_benchmark("mmbench_dev", write_tsv(tmp_path / "part.tsv", mmbench_rows[1:]))
    cut = mmbench_rows[0] | {"image": base64.b64encode(png()).decode()[:99]}
    with pytest.raises(ValueError, match="not valid base64"):
        load_benchmark("mmbench_dev", write_json(tmp_path / "cut.jsonl", [cut]))


def test_a_submission_equals_a_real_one(samples, mmbench_rows, tmp_path):
    real = samples / "mmbench/submission_dev.xlsx"
    choices = {str(row["index"]): row["prediction"] for row in mmbench_rows}
    write_submission(load_benchmark("mmbench_dev", real), choices, tmp_path / "ours.xlsx")
    assert list(openpyxl.load_workbook(tmp_path / "ours.xlsx").active.values) == list(
        openpyxl.load_workbook(real).active.values
    )


def test_mmbench_test_has_no_answers_and_its_submission_no_formulas(tmp_path):
    texts = {"question": "=1+1\x0b?", "A": "=SUM(A1)", "B": "#N/A", "C": "007", "D": "None"}
    write_tsv(tmp_path / "MMBench_TEST_EN.tsv", [{"index": 1, **texts}, {"index": 1000001, **texts}])
    dataset = load_benchmark("mmbench_test", tmp_path)
    assert list(dataset["answer"]) == [None, None]
    with pytest.raises(ValueError, match="lacks 1, as for id '1000001'"):
        write_submission(dataset, {"1": "B"}, tmp_path / "out.xlsx")

    write_submission(dataset, {"1": "B", "1000001": None}, tmp_path / "out.xlsx")
    _, first, second = openpyxl.load_workbook(tmp_path / "out.xlsx").active.rows
    assert [cell.value for cell in first] == [1, "=1+1 ?", "=SUM(A1)", "#N/A", "007", "None", "B", None, "test"]
    assert {cell.data_type for cell in first[1:7]} == {"s"}
    assert second[6].value is None


def test_gd_vcr_reads_as_the_authors_wrote_it(samples, shared_data, tmp_path):
    with gzip.open(shared_data / "released-predictions/gd_vcr/questions.json.gz") as file:
        theirs = json.load(file)
    rows = read_json(samples / "gd_vcr/val.jsonl")
    theirs = [theirs[int(row["annot_id"].removeprefix("val-"))] for row in rows]
    for row, expected in zip(rows, theirs, strict=True):
        mentions = re.findall(r"(\d+) (\[.*?\])", " ".join([expected["question"], *expected["choice"]]))
        write_vcr_media(tmp_path, row, {int(number) - 1: json.loads(box) for number, box in mentions})

    dataset = load_benchmark("gd_vcr", samples / "gd_vcr", media_root=tmp_path)
    for record, expected in zip(dataset, theirs, strict=True):
        assert record["question"] == expected["question"]
        assert record["choices"] == [f"{choice}." for choice in expected["choice"]]
        assert record["answer"] == "ABCD"[expected["answer"]]
    regions = score(dataset, {"val-282": "A"}).breakdowns["region"]
    assert {name: found.value for name, found in regions.items()} == {
        "east-asia": 100,
        "west": 50,
        "south-asia": 100,
        "africa": 100,
    }

    (tmp_path / rows[0]["metadata_fn"]).unlink()
    with pytest.raises(ValueError, match=r"row 1: its box file .* is missing"):
        load_benchmark("gd_vcr", samples / "gd_vcr", media_root=tmp_path)
    assert load_benchmark("gd_vcr", samples / "gd_vcr")[0]["question"] == "What is person3 doing?"


def test_vcr_has_both_tasks(samples, tmp_path):
    rows = [with_vcr_rationales(row) for row in read_json(samples / "gd_vcr/val.jsonl")[:4]]
    write_json(tmp_path / "val.jsonl", rows)
    for row in rows:
        write_vcr_media(tmp_path / "vcr1images", row)
    dataset = load_benchmark("vcr", tmp_path)
    check_examples(dataset)
    record, box = by_id(dataset)["val-0/rationale"], "[0.1, 0.2, 0.3, 0.4]"
    assert record["question"].splitlines()[:2] == [
        f"What is person3 {box} doing?",
        f"The answer is: person3 is assigning task to person2 {box}.",
    ]
    assert (record["choices"][1], record["answer"]) == (f"person1 {box} doesn't sit (yet).", "B")
    figures = score(dataset, {"val-0/answer": "A", "val-1/rationale": "A"}).figures
    assert [figures[name].value for name in ("Q->A", "QA->R", "Q->AR")] == [75, 75, 50]


def test_geoqa(samples, shared_data):
    dataset = load_benchmark("geoqa", samples / "geoqa_test")
    theirs = load_questions(shared_data / "released-predictions/geoqa/questions.json.gz").select(range(6))
    for column in ("id", "question", "choices", "answer"):
        assert list(dataset[column]) == list(theirs[column])
    assert dataset[0]["images"][0]["path"] == str(samples / "geoqa_test/test/0.png")
    assert score(dataset, {"0": "So it is 140°.\nAnswer:D", "1": "Answer:A"}).accuracy == pytest.approx(100 * 5 / 6)


def test_scienceqa_is_the_test_rows_with_an_image(samples, tmp_path, caplog):
    dataset = load_benchmark("scienceqa", samples / "scienceqa")
    assert list(dataset["id"]) == ["5", "11", "23", "42"]
    assert "2,017 rows, but this copy gives 4 (left out 1 without an image, 3 of other splits)" in caplog.text
    assert dataset[0]["images"][0]["path"] == str(samples / "scienceqa/test/5/image.png")
    assert dataset[0]["context"].startswith("People can use the engineering-design process")
    assert (dataset[1]["context"], dataset[1]["answer"], dataset[1]["rationale"]) == (None, "B", None)
    assert score(dataset, {"11": "Answer: New Hampshire", "42": "E"}).accuracy == 75

    problems = [row for row in read_json(samples / "scienceqa/problems.json").values() if row.pop("split") == "test"]
    write_shard(tmp_path / "data", "test", [row | {"image": row["image"] and image_cell()} for row in problems])
    as_on_the_hub = load_benchmark("scienceqa", tmp_path)
    for column in ("question", "context", "choices", "answer", "tags"):
        assert list(as_on_the_hub[column]) == list(dataset[column])


@pytest.fixture
def air_bench(samples, tmp_path):
    """The real row with a synthetic clip, and two SpokenWOZ rows, of which one is corrupt."""
    [row] = read_json(samples / "air_bench_chat/Chat_meta.json")
    dialogue = row | {"task_name": "speech_dialogue_QA", "dataset_name": "spokenwoz"}
    rows = [row, dialogue | {"uniq_id": 1, "path": "sound.wav"}, dialogue | {"uniq_id": 2, "path": "corrupt.wav"}]
    chat = write_json(tmp_path / "air/Chat/Chat_meta.json", rows).parent
    for row in rows:
        clip = chat / f"{row['task_name']}_{row['dataset_name']}" / row["path"]
        clip.parent.mkdir(exist_ok=True)
        soundfile.write(clip, np.zeros(800), 8000)
    clip.write_bytes(b"RIFF")
    return chat.parent


def test_air_bench_keeps_the_annotation_from_the_model(air_bench, tmp_path, caplog):
    dataset = load_benchmark("air_bench", air_bench)
    check_examples(dataset)
    assert list(dataset["id"]) == ["400", "1"]
    assert "left out 1 with a corrupt SpokenWOZ clip" in caplog.text
    record = dataset[0]
    assert record["answer"] == "The speaker is addressing Mom at the end of the speech."
    assert (record["tags"]["category"], record["tags"]["task"]) == ("Speech", "speech_QA")
    assert "Okay Mom?" in record["tags"]["annotation"]
    assert "Mom" not in str(prompt_of(record))

    row = read_json(air_bench / "Chat/Chat_meta.json")[0] | {"task_name": "speech_and_music_QA"}
    write_shard(tmp_path / "hub/Chat", "mixed", [row | {"audio": {"bytes": b"a clip", "path": "clip.wav"}}])
    [record] = load_benchmark("air_bench", tmp_path / "hub")
    assert (record["audios"][0]["bytes"], record["tags"]["category"]) == (b"a clip", "Mixed")


def test_air_bench_is_answered_and_judged(air_bench, tmp_path):
    def mark(request):
        assert "Okay Mom?" in last_text(request)
        return completion("6 8" if '"answer_1": "To his mother."' in last_text(request) else "8 4")

    with MockEndpoint() as model, MockEndpoint() as judge:
        model.respond, judge.respond = lambda request: completion("To his mother.", tokens=3), mark
        endpoint = Endpoint(model.url, "mock", verify_media=False)
        options = {"source": air_bench, "judge": Judge(Endpoint(judge.url, "judge")), "output_dir": tmp_path / "run"}
        run = api.evaluate(endpoint, None, "air_bench", "cod", **options)
    assert all(parts(request, "input_audio") and "Okay Mom?" not in str(request) for request in model.requests)
    [speech] = run.judgement.groups
    assert (speech.name, speech.total, speech.failed) == ("Speech", 2, 0)
    assert (speech.ratio, speech.ratio_by_order) == (62.5, (50, 75))
    assert speech.description_tokens_per_second == pytest.approx(3 / 0.1)


def test_puzzlevqa_does_not_give_its_captions_away(shared_data):
    dataset = load_benchmark("puzzlevqa", shared_data / "puzzlevqa")
    check_examples(dataset.select(range(0, 500, 50)))
    first = dataset[0]
    assert (first["id"], first["answer"], first["choices"][2]) == ("color_grid_0000", "C", "orange")
    assert set(dataset["description"]) == set(dataset["rationale"]) == {None}
    families = score(dataset, {"color_grid_0000": "green"}).breakdowns["category"]
    assert sorted(round(found.value) for found in families.values()) == [99, 100, 100, 100, 100]


def test_puzzlevqa_compares_numbers_as_text(tmp_path):
    rows = [
        {"image": "images/venn/venn_0000.png", "question": "?", "options": ["3", "1", "2"], "answer": 1},
        {"image": "images/venn/venn_0001.png", "question": "?", "options": [3, 1, 2], "answer": "2"},
    ]
    assert list(load_benchmark("puzzlevqa", write_json(tmp_path / "venn.jsonl", rows))["answer"]) == ["B", "C"]


def test_options_that_numpy_printed_are_not_joined(tmp_path):
    row = {"image": "venn/0.png", "question": "?", "options": np.array(["red", "blue"]), "answer": "blue"}
    pd.DataFrame([row]).to_csv(tmp_path / "copy.csv", index=False)
    assert load_benchmark("puzzlevqa", tmp_path / "copy.csv")[0]["choices"] == ["red", "blue"]


def test_a_bad_first_line_does_not_hide_the_other_problems(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"question": }\n{"question": "Q?", "pool": "x"}\n')
    with pytest.raises(ValueError, match=r"Row 1: it is not valid JSON.*Row 2: its `pool`"):
        load_questions(tmp_path / "rows.jsonl")


@pytest.mark.parametrize(("name", "size"), [("gd_vcr", 886), ("geoqa", 754), ("mm_bench", 4329), ("wemath", 1740)])
def test_no_row_of_the_authors_files_is_lost(shared_data, name, size):
    dataset = load_questions(str(shared_data / "released-predictions" / name / "questions.json.gz"))
    ids = list(dataset["id"])
    assert len(set(ids)) == size
    if name == "wemath":
        assert (ids[0], ids[360], ids[720]) == ("2steps_1", "2steps_1#2", "2steps_1#3")
        assert len({row_id.partition("#")[0] for row_id in ids}) == 525
    groups = {tags.get("question_group") for tags in dataset["tags"]}
    assert len(groups) == (1164 if name == "mm_bench" else 1)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that stands for a Hub repository. What is asked of it is copied to `tmp_path / "snapshot"`."""
    remote = tmp_path / "remote"

    def snapshot_download(repo_id, repo_type, allow_patterns):
        names = [path.relative_to(remote).as_posix() for path in remote.rglob("*") if path.is_file()]
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            (tmp_path / "snapshot" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / name, tmp_path / "snapshot" / name)
        return str(tmp_path / "snapshot")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return remote


ROW = {"image": image_cell(), "question": "How many?", "answer": "3"}


def test_only_the_wanted_split_is_downloaded(hub, tmp_path):
    write_shard(hub / "data", "test", [ROW])
    write_shard(hub / "data", "train", [ROW, ROW])
    assert len(load_benchmark("realworldqa")) == len(load_benchmark("realworldqa", "someone/copy")) == 1
    assert [path.name for path in (tmp_path / "snapshot/data").iterdir()] == ["test-00000-of-00001.parquet"]


def test_plain_files_are_downloaded_with_their_media(hub, air_bench):
    shutil.copytree(air_bench, hub)
    check_examples(load_benchmark("air_bench"))


def test_a_saved_data_set_is_a_local_copy(tmp_path):
    test = datasets.Dataset.from_list([ROW]).cast_column("image", datasets.Image())
    test.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=test.repeat(2), test=test).save_to_disk(tmp_path / "all")
    for folder in ("one", "all"):
        [record] = load_benchmark("realworldqa", tmp_path / folder)
        assert (record["source"], record["images"][0]["bytes"]) == ("realworldqa", png())


def test_mistakes_name_their_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    mine = write_json(tmp_path / "mine.jsonl", [{"question": "Why?", "answer": "So."}])
    assert load_questions(mine)[0]["answer"] == "So."
    for load, message in [
        (lambda: load_benchmark("mmbench"), "not a benchmark.*mmbench_dev"),
        (lambda: load_questions("mmbench"), "none of the benchmarks.*mmbench_dev"),
        (lambda: load_benchmark("vcr"), "not on the Hub.*visualcommonsense"),
        (lambda: load_benchmark("mmstar"), "could not be fetched"),
        (lambda: load_benchmark("vcr", tmp_path / "absent"), "does not exist"),
        (lambda: load_benchmark("vcr", tmp_path), "no file of VCR.*val.jsonl"),
        (lambda: load_benchmark("vcr", mine, media_root=tmp_path / "absent"), "media root"),
        (lambda: load_benchmark("geoqa", mine), r"mine.jsonl', row 1: it has no `text`"),
        (lambda: load_questions(mine, source=tmp_path), "needs a benchmark's name"),
        (lambda: load_questions("mmstar", split="train"), "takes no `split`"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            load()


def test_the_docs_list_every_benchmark_with_its_size(pytestconfig):
    page = (pytestconfig.rootpath / "docs/benchmarks.md").read_text(encoding="utf-8").replace("2 x 26,534", "53,068")
    assert [name for name, found in BENCHMARKS.items() if f"| `{name}` | {found.size:,} |" not in page] == []


def authors_rows(answers):
    row = {"question": "Which?", "choice": ["a", "b", "c"], "img_dir": "a.png"}
    return [row | {"question_id": number, "answer": answer} for number, answer in enumerate(answers)]


def test_a_published_answer_that_is_no_option_counts_as_wrong_and_is_listed(tmp_path):
    path = write_json(tmp_path / "questions.json", authors_rows([0, 3, 0, 0]))
    run = vilamr.score(path, [{"id": str(number), "text": "A"} for number in range(4)], output_dir=tmp_path / "run")
    assert (run.scores.accuracy, run.scores.total, run.scores.unscored) == (75, 4, 0)
    assert "none of the options, and so wrong: id 1." in " ".join(notes(run))
    assert not (tmp_path / "run/submission.json").exists()


def test_the_authors_mmstar_file_keeps_its_coarse_and_fine_categories(tmp_path):
    labels = {"img_dir": "mmstar/0.jpg", "index": 0, "category": "math", "l2_category": "geometry"}
    [record] = load_questions(write_json(tmp_path / "test.json", [authors_rows([0])[0] | labels]))
    assert record["tags"] == {"category": "math", "subcategory": "geometry"}


def test_a_letter_past_the_last_option_is_such_an_answer(tmp_path):
    rows = [{"index": n, "question": "Q?", "A": "x", "B": "y", "answer": answer} for n, answer in enumerate("AE")]
    records = load_benchmark("mmbench_dev", write_tsv(tmp_path / "t.tsv", rows))
    assert [(row["answer"], "broken_answer" in row["tags"]) for row in records] == [("A", False), (None, True)]


def test_many_such_answers_mean_that_the_file_is_misread(tmp_path):
    with pytest.raises(ValueError, match=r"row 3: .* 2 of 6 rows.*count from 0"):
        load_questions(write_json(tmp_path / "questions.json", authors_rows([1, 2, 3] * 2)))


@pytest.mark.parametrize("option", ["red", "RED", " red ", "red."])
def test_an_answer_given_as_text_finds_its_option_however_that_was_typed(tmp_path, option):
    row = {"image": "a.png", "question": "Q?", "options": ["blue", option], "answer": "red"}
    assert load_benchmark("puzzlevqa", write_json(tmp_path / "t.json", [row]))[0]["answer"] == "B"
