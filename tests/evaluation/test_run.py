"""`evaluate`, on tiny models and a mock endpoint. The rows are synthetic."""

import dataclasses
import json
import pickle
import shutil
from unittest import mock

import pytest
import torch
from filelock import FileLock
from peft import LoraConfig, get_peft_model

import transformers_vilamr as vilamr
from tests import tiny
from tests.generation.mock_endpoint import MockEndpoint, completion, failure, images, last_text
from tests.training.test_distributed import launch
from transformers_vilamr.building.named_model import load_pretrained
from transformers_vilamr.evaluation.api import evaluate, score
from transformers_vilamr.evaluation.judge.verdicts import Judge
from transformers_vilamr.evaluation.processes import Processes
from transformers_vilamr.evaluation.report.terminal import notes
from transformers_vilamr.evaluation.task import SHORT_ANSWER
from transformers_vilamr.generation.identity import model_settings
from transformers_vilamr.runs.journal import append_entry, read_journal

LIMITS = {"max_new_tokens": 5, "max_description_tokens": 6}


@pytest.fixture
def rows(tmp_path):
    """Three questions about each of three images, and one about none."""
    for number in range(3):
        tiny.image(number).save(tmp_path / f"{number}.png")
    return [
        {
            "id": f"q{number}",
            "images": [str(tmp_path / f"{number % 3}.png")] if number < 9 else [],
            "question": "What is" + " red" * number + "?",
            "answer": "red",
        }
        for number in range(10)
    ]


@pytest.fixture
def server():
    with MockEndpoint() as mock:
        mock.endpoint = vilamr.Endpoint(mock.url, "mock", verify_media=False, max_retries=0, concurrency=1)
        yield mock


def outcome(run):
    """What does not depend on timing or on rounding."""
    return [dataclasses.replace(row.prediction, seconds=None, confidence=None) for row in run.rows]


def saved_ids(path):
    return [entry["id"] for entry in read_journal(path)]


def test_replies_are_those_of_generate_and_score_agrees(assembled, rows, tmp_path):
    prompts = vilamr.Prompts(direct_open=SHORT_ANSWER, described_open=SHORT_ANSWER)
    replies = vilamr.generate(*assembled, rows, "cod", prompts=prompts, **LIMITS)
    rows[:4] = [row | {"answer": reply.answer} for row, reply in zip(rows[:4], replies, strict=False)]
    run = evaluate(*assembled, rows, "cod", output_dir=tmp_path / "run", **LIMITS)
    assert [(row.prediction.text, row.prediction.description, row.answer) for row in run.rows] == [
        (reply.text, reply.description, reply.answer) for reply in replies
    ]
    assert json.loads((tmp_path / "run/scores.json").read_text())["accuracy"] == 40
    assert score(rows, tmp_path / "run").scores == run.scores
    assert (run.settings["strategy"], run.settings["max_new_tokens"], run.settings["dtype"]) == ("cod", 5, "float32")
    assert (tmp_path / "run/report.html").is_file()


@pytest.mark.parametrize(("strategy", "options"), [("direct", {}), ("auto", {}), ("cod", {"temperature": 1.0})])
def test_a_full_disk_in_mid_line_loses_only_that_line(assembled, rows, tmp_path, monkeypatch, strategy, options):
    unbroken = evaluate(*assembled, rows, strategy, **LIMITS, **options)
    path = tmp_path / "run/predictions.jsonl"

    def fill_disk(journal, entry):
        append_entry(journal, entry)
        if len(saved_ids(path)) == 3:
            path.write_bytes(path.read_bytes()[:-20])
            raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("transformers_vilamr.evaluation.run.append_entry", fill_disk)
        evaluate(*assembled, rows, strategy, output_dir=path.parent, **LIMITS, **options)
    kept = list(read_journal(path))
    resumed = evaluate(*assembled, rows, strategy, output_dir=path.parent, batch_size=2, **LIMITS, **options)
    assert outcome(resumed) == outcome(unbroken)
    assert len(kept) == 2 and all(entry in list(read_journal(path)) for entry in kept)
    assert saved_ids(path) == [row["id"] for row in rows]


