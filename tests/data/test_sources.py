"""Each training source's sample. Whatever is not read from `samples` or `shared_data` is synthetic."""

import gzip
import json

import datasets
import pytest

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
from transformers_vilamr.chat.messages import to_training_messages
from transformers_vilamr.chat.prompts import Prompts
from transformers_vilamr.data.checking import check_examples
from transformers_vilamr.data.record import to_record
from transformers_vilamr.data.sources import load_source, mix_sources


def load_counting(name, source, **options):
    excluded = {}
    return load_source(name, source, on_excluded=excluded.update, **options), excluded


def chat(request, reply, **columns):
    return {"conversations": [{"from": "human", "value": request}, {"from": "gpt", "value": reply}], **columns}


def test_aokvqa(samples, tmp_path):
    (tmp_path / "coco").mkdir()
    dataset, excluded = load_counting("A-OKVQA", samples / "aokvqa", media_root=tmp_path)
    assert (len(dataset), excluded) == (6, {"without an answer": 3})
    record = dataset[0]
    assert (record["id"], record["source"]) == ("22jbM6gDxdaMaunuzgrsBB", "aokvqa")
    assert record["question"] == "What is in the motorcyclist's mouth?"
    assert (record["choices"], record["answer"]) == (["toothpick", "food", "popsicle stick", "cigarette"], "D")
    assert record["rationale"].splitlines()[::2] == ["He's smoking while riding.", "The man is smoking."]
    assert record["images"][0]["path"] == str(tmp_path / "coco/val2017/000000461751.jpg")
    with pytest.raises(ValueError, match="no row of A-OKVQA: left out 3 without an answer"):
        load_source("aokvqa", samples / "aokvqa/aokvqa_v1p0_test.json")

    rows = [row | {"image": image_cell()} for row in read_json(samples / "aokvqa/aokvqa_v1p0_val.json")]
    write_shard(tmp_path / "data", "train", rows[:4])
    write_shard(tmp_path / "data", "validation", rows[4:])
    as_on_the_hub = load_source("aokvqa", tmp_path)
    assert as_on_the_hub.remove_columns("images").to_list() == dataset.remove_columns("images").to_list()
    assert as_on_the_hub[0]["images"][0]["bytes"] == png()


def test_gpt_vqa_counts_what_its_authors_leave_out(samples, tmp_path, caplog):
    phone, boat = read_json(samples / "gpt_vqa/gptvqa_train_data.json")
    faults = [{"choices": ["a", ""]}, {"image_id": "12"}, {"rationales": ["The description says so."]}]
    write_json(tmp_path / "DataEngine_round1_data.json", [phone, *(phone | fault for fault in faults)])
    write_json(tmp_path / "DataEngine_round2_data.json", [boat | {"rationales": boat["rationales"][0]}])
    (first, second), excluded = load_counting("gpt_vqa", tmp_path)
    assert list(excluded.values()) == [1, 1, 1]
    assert "GPT-VQA: kept 2 rows, and left out 1 with an empty choice, 1 whose" in caplog.text
    assert (first["question"], first["choices"], first["answer"]) == (phone["question"], phone["choices"], "D")
    assert first["rationale"].startswith("By observing the image")
    assert first["images"][0]["path"] == str(tmp_path / "train2017/000000407348.jpg")
    assert second["rationale"].startswith("Looking at the image")


def test_vcr(samples, tmp_path):
    row = with_vcr_rationales(read_json(samples / "gd_vcr/val.jsonl")[0])
    write_json(tmp_path / "train.jsonl", [row])
    write_vcr_media(tmp_path / "vcr1images", row)
    [record] = load_source("vcr", tmp_path)
    assert record["question"] == "What is person3 [0.1, 0.2, 0.3, 0.4] doing?"
    assert (record["choices"][3:], record["answer"]) == (["person3 is assigning task to person2."], "D")
    assert record["rationale"] == "person1 [0.1, 0.2, 0.3, 0.4] doesn't sit (yet)."


@pytest.mark.parametrize("as_parquet", [False, True])
def test_geo170k(samples, tmp_path, as_parquet):
    image = {"image": "geoqa_plus/10756.png"}
    rows = [
        {"conversations": read_json(samples / "geo170k/turns_quoted.json"), **image},
        chat("<image>\nFirst reason.\nQuestion: Find x.", "Twice 2 is 4.\nAnswer:4", **image),
        chat("<image>\nFind x.\nChoices:\nA: 1\nB: 2", "It is 3.\nAnswer:C", **image),
    ]
    write_json(tmp_path / "qa_tuning.json", rows)
    if as_parquet:
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / "qa_tuning.parquet")
        (tmp_path / "qa_tuning.json").unlink()
    (real, open_question), excluded = load_counting("geo170k", tmp_path)
    assert real["question"].startswith("In triangle ABC") and real["question"].endswith("value of (AP/AQ)?")
    assert (real["choices"], real["answer"]) == ([r"\frac{3}{2}", r"\frac{3}{5}", r"\frac{4}{9}", r"\frac{9}{25}"], "B")
    assert real["rationale"].startswith("Since DE") and real["rationale"].endswith("B is the correct answer.")
    assert real["images"][0]["path"] == str(tmp_path / "geoqa_plus/10756.png")
    assert (open_question["question"], open_question["answer"]) == ("Find x.", "4")
    assert open_question["instruction"].endswith("a short answer.")
    assert sum(excluded.values()) == 1


