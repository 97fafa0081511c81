"""The installed command, which imports torch and registers the Auto classes only when it needs them."""

import json
import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests import tiny
from tests.curation.scripted import rows, script
from tests.generation.mock_endpoint import MockEndpoint
from tests.test_cli import run as run_in_this_process

METRIC = """
import transformers_vilamr
from transformers import AutoConfig

def is_vilamr(answer, reference):
    return AutoConfig.for_model("vilamr").model_type == "vilamr"
"""


def run(*arguments, **variables):
    command = [Path(sysconfig.get_path("scripts"), "vilamr"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, check=False)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for row in (questions := rows()):
        row["images"][0].save(f"{row['id']}.png")
        row["images"] = [f"{row['id']}.png"]
    Path("quiz.jsonl").write_text("\n".join(map(json.dumps, questions)))
    Path("replies.jsonl").write_text("\n".join(json.dumps({"id": row["id"], "text": "A"}) for row in questions))


def test_commands_without_a_model_import_no_torch_and_print_the_same():
    with MockEndpoint() as server:
        server.respond = script()
        for command in [
            "split quiz.jsonl --size train=2 --size test=1 --output {}/splits",
            "score quiz.jsonl replies.jsonl --json --output {}/run",
            "compare {0}/run {0}/run --json",
            f"curate quiz.jsonl --endpoint {server.url} --model mock --output {{}}/curated",
        ]:
            result = run(*command.format("installed").split(), PYTHONPROFILEIMPORTTIME="1")
            assert result.stdout.replace("installed", "here") == run_in_this_process(*command.format("here").split())
            imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
            assert "typer" in imported and "torch" not in imported, command


def test_a_command_that_loads_a_model_registers_it(checkpoint):
    tiny.image().save("photo.png")
    arguments = ["ask", "photo.png", "Why?", "--model", checkpoint, "--strategy", "direct", "--max-new-tokens", 4]
    assert run(*arguments).stdout == run_in_this_process(*arguments)


def test_a_users_function_finds_the_auto_classes_registered():
    Path("metric.py").write_text(METRIC)
    Path("open.jsonl").write_text(json.dumps({"id": "q0", "question": "Why?", "answer": "So."}))
    result = run("score", "open.jsonl", "replies.jsonl", "--ignore-extra", "--metric", "metric.py:is_vilamr", "--json")
    assert json.loads(result.stdout)["accuracy"] == 100


def test_a_mistake_is_one_line_without_a_traceback():
    result = run("ask", "missing.jpg", "Why?")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "Error: 'missing.jpg' does not exist, or is not a file.\n"