def test_results_from_other_settings_or_data_are_refused(assembled, rows, tmp_path):
    def run(data=rows, **changes):
        return evaluate(*assembled, data, **{"strategy": "direct", "output_dir": tmp_path / "run", **LIMITS, **changes})

    first = run()
    for changes, cause in [
        ({"strategy": "cot"}, "`strategy` 'direct', not 'cot'"),
        ({"max_new_tokens": 9}, "`max_new_tokens` 5, not 9"),
        ({"temperature": 0.5}, "generation_options"),
        ({"prompts": vilamr.Prompts(direct_open="Be brief.")}, "its prompts"),
        ({"without_media": True}, "without_media"),
        ({"data": [rows[0] | {"question": "Why?"}, *rows[1:]]}, "its data"),
        ({"strategy": ["direct", "cot"]}, "something other than this run"),
        ({"output_dir": tmp_path}, "something other than this run"),
    ]:
        with pytest.raises((ValueError, OSError), match=cause):
            run(**changes)
    with FileLock(tmp_path / "run/_lock"), pytest.raises(OSError, match="Another run"):
        run()

    corrected = run([row | {"answer": scored.answer} for row, scored in zip(rows, first.rows, strict=True)])
    assert corrected.scores.accuracy == 100
    assert [row.prediction for row in corrected.rows] == [row.prediction for row in first.rows]
    tiny.image(7).save(rows[0]["images"][0])
    with pytest.raises(ValueError, match="its data"):
        run()


def test_another_adapter_at_the_same_path_is_refused_but_a_moved_one_is_not(checkpoint, rows, tmp_path):
    def save_adapter(seed, alpha):
        base, _ = load_pretrained(checkpoint)
        torch.manual_seed(seed)
        get_peft_model(base, LoraConfig(init_lora_weights=False, lora_alpha=alpha)).save_pretrained(tmp_path / "lora")

    def run(adapter):
        return evaluate(*load_pretrained(adapter), rows[:2], "direct", output_dir=tmp_path / "run", **LIMITS)

    save_adapter(seed=0, alpha=8)
    assert run(tmp_path / "lora").rows == run(shutil.copytree(tmp_path / "lora", tmp_path / "moved")).rows
    for seed, alpha in [(1, 8), (0, 16)]:
        save_adapter(seed, alpha)
        with pytest.raises(ValueError, match="its weights"):
            run(tmp_path / "lora")


def test_a_model_that_is_built_anew_can_resume(parts, grafted):
    again = vilamr.graft(parts.smolvlm, parts.conv_tower, dtype=torch.float32)
    assert model_settings(*again) == model_settings(*grafted)


@pytest.mark.parametrize("family", tiny.STOCK_MODELS)
def test_other_models_resume_after_a_reload(stock_models, family, rows, tmp_path):
    options = {"output_dir": tmp_path / "run", "without_media": family == "qwen2_audio", **LIMITS}
    first, second = (evaluate(*load_pretrained(stock_models(family)), rows[:2], "cod", **options) for _ in range(2))
    assert first.rows == second.rows


def test_strategies_are_compared_and_can_be_added(server, rows, tmp_path):
    server.respond = lambda request: completion("Answer: red" if "step by step" in last_text(request) else "blue")
    comparison = evaluate(server.endpoint, None, rows, ["direct", "cot"], output_dir=tmp_path / "run")
    assert [(run.name, run.scores.accuracy) for run in comparison.runs] == [("direct", 0), ("cot", 100)]
    saved = json.loads((tmp_path / "run/comparison.json").read_text())
    assert saved["differences"][0]["figures"]["accuracy"]["value"] == 100
    with pytest.raises(ValueError, match="a folder for each strategy"):
        score(rows, tmp_path / "run")
    server.requests.clear()
    evaluate(server.endpoint, None, rows, ["direct", "cod"], output_dir=tmp_path / "run")
    assert len(server.requests) == 3 + 10
    with pytest.raises(ValueError, match="`endpoint_model` 'mock', not 'other'"):
        evaluate(dataclasses.replace(server.endpoint, model="other"), None, rows, "auto", output_dir=tmp_path / "run")


def test_without_media_no_image_is_sent_or_needed(server, rows):
    rows = [row | {"images": ["absent.png"], "description": "A secret."} for row in rows]
    run = evaluate(server.endpoint, None, rows, "cod", without_media=True)
    assert run.scores.paths == {"direct": 10}
    assert not any(images(request) or "secret" in str(request) for request in server.requests)


