import runpy
import shutil
import sys
from pathlib import Path

import pytest
from transformers import AutoModel, AutoProcessor

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from tests.stock_tools.tuning import assert_other_logits, assert_same_logits, reply

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, tmp_path):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


def logits_of(name):
    return tiny.logits(AutoModel.from_pretrained(name), AutoProcessor.from_pretrained(name))


def test_lora_then_merge_and_push(run_example, hub, grafted, tmp_path, monkeypatch):
    monkeypatch.setattr(vilamr, "graft", lambda: grafted)
    run_example("trl_lora.py", "--steps", "4")
    tuned = logits_of("outputs/trl-lora/adapter")
    assert_other_logits(tuned, tiny.logits(*grafted))

    run_example("merge_and_push.py", "outputs/trl-lora/adapter", "tester/merged")
    shutil.rmtree(tmp_path / "outputs")
    assert_same_logits(logits_of("tester/merged"), tuned)
    assert hub.private == {"tester/merged"}
    assert "adapter_config.json" not in hub.repos["tester/merged"]


def test_grpo_saves_an_adapter_that_loads(run_example, assembled, checkpoint):
    run_example("trl_grpo.py", "--model", checkpoint, "--steps", "2")
    assert AutoModel.from_pretrained("outputs/trl-grpo/adapter").active_adapters() == ["default"]
    # A random model never names the right option, so it has nothing to learn from.
    assert_same_logits(logits_of("outputs/trl-grpo/adapter"), tiny.logits(*assembled))


def test_grpo_rewards_only_the_right_answer():
    right_answer = runpy.run_path(str(EXAMPLES / "trl_grpo.py"))["right_answer"]
    completions = [reply(text) for text in ("Answer: B", "5", "Answer: A", "I cannot tell.")]
    assert right_answer(completions, choices=[["3", "5"]] * 4, answer=["B"] * 4) == [1, 1, 0, 0]


def test_a_new_grafts_gate_is_half_open_and_its_conv_tower_adds_nothing(run_example, grafted, tmp_path, capsys):
    tiny.image(0).save(tmp_path / "image.png")
    run_example("show_gate.py", tiny.save(tmp_path / "graft", *grafted), "image.png")
    assert capsys.readouterr().out.splitlines() == [
        "Gate: 0.500 on average, from 0.500 to 0.500",
        "ConvNeXt's share of the token: 0.000 on average, from 0.000 to 0.000",
    ]
    assert (tmp_path / "gate.png").is_file()


@pytest.mark.parametrize("model_type", ["qwen3_5", "internvl"])
def test_the_gate_of_a_subclassed_graft_is_drawn(run_example, parts, tmp_path, capsys, model_type):
    tiny.image(0, (200, 100)).save(tmp_path / "image.png")
    grafted = vilamr.graft(tiny_families.folder(model_type), parts.conv_tower)
    run_example("show_gate.py", tiny.save(tmp_path / "graft", *grafted), "image.png")
    output = capsys.readouterr().out
    assert "Gate: 0.500 on average" in output and "token: 0.000 on average" in output
    assert (tmp_path / "gate.png").stat().st_size
