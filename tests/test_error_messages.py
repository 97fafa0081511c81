"""What the commands say about users' files: one message for one cause, and nothing that a terminal would obey."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import transformers_vilamr as vilamr
from tests import tiny
from tests.generation.mock_endpoint import MockEndpoint
from transformers_vilamr import cli
from transformers_vilamr.errors import InputError, printable
from transformers_vilamr.training.recipes.run import run_recipe

CODES = "\x1b]0;title\x07\x9b2J\u202e"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pictures").mkdir()
    for number in range(4):
        tiny.image(number).save(f"pictures/{number}.png")


def table(header, row, count=4):
    Path("t.csv").write_text("\n".join([header, *(row.format(number) for number in range(count))]))
    return "t.csv"


def run(*arguments):
    """All that the user sees, with terminal codes kept as they would be on a terminal."""
    result = CliRunner().invoke(cli.app, list(map(str, arguments)), color=True)
    assert isinstance(result.exception, InputError | None), result.exception
    return result.output + str(result.exception or "")


@pytest.mark.parametrize(
    ("header", "row", "remedy"),
    [
        ("Bild,Frage,Antwort", "pictures/{}.png,Was?,So.", "--column question=NAME"),
        ("Bild,question,answer", "pictures/{}.png,Was?,So.", "--column images=bild"),
        ("image,question,Antwort", "pictures/{}.png,Was?,So.", "--column answer=NAME"),
        ("image,question,answer", "{}.png,Why?,So.", "--media-root"),
        ("image,question,answer", "photos/{}.png,Why?,So.", "--media-root"),
        ("image,question,A,B,C,D,answer", "pictures/0.png,Why?,a,b,c,d,{}", "--column answer_from_0=NAME"),
        ("image,question,answer", "http://127.0.0.1:1/{}.png,Why?,So.", "--allow-urls"),
    ],
)
def test_one_cause_gives_one_message_with_its_remedy(checkpoint, header, row, remedy):
    shown = run("check", table(header, row), "--model", checkpoint)
    assert shown.count(remedy) == 1
    assert "Row 2" not in shown and shown.count("rows 2-5") <= 1


def test_a_wrong_media_root_is_one_message_in_python_too_and_a_missing_file_is_still_named():
    with pytest.raises(InputError, match=r"^4 rows cannot be used\. Each of rows 2-5: [^:]*0\.png[^:]*media_root"):
        vilamr.check_examples(vilamr.load_examples(table("image,question", "{}.png,Why?")))
    shown = run("check", table("image,question", "{}.png,Why?", 7), "--media-root", "pictures", "--no-training")
    assert all(f"Row {number + 2}: " in shown and f"{number}.png" in shown for number in (4, 5, 6))


def test_a_file_without_any_media_needs_no_images(checkpoint):
    data = table("question,answer", "What is {}?,So.")
    Path("r.yaml").write_text(f"model_name_or_path: {checkpoint}\ndataset_name: {data}\noutput_dir: out\nmax_steps: 1")
    with MockEndpoint() as server:
        evaluate = ["eval", data, "--endpoint", server.url, "--model", "m", "--output", "run", "--strategy", "direct"]
        for command, done in [(["check", data, "--no-training"], "No problems."), (evaluate, "Saved to run.")]:
            assert "No row of 't.csv' has an image" in run(*command)
            assert done in run(*command, "--no-images")
    assert "No row of 't.csv' has an image" in run("train", "r.yaml")
    assert "Saved to out." in run("train", "r.yaml", "--no-images")


def test_no_images_leaves_media_out_of_training(checkpoint):
    data = table("image,question,answer", "pictures/{}.png,Why?,So.")
    Path("r.yaml").write_text(f"model_name_or_path: {checkpoint}\ndataset_name: {data}\noutput_dir: out\nmax_steps: 1")
    assert not any(run_recipe(Path("r.yaml"), ["--no-images"]).train_dataset["images"])


def assert_is_shown_as_text(shown):
    shown = shown.replace("\x1b[1m", "").replace("\x1b[0m", "")  # Our own headings are bold.
    assert "title" in shown
    assert not set(shown) & set("\x1b\x07\x9b\u202e")


def test_terminal_codes_in_an_error_are_shown_as_text(monkeypatch):
    Path("t.jsonl").write_text(json.dumps({"id": CODES, "question": "Q?", "image": f"{CODES}.png"}))
    assert_is_shown_as_text(run("check", "t.jsonl", "--no-training"))
    monkeypatch.setattr(cli, "quiet_libraries", lambda: None)
    monkeypatch.setattr("sys.argv", ["vilamr", "ask", f"{CODES}.png", "Why?"])
    with pytest.raises(SystemExit) as caught:
        cli.main()
    assert_is_shown_as_text(str(caught.value))


def test_terminal_codes_in_a_reply_are_shown_as_text(assembled, checkpoint, monkeypatch):
    monkeypatch.setattr(type(assembled[1].tokenizer), "decode", lambda *_, **__: CODES)
    ask = ["ask", "pictures/0.png", "Why?", "--model", checkpoint, "--strategy", "direct", "--max-new-tokens", 2]
    assert_is_shown_as_text(run(*ask))
    assert_is_shown_as_text(shown := run(*ask, "--json"))
    assert json.loads(shown.splitlines()[0 if shown[0] == "{" else -2])["text"] == CODES


def test_terminal_codes_in_scores_and_prompts_are_shown_as_text():
    row = {"id": "1", "image": "pictures/0.png", "question": CODES, "answer": CODES, "rationale": "So."}
    Path("t.jsonl").write_text(json.dumps(row))
    Path("p.jsonl").write_text(json.dumps({"id": "1", "text": CODES}))
    assert_is_shown_as_text(run("score", "t.jsonl", "p.jsonl"))
    unused = ["--endpoint", "http://127.0.0.1:1/v1", "--model", "m"]
    assert_is_shown_as_text(run("curate", "t.jsonl", "--output", "out", "--dry-run", *unused))


def test_ordinary_text_in_any_script_is_printed_as_it_is():
    text = "می\u200cشود 👩\u200d🔬\u3000猫\xa0\\n"
    assert printable(text) == text