def test_a_refused_row_is_counted_and_retried_and_no_key_is_saved(server, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("VILAMR_API_KEY", "sk-secret-1")
    endpoint = dataclasses.replace(server.endpoint, extra_body={"token": "sk-secret-2"})
    refusal = failure(400, "Filtered for sk-secret-1.", code="content_filter")
    server.respond = lambda request: refusal if "What is red?" in last_text(request) else completion("red")
    with pytest.raises(ValueError, match="api_key"):
        evaluate(endpoint, None, rows, "direct", output_dir=tmp_path / "run", api_key="sk-secret-3")
    scores = evaluate(endpoint, None, rows, "direct", output_dir=tmp_path / "run").scores
    assert (scores.accuracy, scores.failed, scores.unparsed) == (90, 1, 1)
    assert not any(b"sk-secret" in path.read_bytes() for path in (tmp_path / "run").iterdir())
    server.respond, server.requests = lambda request: completion("red"), []
    assert evaluate(endpoint, None, rows, "direct", output_dir=tmp_path / "run").scores.accuracy == 100
    assert len(server.requests) == 1


def test_rows_that_are_too_long_stop_the_run_or_count_as_wrong(assembled, rows, tmp_path):
    fitting = evaluate(*assembled, rows[1:-1], "cod", **LIMITS)
    for row in (rows[0], rows[-1]):
        row["question"] = "What is" + " red" * 1024
    options = {"output_dir": tmp_path / "run", **LIMITS}
    with pytest.raises(ValueError, match=r"^Row id 'q0': its prompt takes.* set --keep-going"):
        evaluate(*assembled, rows, "cod", **options)
    for _ in range(2):
        run = evaluate(*assembled, rows, "cod", keep_going=True, **options)
        assert (run.scores.total, run.scores.failed, outcome(run)[1:-1]) == (10, 2, outcome(fitting))
        assert run.rows[-1].score == 0 and "id 'q9': its prompt takes" in run.rows[-1].prediction.error
    with pytest.raises(ValueError, match="its prompt takes"):
        evaluate(*assembled, rows[:1], "cod", keep_going=True, **LIMITS)


@pytest.mark.parametrize(
    ("source", "closing"),
    [("realworldqa", "one word or number."), ("mmmu", "short phrase."), ("air_bench", "What is?")],
)
def test_a_benchmark_closes_its_open_questions_alike_under_direct_and_cod(server, rows, source, closing):
    data = [rows[0] | {"source": source, "tags": {"annotation": "A dog barks."}}]
    evaluate(server.endpoint, None, data, ["direct", "cod", "cot"])
    direct, _, described, reasoned = map(last_text, server.requests)
    assert direct == described and direct.endswith(closing)
    assert reasoned == f"What is?\n{vilamr.Prompts().reason_open}"


def test_a_start_that_failed_does_not_bind_the_folder(server, rows, tmp_path):
    server.respond = lambda request: failure(404, "No such model.")
    with pytest.raises(vilamr.EndpointFatalError):
        evaluate(dataclasses.replace(server.endpoint, model="typo"), None, rows, output_dir=tmp_path / "run")
    server.respond = lambda request: completion("red")
    assert evaluate(server.endpoint, None, rows, output_dir=tmp_path / "run").settings["model"] == "mock"


def test_a_limit_takes_whole_questions(server, rows):
    rows = [row | {"tags": {"question_group": number % 5}} for number, row in enumerate(rows)]
    scores = evaluate(server.endpoint, None, rows, "direct", limit=2).scores
    assert (scores.total, scores.figures["circular"].total) == (4, 2)


def test_a_judge_can_come_after_the_run(server, tmp_path):
    tags = {"annotation": "A dog barks.", "category": "Sound"}
    rows = [{"question": f"What is {name}?", "answer": "A dog.", "source": "air_bench", "tags": tags} for name in "xy"]
    assert evaluate(server.endpoint, None, rows, output_dir=tmp_path / "run").scores.figures == {}
    server.requests.clear()
    server.respond = lambda request: completion("8 4" if '"answer_1": "A dog."' in last_text(request) else "4 8")
    run = evaluate(server.endpoint, None, rows, output_dir=tmp_path / "run", judge=Judge(server.endpoint))
    assert (run.scores.accuracy, run.scores.figures["mark"].value, len(server.requests)) == (None, 40, 4)
    assert json.loads((tmp_path / "run/scores.json").read_text())["judgement"]["overall"]["ratio"] == 50


def test_shares_are_even_and_keep_groups_whole():
    groups, processes, shares = [[0, 3, 6], [1, 4], [2], [5], [7, 8]], Processes(), []
    for processes.rank in range(3):
        processes.count = 3
        shares.append(processes.share_of(groups))
    assert shares == [[0, 3, 6], [1, 2, 4], [5, 7, 8]]


@pytest.mark.parametrize(
    ("error", "kind"), [(vilamr.EndpointFatalError("No credit."), None), (KeyError(lambda: "No credit."), RuntimeError)]
)
def test_any_failure_of_the_first_process_stops_the_others(monkeypatch, error, kind):
    sent, processes = [], Processes()
    processes.count, processes._group = 2, None

    def broadcast(objects, src, group):
        if processes.rank == src:
            sent.append(pickle.dumps(objects))
        else:
            objects[:] = pickle.loads(sent.pop())

    monkeypatch.setattr(torch.distributed, "barrier", lambda group: None)
    monkeypatch.setattr(torch.distributed, "broadcast_object_list", broadcast)
    for processes.rank, expected in enumerate([type(error), kind or type(error)]):
        with pytest.raises(expected):
            processes.on_main(mock.Mock(side_effect=error))


def test_cut_off_descriptions_are_counted(server, rows, tmp_path):
    server.respond = lambda request: completion("red", "length" if "Describe" in last_text(request) else "stop")
    run = evaluate(server.endpoint, None, rows, "cod", output_dir=tmp_path / "run")
    assert (run.scores.cut_off, run.scores.cut_off_descriptions) == (0, 9)
    assert "Descriptions that were cut off: 9. Raise --max-description-tokens" in notes(run)[0]
    assert "<dt>Description cut off</dt><dd>9</dd>" in (tmp_path / "run/report.html").read_text()


def test_two_processes_resume_the_work_of_three_and_equal_one(checkpoint, rows, tmp_path):
    data, folder = tmp_path / "data.jsonl", tmp_path / "run"
    data.write_text("\n".join(map(json.dumps, rows)))
    alone = evaluate(*load_pretrained(checkpoint, dtype="float32"), data, "cod", output_dir=folder, **LIMITS)
    lines = (folder / "predictions.jsonl").read_text().split("\n")
    (folder / "predictions.jsonl").write_text(f"{lines[0]}\n{lines[1][:30]}")
    (folder / "predictions.2.jsonl").write_text(f"{lines[4]}\n{lines[5][:30]}")

    arguments = ["eval", data, "--model", checkpoint, "--output", folder, "--strategy", "cod", "--dtype", "float32"]
    launch("ddp.yaml", "transformers_vilamr.cli", *arguments, "--max-new-tokens", 5, "--max-description-tokens", 6)
    # A row that two processes had answered would be refused as a duplicate.
    assert outcome(score(data, folder / "predictions.jsonl")) == outcome(alone)
    assert [path.name for path in folder.glob("predictions*")] == ["predictions.jsonl"]
    assert json.loads((folder / "run.json").read_text())["processes"] == 2
    assert {lines[0], lines[4]} < set((folder / "predictions.jsonl").read_text().split("\n"))


def test_an_image_is_opened_to_check_it_to_decode_it_and_for_its_thumbnail(assembled, rows, tmp_path, monkeypatch):
    opened, real_open = [], open
    monkeypatch.setattr(
        "builtins.open", lambda path, *args, **kwargs: opened.append(path) or real_open(path, *args, **kwargs)
    )
    evaluate(*assembled, rows[:3], output_dir=tmp_path / "run", strategy="cod", **LIMITS)
    assert {opened.count(row["images"][0]) for row in rows[:3]} <= {2, 3}  # Thumbnails have a time budget.


def test_an_image_that_changes_during_a_run_gets_no_reply_under_its_old_digest(assembled, rows, tmp_path):
    def overwrite(*_):
        tiny.image(7).save(tmp_path / "2.png")

    with assembled[0].register_forward_hook(overwrite), pytest.raises(ValueError, match=r"id 'q2'.*has changed"):
        evaluate(*assembled, rows[:3], output_dir=tmp_path / "run", strategy="direct", batch_size=1, **LIMITS)
    tiny.image(2).save(tmp_path / "2.png")
    resumed, fresh = (
        evaluate(*assembled, rows[:3], output_dir=tmp_path / name, strategy="direct", **LIMITS)
        for name in ("run", "fresh")
    )
    assert [row.prediction.text for row in resumed.rows] == [row.prediction.text for row in fresh.rows]
