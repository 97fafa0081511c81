"""The rows are synthetic."""

import json

import pytest

import transformers_vilamr as vilamr
from tests import tiny
from tests.data.copies import write_json
from tests.evaluation.test_commands import run
from tests.generation.mock_endpoint import MockEndpoint, completion, images
from transformers_vilamr.errors import InputError


@pytest.fixture
def files(tmp_path):
    """Two files with one name and the same ids, each beside its own image."""
    for seed, (folder, answers) in enumerate({"tables": "333", "charts": "4"}.items()):
        rows = [{"image": "0.png", "question": "How many?", "answer": answer} for answer in answers]
        write_json(tmp_path / folder / "test.jsonl", rows)
        tiny.image(seed).save(tmp_path / folder / "0.png")
    return [tmp_path / "tables/test.jsonl", tmp_path / "charts/test.jsonl"]


def evaluate(*arguments):
    with MockEndpoint() as server:
        server.respond = lambda request: completion("3", prompt_tokens=10 + 50 * len(images(request)))
        options = ["--endpoint", server.url, "--model", "mock", "--strategy", "direct", "--json"]
        return json.loads(run("eval", *arguments, *options).stdout)


def test_several_files_are_scored_together_and_apart(files, tmp_path):
    scores = evaluate(*files, "--output", tmp_path / "run")
    assert (scores["total"], scores["accuracy"]) == (4, 75)
    by_file = {label: one["value"] for label, one in scores["breakdowns"]["data_file"].items()}
    assert by_file == {"tables/test.jsonl": 100, "charts/test.jsonl": 0}
    assert json.loads(run("score", *files, tmp_path / "run", "--json").stdout) == scores


def test_question_groups_of_two_files_stay_apart(tmp_path):
    rows = [{"question": "Q?", "answer": "a", "question_group": "1"}] * 2
    files = [write_json(tmp_path / name, rows) for name in ("a.jsonl", "b.jsonl")]
    replies = [{"id": f"{name}.jsonl/row-{number}", "text": name} for name in "ab" for number in (1, 2)]
    assert vilamr.score(files, replies).scores.figures["circular"].value == 50


def test_eval_names_the_file_that_is_at_fault(files, tmp_path):
    blind = write_json(tmp_path / "blind.jsonl", [{"question": "Q?", "answer": "3"}])
    broken = write_json(tmp_path / "broken.jsonl", [{"question": "Q?", "choices": ["a", "b"], "answer": "F"}])
    for other, message in {blind: "No row of 'blind", broken: r"broken.jsonl': Row 1", files[0]: "twice"}.items():
        with pytest.raises(InputError, match=message):
            evaluate(files[0], other, "--output", tmp_path / "run")


def test_check_goes_on_after_a_file_that_fails(files, tmp_path):
    assert run("check", *files, "--no-training").stdout.count("No problems.") == 2
    (files[1].parent / "0.png").unlink()
    with pytest.raises(InputError, match=r"2 of 3 files did not pass: '.*absent.jsonl', '.*charts/test.jsonl'"):
        run("check", tmp_path / "absent.jsonl", *files, "--no-training")
