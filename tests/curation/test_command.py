import json
import shutil

import pytest

from tests import tiny
from tests.curation.scripted import KEY, kept, rows, script
from tests.generation.mock_endpoint import MockEndpoint, completion
from tests.test_cli import run as vilamr_command


@pytest.fixture
def data(tmp_path):
    examples = rows()
    for index, row in enumerate(examples):
        row["images"][0].save(tmp_path / f"{row['id']}.png")
        row |= {"images": [f"{row['id']}.png"], "tags": {"level": "easy" if index < 4 else "hard"}}
    (path := tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, examples)))
    return path


@pytest.fixture
def command(server, out):
    options = ["--endpoint", server.url, "--model", "mock", "--output", out]
    return lambda *arguments: vilamr_command("curate", *arguments, *options)


@pytest.fixture
def tabmwp(tmp_path):
    """A synthetic copy."""
    (tmp_path / "tabmwp/tables").mkdir(parents=True)
    problem = {"choices": ["yes", "no"], "answer": "no", "solution": "Compare them.", "grade": 3}
    for name in "123":
        tiny.image(int(name) + 10).save(tmp_path / f"tabmwp/tables/{name}.png")
    problems = {name: problem | {"question": f"Table {name}?"} for name in "123"}
    (path := tmp_path / "tabmwp/problems_train.json").write_text(json.dumps(problems))
    return path


def test_curate_then_train(command, server, data, out, checkpoint, tmp_path):
    assert "at most" in command(data, "--dry-run") and not server.requests
    assert command(data).startswith("6 rows: 6 kept, 0 dropped, 0 failed.")
    moved = shutil.move(out, tmp_path / "moved")
    recipe = {"model_name_or_path": checkpoint, "dataset_name": str(moved), "output_dir": str(tmp_path / "model")}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"reasoning_ratios": [0.4, 0.6, 0.8]}))
    vilamr_command("train", tmp_path / "recipe.yaml")
    assert "3 rounds" in (tmp_path / "model/README.md").read_text()


def test_sources_are_mixed_filtered_and_checked_for_leaks(command, data, tabmwp, out, tmp_path):
    (test_set := tmp_path / "test.jsonl").write_text(data.read_text().splitlines()[0])
    filters = ["--where", "level!=Hard", "--where", "choices", "--size", "TabMWP=2", "--leak-check", test_set]
    assert "1  also in test.jsonl" in command(data, f"tabmwp={tabmwp}", *filters, "--step", "group")
    result = kept(out)
    assert list(result)[:3] == [f"mine.jsonl/q{index}" for index in (1, 2, 3)]
    assert [row["source"] for row in result.values()][3:] == ["tabmwp"] * 2
    assert "CC BY-NC-SA 4.0" in (out / "README.md").read_text()


def test_a_rule_from_a_file_needs_no_model(data, out, tmp_path):
    (rule := tmp_path / "rule.py").write_text(
        "def pool(row):\n    return 'reasoning' if row['tags']['level'] == 'hard' else 'understanding'"
    )
    vilamr_command("curate", data, "--output", out, "--step", "group", "--rule", f"{rule}:pool")
    assert [row["pool"] for row in kept(out).values()] == ["understanding"] * 4 + ["reasoning"] * 2


def test_another_describer_does_not_get_the_key(command, server, data):
    with MockEndpoint() as other:
        other.respond = script()
        command(data, "--describer-endpoint", other.url, "--describer-model", "eyes")
    assert {headers["Authorization"] for headers in other.headers} == {"Bearer none"}
    assert {headers["Authorization"] for headers in server.headers} == {f"Bearer {KEY}"}
    assert "describe" not in server.calls()


def test_a_describer_on_an_endpoint_of_its_own_takes_a_timeout(server, data, out):
    describer = ["--describer-endpoint", server.url, "--describer-model", "eyes", "--timeout", "30"]
    shown = vilamr_command("curate", data, "--output", out, "--step", "describe", "--limit", "1", *describer)
    assert shown.startswith("1 row of 6: 1 kept")


def test_a_run_that_keeps_nothing_is_an_error(command, server, data):
    server.respond = lambda request: completion("Hard to say.")
    with pytest.raises(ValueError, match="No row was kept"):
        command(data, "--step", "group")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--where", "levle=easy"], "No row meets"),
        (["--where", "levle!=easy"], "No row has"),
        (["--where", "=easy"], "not a condition"),
        (["--size", "mine"], "not a size"),
        (["--describer-api-key-variable", "KEY"], "needs --describer-endpoint"),
    ],
)
def test_mistakes(command, server, data, arguments, message):
    with pytest.raises(ValueError, match=message):
        command(data, *arguments)
    assert not server.requests


def test_a_set_to_check_against_is_not_replaced(command, data, out):
    command(data, "--step", "group")
    with pytest.raises(ValueError, match="its own input"):
        command(data, "--step", "group", "--leak-check", out)


def test_a_model_must_be_named(data, out):
    with pytest.raises(ValueError, match="needs a model for the step 'describe'"):
        vilamr_command("curate", data, "--output", out)
