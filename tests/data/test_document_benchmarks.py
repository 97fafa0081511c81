"""From each layout to a score. TabMWP's rows are real; the others are synthetic, in their publishers' layouts."""

import pytest

import transformers_vilamr as vilamr
from tests.data.copies import by_id, image_cell, png, read_json, write_json, write_shard
from tests.generation.mock_endpoint import MockEndpoint, completion, images, last_text
from transformers_vilamr.chat.messages import to_training_messages
from transformers_vilamr.chat.prompts import Prompts
from transformers_vilamr.data.benchmarks import load_benchmark
from transformers_vilamr.data.record import to_record
from transformers_vilamr.data.sources import load_source
from transformers_vilamr.errors import InputError


def write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(png())


def evaluate(name, source, reply):
    """The run, and the prompts that the model got."""
    prompts = set()

    def respond(request):
        prompts.add(last_text(request))
        return completion(reply, prompt_tokens=10 + 50 * len(images(request)))

    with MockEndpoint() as server:
        server.respond = respond
        return vilamr.evaluate(vilamr.Endpoint(server.url, "mock"), None, name, "direct", source=source), prompts


def test_tabmwp_hides_the_tables_text_and_scores_every_published_answer_as_right(shared_data):
    dataset = load_benchmark("tabmwp", shared_data / "tabmwp")
    problems = read_json(shared_data / "tabmwp/problems_test1k.json")
    assert list(dataset["id"]) == list(problems)
    for record in dataset:
        unit = problems[record["id"]]["unit"]
        assert record["question"].endswith(f" (Unit: {unit})") == bool(unit)
        assert record["description"] is record["rationale"] is None
    replies = [{"id": name, "text": f"Answer: {problem['answer']}"} for name, problem in problems.items()]
    scores = vilamr.score(dataset, replies).scores
    assert (scores.accuracy, scores.metric) == (100, "tabmwp")
    assert scores.breakdowns["question_type"].keys() == {"free_text", "multi_choice"}


def test_tabmwp_trains_on_open_questions_and_on_its_tables_text_if_asked(samples):
    problems = read_json(path := samples / "tabmwp/problems_dev.json")
    records = by_id(load_source("tabmwp", path, open_questions=True, descriptions=True))
    assert records.keys() == problems.keys()
    for name, problem in problems.items():
        messages = to_training_messages(to_record(records[name], 0), Prompts())
        _, description, _, reply = (message["content"][-1]["text"] for message in messages)
        assert description.startswith(problem["table_title"] or "") and description.endswith(problem["table"])
        assert problem["choices"] or reply == f"{problem['solution']}\nAnswer: {problem['answer']}"
    assert set(load_source("tabmwp", path, open_questions=True)["description"]) == {None}
    with pytest.raises(InputError, match="are for TabMWP"):
        load_source("aokvqa", path, descriptions=True)


@pytest.mark.parametrize("is_from_hub", [True, False])
def test_chartqa(tmp_path, is_from_hub):
    answers = {"human": "100", "augmented": "110"}
    if is_from_hub:
        row = {"question": "How many?", "image": image_cell()}
        write_shard(tmp_path / "data", "test", [row | {"type": f"{k}_test", "answer": v} for k, v in answers.items()])
    else:
        write_image((folder := tmp_path / "ChartQA Dataset/test") / "png/1.png")
        for part, answer in answers.items():
            write_json(folder / f"test_{part}.json", [{"imgname": "1.png", "query": "How many?", "label": answer}])
    run, prompts = evaluate("ChartQA", tmp_path, "104")
    assert "How many?\nAnswer the question with a single word." in prompts
    assert {part: one.value for part, one in run.scores.breakdowns["category"].items()} == {
        "human": 100,
        "augmented": 0,
    }


@pytest.mark.parametrize("layout", ["hub", "val/documents", "flat"])
def test_docvqa(tmp_path, layout):
    row = {"questionId": 7, "question": "Where?", "answers": ["Paris, France", "Paris"], "question_types": ["form"]}
    if layout == "hub":
        write_shard(tmp_path / "DocVQA", "validation", [row | {"image": image_cell()}])
    else:
        name = "val_v1.0_withQT.json" if layout == "flat" else "val/val_v1.0.json"
        write_json(tmp_path / name, {"dataset_name": "docvqa", "data": [row | {"image": "documents/a_1.png"}]})
        write_image(tmp_path / layout.removeprefix("flat") / "a_1.png")
    run, prompts = evaluate("docvqa", tmp_path, "pari")
    assert "Where?\nAnswer the question using a single word or phrase." in prompts
    assert (run.rows[0].id, run.scores.accuracy) == ("7", pytest.approx(80))


@pytest.mark.parametrize("is_from_hub", [True, False])
def test_textvqa(tmp_path, is_from_hub):
    row = {"question_id": 3, "image_id": "00ab", "question": "what brand?", "answers": ["acme"] * 2 + ["apex"] * 8}
    if is_from_hub:
        write_shard(tmp_path / "data", "validation", [row | {"image": image_cell()}])
    else:
        write_json(tmp_path / "TextVQA_0.5.1_val.json", {"dataset_type": "val", "data": [row]})
        write_image(tmp_path / "train_images/00ab.jpg")
    run, prompts = evaluate("textvqa", tmp_path, "Acme.")
    assert "What brand?\nAnswer the question using a single word or phrase." in prompts
    assert (run.rows[0].gold, run.scores.accuracy) == ("apex", pytest.approx(60))


def test_a_split_with_hidden_answers_is_refused(tmp_path):
    row = {"questionId": 7, "question": "Where?", "image": "a.png", "answers": None}
    with pytest.raises(InputError, match="row 1: it has no answers"):
        load_benchmark("docvqa", write_json(tmp_path / "test.jsonl", [row]))


@pytest.mark.parametrize("is_from_hub", [True, False])
def test_mathvista(tmp_path, is_from_hub):
    metadata = {"category": "general-vqa", "task": "t", "grade": "college", "language": "english", "skills": ["s"]}
    usual = {"question": "How far?", "image": "images/1.jpg", "choices": None, "unit": None, "precision": None}
    usual |= {"question_type": "free_form", "metadata": metadata}
    rows = [
        usual | {"pid": "1", "answer": "1.2", "answer_type": "float", "precision": 1.0, "unit": "m"},
        usual | {"pid": "2", "answer": "1.2", "answer_type": "float", "precision": 2.0},
        usual | {"pid": "3", "answer": "1", "answer_type": "integer"},
        usual | {"pid": "4", "answer": "7", "answer_type": "text", "choices": ["7", "1.24", "7"]},
    ]
    if is_from_hub:
        write_shard(tmp_path / "data", "testmini", [row | {"decoded_image": image_cell()} for row in rows])
    else:
        write_json(tmp_path / "data/testmini.json", {row["pid"]: row for row in rows})
        write_image(tmp_path / "data/images/1.jpg")
    run, prompts = evaluate("mathvista", tmp_path, "1.24")
    assert [row.score for row in run.rows] == [1, 0, 1, 0]
    [prompt] = [prompt for prompt in prompts if "one decimal place" in prompt]
    assert "at the end.\nQuestion: How far? (Unit: m)\n" in prompt
    repeated = vilamr.score("mathvista", [{"id": "4", "text": "C"}], source=tmp_path, missing="skip")
    assert repeated.scores.accuracy == 100
