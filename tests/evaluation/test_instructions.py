"""How `evaluate` closes an open question when nobody says."""

import pytest

import transformers_vilamr as vilamr
from tests import tiny
from tests.generation import mock_endpoint as mock
from transformers_vilamr.evaluation.task import SHORT_ANSWER

ROW = {"images": [tiny.image()], "question": "How many?", "answer": "3"}


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """Evaluates one row in one folder, and returns the questions that the model was asked."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with mock.MockEndpoint() as server:
        server.respond = lambda request: mock.completion("3")

        def evaluate(row=ROW, **options):
            server.requests.clear()
            endpoint = vilamr.Endpoint(server.url, "mock", verify_media=False)
            vilamr.evaluate(endpoint, None, [row], ["direct", "cod"], output_dir=tmp_path / "run", **options)
            return [text for text in map(mock.last_text, server.requests) if text.startswith("How many?")]

        yield evaluate


@pytest.mark.parametrize("metric", [None, "numeric:5%", "math"])
def test_a_metric_that_needs_a_short_answer_asks_for_one(asked, metric):
    assert asked(metric=metric) == [f"How many?\n{SHORT_ANSWER}"] * 2
    assert asked(metric="f1") == []


def test_rows_for_a_judge_are_asked_alike_under_every_strategy(asked):
    assert asked(ROW | {"tags": {"annotation": "Three knocks."}}) == ["How many?"] * 2


def test_a_run_resumes_with_the_wording_that_it_began_with(asked):
    assert asked(prompts=vilamr.Prompts()) == ["How many?", "How many?\nAnswer in one sentence."]
    assert asked() == []


def test_a_tuned_model_keeps_its_own_wording(assembled):
    model, processor = assembled
    vilamr.Prompts().store_in(processor)
    run = vilamr.evaluate(model, processor, [ROW], "direct", max_new_tokens=1)
    assert run.settings["prompts"]["direct_open"] == ""
