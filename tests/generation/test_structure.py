"""Answers that follow a JSON schema, and records whose answer is an object."""

import json
from typing import Literal

import pydantic
import pytest
import torch

import transformers_vilamr as vilamr
from tests import tiny
from tests.serving.servers import ask, chat, image_part, serving
from transformers_vilamr.chat.messages import to_training_messages
from transformers_vilamr.chat.prompts import STRATEGIES
from transformers_vilamr.data.record import to_record
from transformers_vilamr.errors import InputError


class Shape(pydantic.BaseModel, extra="forbid"):
    answer: Literal["red", "green"]
    sides: int = pydantic.Field(ge=3, le=8)


ROWS = [{"images": [tiny.image(seed)], "question": "What is it?"} for seed in range(2)]
LIMITS = {"max_new_tokens": 40, "max_description_tokens": 5}


def saying(processor, text):
    """A logits processor that prefers this text and then the stop token, wherever a schema lets it."""
    script = [*processor.tokenizer.encode(text), processor.tokenizer.eos_token_id]

    def prefer(ids, scores):
        said = max(count for count in range(len(script)) if ids[0, ids.shape[1] - count :].tolist() == script[:count])
        return scores.index_fill(1, torch.tensor([script[said]]), 1e4)

    return [prefer]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_answer_follows_the_schema_and_the_description_and_reasoning_stay_free(assembled, strategy):
    free = vilamr.generate(*assembled, ROWS, strategy, **LIMITS)
    held = vilamr.generate(*assembled, ROWS, strategy, response_format=Shape, **LIMITS)
    for reply, unheld in zip(held, free, strict=True):
        assert Shape.model_validate_json(reply.text).model_dump() == json.loads(reply.answer)
        assert reply.description == unheld.description
        assert reply.thoughts == (unheld.text if reply.strategy.endswith("cot") else None)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"no_repeat_ngram_size": 30}, {"temperature": 2.0}], ids=str)
def test_beams_batches_of_the_plain_back_end_and_samples_follow_it_too(assembled, options):
    for reply in vilamr.generate(*assembled, ROWS, response_format=Shape.model_json_schema(), **options, **LIMITS):
        assert Shape.model_validate_json(reply.answer)


@pytest.mark.parametrize("sides", [4, 99])
def test_reasoning_that_ends_in_a_fitting_answer_needs_no_further_turn(assembled, sides):
    text = f'So.\nAnswer: {{"answer": "red", "sides": {sides}}}'
    options = {"response_format": Shape, "logits_processor": saying(assembled[1], text), "max_new_tokens": 60}
    [reply] = vilamr.generate(*assembled, ROWS[:1], "cot", **options)
    assert reply.thoughts == text and Shape.model_validate_json(reply.text)
    assert (reply.new_tokens == len(assembled[1].tokenizer.encode(text)) + 1) == (sides == 4)


def test_a_thinking_models_thoughts_stay_free(assembled):
    model, processor = assembled
    processor.tokenizer.add_tokens(["<think>"])
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    options = {"response_format": Shape, "logits_processor": saying(processor, "<think>Hm.</think>No JSON")}
    [reply] = vilamr.generate(model, processor, ROWS[:1], "direct", thinking=True, max_new_tokens=80, **options)
    assert reply.thoughts == "Hm." and Shape.model_validate_json(reply.text)


def test_an_answer_that_is_cut_off_is_none(assembled):
    [reply] = vilamr.generate(*assembled, ROWS[:1], "direct", response_format={"type": "json_object"}, max_new_tokens=1)
    assert (reply.answer, reply.finish_reason) == (None, "length")


@pytest.mark.parametrize(
    "response_format", ["json", {"type": "json_schema"}, {"type": "object", "properties": {"a": {"type": "colour"}}}]
)
def test_a_format_that_cannot_be_enforced_is_refused(assembled, response_format):
    with pytest.raises(InputError, match="`response_format`"):
        vilamr.generate(*assembled, ROWS, response_format=response_format)


def test_the_server_and_an_endpoint_give_the_same_structured_answers(assembled, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    [local] = vilamr.generate(*assembled, ROWS[:1], "cod+cot", response_format=Shape, **LIMITS)
    messages = chat("What is it?", image_part())
    fields = {"strategy": "cod+cot", "max_tokens": 40, "max_description_tokens": 5}
    with serving(*assembled) as server:
        parse = server.client.chat.completions.parse
        message = parse(model="tiny", messages=messages, response_format=Shape, extra_body=fields).choices[0].message
        streamed = ask(server, messages, True, response_format=Shape.model_json_schema(), **fields)
        endpoint = vilamr.Endpoint(server.url, "tiny")
        [remote] = vilamr.generate(endpoint, None, ROWS[:1], "cod+cot", response_format=Shape, **LIMITS)
    assert message.parsed == Shape.model_validate_json(local.text) and message.reasoning_content == local.thoughts
    assert streamed.content == remote.text == local.text


def test_an_object_is_trained_as_its_json():
    record = to_record({"question": "What?", "rationale": "So.", "answer": {"name": "猫", "legs": [4]}}, 0)
    [part] = to_training_messages(record, vilamr.Prompts())[-1]["content"]
    assert part["text"] == 'So.\nAnswer: {"name": "猫", "legs": [4]}'
    with pytest.raises(InputError, match="JSON cannot hold"):
        to_record({"question": "What?", "answer": {"legs": float("nan")}}, 0)


def test_an_object_is_scored_by_its_values(tmp_path):
    scores = {
        '{"box":{"n":1.0},"answer":"Red."}': 1,
        'Not {"n": 2}.\nAnswer: {"answer": "red", "box": {"n": 1}}': 1,
        '```json\n{\n  "answer": "red",\n  "box": {"n": 1}\n}\n```': 1,
        '{"answer": "red", "box": {"n": true}}': 0,
        '{"answer": "red", "box": {"n": 1}, "more": 1}': 0,
        '{"outer": {"answer": "red", "box": {"n": 1}}': 0,
        "red": 0,
    }
    row = {"question": "What?", "answer": {"answer": "red", "box": {"n": 1}}}
    (data := tmp_path / "test.jsonl").write_text("".join(json.dumps(row | {"id": id}) + "\n" for id in range(7)))
    run = vilamr.score(data, [{"id": id, "text": text} for id, text in enumerate(scores)])
    assert [row.score for row in run.rows] == list(scores.values()) and run.scores.unparsed == 2
