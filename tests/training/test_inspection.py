import pytest
from typer.testing import CliRunner

import transformers_vilamr as vilamr
from tests import tiny
from tests.data.tables import as_csv
from tests.training.runs import make_trainer, pooled_rows
from transformers_vilamr.cli import app
from transformers_vilamr.data.checking import check_examples
from transformers_vilamr.training import inspection

GRID = [
    ["My quiz"],
    ["image", "question", "A", "B", "answer", "pool"],
    ["a.png", "Fine?", "x", "y", "A", "reasoning"],
    ["gone.png", "Three?", "x", "y", "E", "resoning"],
    [],
    ["t.csv", "", "", "", "", "understanding"],
    ["a.png", "Long? " * 200, "", "", "So.", "understanding"],
    ["a.png", "No pool?", "", "", "So.", ""],
    ["a.png", "Stray", "comma?", "x", "y", "A", "reasoning"],
]


@pytest.fixture
def table(tmp_path):
    tiny.image().save(tmp_path / "a.png")
    (tmp_path / "t.csv").write_text(as_csv(GRID), newline="")
    return tmp_path / "t.csv"


def test_every_problem_is_listed_once_by_row_and_field(table, checkpoint):
    found = inspection.inspect_data(table, {}, str(checkpoint), {"max_length": 150})
    assert [(problem.row, problem.field) for problem in found.problems] == [
        *[(4, "pool"), (4, "answer"), (4, "images")],
        *[(6, "images"), (6, "question"), (6, "answer")],
        *[(7, None), (8, "pool"), (9, None)],
    ]
    assert all(f"`{problem.field}`" in problem.message for problem in found.problems if problem.field)


def test_the_command_prints_all_problems_and_fails(table):
    table.write_text(as_csv([GRID[1], *([f"\x1b[2J{n}.png", "Q?"] for n in range(30)), ["a.png", "Q?"]]), newline="")
    result = CliRunner().invoke(app, ["check", str(table), "--no-training"])
    assert result.exit_code == 1 and "30 problems" in str(result.exception)
    assert "Row 31: in `images`" in result.output and "\x1b" not in result.output


def test_data_that_is_not_for_training_is_shown_the_way_on(table, checkpoint):
    table.write_text("image,question\na.png,Q?\n")
    result = CliRunner().invoke(app, ["check", str(table), "--model", str(checkpoint)])
    assert "--no-training" in str(result.exception) and "with 1 different image\n" in result.output
    assert CliRunner().invoke(app, ["check", str(table), "--no-training"]).exit_code == 0


def test_later_checks_name_rows_as_the_file_does(table, assembled, tmp_path):
    table.write_text(as_csv([*GRID[:3], [], ["gone.png", "Q?", "", "", "So.", "understanding"]]), newline="")
    dataset = vilamr.load_examples(table)
    with pytest.raises(ValueError, match=r"^Row 5: in `images`, .*gone.png"):
        check_examples(dataset)
    with pytest.raises(ValueError, match=r"^Row 5: in `images`, .*gone.png"):
        make_trainer(*assembled, tmp_path, dataset)


def test_broken_audio_and_an_unmapped_question_are_found():
    with pytest.raises(ValueError, match=r"in `audios`, .*cannot be read as audio.*no `question`.*\(frage\)"):
        check_examples(vilamr.load_examples([{"Frage": "Was?", "audio": b"noise"}]))


def test_the_lengths_and_rounds_are_the_trainers_own(parts, grafted, tmp_path, monkeypatch):
    monkeypatch.setattr(inspection, "DEFAULT_DONOR", str(parts.smolvlm))
    trainer = make_trainer(*grafted, tmp_path)
    settings = {"per_device_train_batch_size": trainer.schedule.step_size}
    found = inspection.inspect_data(pooled_rows(), {}, None, settings)
    lengths = sorted(trainer.data_collator([row])["input_ids"].shape[1] for row in trainer.train_dataset)
    assert (found.problems, found.plan_problem) == ([], None)
    assert found.facts["Tokens"].startswith(f"median {lengths[len(lengths) // 2]},")
    assert f"longest {lengths[-1]}," in found.facts["Tokens"]
    assert found.facts["Training"].startswith(trainer.schedule.summary())


def test_rounds_that_cannot_be_filled_are_a_problem(table, checkpoint):
    table.write_text(as_csv(GRID[:3]), newline="")
    arguments = ["check", str(table), "--model", str(checkpoint)]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 1 and "The understanding pool is empty" in result.output
    result = CliRunner().invoke(app, [*arguments, "--no-curriculum"])
    assert result.exit_code == 0 and "1 reasoning" in result.output and "No problems." in result.output
