"""`vilamr eval`, `score` and `compare`, and the metric in training. The rows are synthetic."""

import json

import pytest
from typer.testing import CliRunner

from tests import tiny
from tests.generation.mock_endpoint import MockEndpoint, completion, images, last_text
from tests.training.runs import make_trainer
from transformers_vilamr.cli import app


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def data(tmp_path):
    rows = []
    for number in range(12):
        tiny.image(number).save(tmp_path / f"{number}.png")
        row = {"image": f"{number}.png", "question": "Is it whole?", "choices": ["yes", "no"], "answer": "B"}
        rows.append(row | {"tags": {"site": ["[/bold]", "\x1b[2J"][number % 2]}})
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "data.jsonl"


def test_eval_score_and_compare(data, tmp_path):
    seeing, blind = tmp_path / "seeing", tmp_path / "blind"
    with MockEndpoint() as server:
        server.respond = lambda request: completion(
            "AB"[len(images(request))], prompt_tokens=10 + 50 * len(images(request))
        )
        arguments = ["eval", data, "--endpoint", server.url, "--model", "mock", "--strategy", "direct", "--output"]
        shown = run(*arguments, seeing).stdout
        printed = json.loads(run(*arguments, blind, "--no-images", "--json").stdout)
    assert "100.00" in shown and "[/bold]" in shown and "\x1b[2J" not in shown
    assert (printed["accuracy"], printed["total"], printed["unparsed"]) == (0, 12, 0)
    rescored = run("score", data, seeing / "predictions.jsonl", "--json").stdout
    assert json.loads(rescored) == json.loads((seeing / "scores.json").read_text())

    assert "*+100.0" in run("compare", blind, seeing, "--report", tmp_path / "both.html").stdout
    [difference] = json.loads(run("compare", blind, seeing, "--json").stdout)["differences"]
    assert (difference["baseline"], difference["run"], difference["better"]) == ("blind", "seeing", 12)
    with pytest.raises(FileExistsError):
        run("compare", blind, seeing, "--report", tmp_path / "both.html")


def test_users_can_ask_for_short_answers(tmp_path):
    tiny.image().save(tmp_path / "0.png")
    (tmp_path / "open.csv").write_text("image,question,answer\n0.png,How many?,3\n")
    with MockEndpoint() as server:
        server.respond = lambda request: completion(
            "The answer is 3." if last_text(request) == "How many?\nJust the number." else "I see 3 of them.",
            prompt_tokens=10 + 50 * len(images(request)),
        )
        arguments = [
            "--endpoint",
            server.url,
            "--model",
            "mock",
            "--output",
            tmp_path / "run",
            "--json",
            "--keep-going",
        ]
        printed = run("eval", tmp_path / "open.csv", *arguments, "--open-instruction", "Just the number.").stdout
        unasked = run("eval", tmp_path / "open.csv", *arguments[:4], "--output", tmp_path / "wordy")
    assert json.loads(printed)["accuracy"] == 100
    assert "In 1 wrong answer, the right one" in unasked.stderr


def test_the_data_is_checked_before_the_model_loads(data, tmp_path):
    (tmp_path / "3.png").write_bytes(b"")
    with pytest.raises(ValueError, match=r"3\.png"):
        run("eval", data, "--model", tmp_path / "no-such-model", "--output", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_default_key_does_not_go_to_two_servers(data, tmp_path, monkeypatch):
    monkeypatch.setenv("VILAMR_API_KEY", "sk-secret")
    with MockEndpoint() as server, MockEndpoint() as judge, pytest.raises(ValueError, match="two servers"):
        endpoints = ["--endpoint", server.url, "--model", "m", "--judge-endpoint", judge.url, "--judge-model", "j"]
        run("eval", data, *endpoints, "--output", tmp_path / "run")
    assert server.requests == judge.requests == []


def test_a_users_metric_picks_the_best_checkpoint(assembled, tmp_path):
    # It likes the second of three evaluations best, which neither the loss nor exact match would.
    (tmp_path / "mine.py").write_text(
        "from pathlib import Path\n"
        "def second(answer, reference):\n"
        "    return len(list(Path(__file__).parent.glob('**/checkpoint-*'))) == 1\n"
    )
    rows = [{"image": tiny.image(), "question": "What?", "answer": "red"}]
    steps = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    metric = {"eval_metric": f"{tmp_path / 'mine.py'}:second", "metric_for_best_model": "accuracy"}
    options = {"trainer_options": {"eval_dataset": rows}, "eval_max_new_tokens": 4}
    trainer = make_trainer(*assembled, tmp_path, rows, **options, **steps, **metric)
    trainer.train()
    assert [log["eval_accuracy"] for log in trainer.state.log_history if "eval_accuracy" in log] == [0, 1, 0]
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