def test_scienceqa_never_trains_on_its_test_rows(samples):
    [record], excluded = load_counting("scienceqa", samples / "scienceqa")
    assert excluded == {"of other splits": 5, "without an image": 2}
    problem = read_json(samples / "scienceqa/problems.json")["7"]
    assert (record["question"], record["context"]) == (problem["question"], problem["hint"])
    assert (record["choices"], record["answer"]) == (["discus", "armored catfish"], "B")
    assert record["rationale"] == f"{problem['lecture']}\n{problem['solution']}"


@pytest.fixture
def tabmwp(samples):
    return load_source("tabmwp", samples / "tabmwp/problems_dev.json")


def test_tabmwp(samples, tabmwp):
    check_examples(tabmwp)
    assert {name: record["answer"] for name, record in by_id(tabmwp).items()} == {
        "33": "B",
        "390": "A",
        "880": "B",
        "1086": "B",
    }
    problem = read_json(samples / "tabmwp/problems_dev.json")["33"]
    assert [tabmwp[0][field] for field in ("question", "choices", "rationale")] == [
        problem[column] for column in ("question", "choices", "solution")
    ]


def test_a_reply_ends_as_its_instruction_asks(tabmwp):
    record = to_record(tabmwp[0], 0)
    request, reply = (message["content"][-1]["text"] for message in to_training_messages(record, Prompts()))
    assert request.endswith("one step at a time, then end with 'Answer:' and the right option's letter.")
    assert reply == f"{record['rationale']}\nAnswer: B"
    assert vilamr.extract_choice(reply, record["choices"]) == "B"


def test_sharegpt4v_is_kept_word_for_word(tmp_path):
    rows = [
        chat(request, "A cat.", id="9", image="coco/9.jpg") for request in ("<image>\nTell me.", "Tell me.\n<image>")
    ]
    dataset = load_source("sharegpt4v", write_json(tmp_path / "captions.json", rows))
    assert list(dataset["id"]) == ["0", "1"]
    for record in dataset:
        assert (record["question"], record["instruction"], record["answer"]) == ("Tell me.", "", "A cat.")
        assert record["images"][0]["path"] == str(tmp_path / "coco/9.jpg")


@pytest.mark.parametrize("name", ["gd_vcr", "geoqa", "mm_bench"])
def test_mcot_instruct_takes_the_released_models_chats_apart(shared_data, tmp_path, name):
    folder = shared_data / "released-predictions" / name
    with gzip.open(folder / "questions.json.gz") as questions, gzip.open(folder / "predictions.jsonl.gz") as replies:
        pairs = list(zip(json.load(questions), map(json.loads, replies), strict=True))[:100]
    rows = [chat(reply["prompt"], reply["response"], image=question["img_dir"]) for question, reply in pairs]
    dataset = load_source("mcot_instruct", write_json(tmp_path / "mcot.json", [*rows, chat("Hello?", "Hello.")]))
    for record, (question, reply) in zip(dataset, pairs, strict=False):
        assert (record["context"], record["question"]) == (question["context"], question["question"].strip())
        assert record["choices"] == [choice.strip() for choice in question["choice"]]
        assert reply["response"].startswith(record["rationale"]) and "###" not in record["rationale"]
        assert reply["response"].endswith(f"ANSWER: {record['answer']}")
    assert (dataset[-1]["question"], dataset[-1]["answer"], dataset[-1]["images"]) == ("Hello?", "Hello.", [])


def test_mixing_keeps_records_whole_and_ids_apart():
    def numbers(source):
        rows = [{"id": n, "question": f"{n}?", "source": source, "tags": {"odd": n % 2}} for n in range(20)]
        return vilamr.load_examples(row | {"image": png()} for row in rows)

    def is_odd(record):
        return record["tags"]["odd"] == "1"

    one, two = numbers("one"), numbers("two")
    assert list(mix_sources([one, two])) == [row | {"id": f"{row['source']}/{row['id']}"} for row in (*one, *two)]
    mixed = mix_sources([one, two], where=is_odd, sizes={"one": 99, "two": 3})
    assert list(mixed["source"]) == ["one"] * 10 + ["two"] * 3
    assert all(map(is_odd, mixed))
    alone, reseeded = (list(mix_sources([two], where=is_odd, sizes={"two": 3}, seed=seed)["id"]) for seed in (0, 1))
    assert list(mixed["id"])[10:] == alone != reseeded
    with pytest.raises(ValueError, match="names 'three', but the sources are: one, two"):
        mix_sources([one, two], sizes={"three": 1})
    with pytest.raises(ValueError, match="No row is left"):
        mix_sources([one], where=lambda record: False)
