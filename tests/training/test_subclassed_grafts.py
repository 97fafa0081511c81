"""Our trainer and commands on grafts by subclass."""

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModel, AutoProcessor

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from tests.test_cli import run
from tests.training.runs import changed, loss_and_gradients, make_trainer, pooled_rows, weights


def parts_of(names):
    return {name.removeprefix("model.").split(".")[0] for name in names}


# SmolVLM2 has a `connector` of its own, which must stay frozen.
@pytest.mark.parametrize("model_type", ["smolvlm", "qwen4", "gemma4"])
def test_an_adapter_trains_beside_the_whole_gate_and_the_towers_stay(parts, tmp_path, model_type):
    model, processor = vilamr.graft(tiny_families.folder(model_type), parts.conv_tower, dtype=torch.float32)
    before, decoder = weights(model), "text_model" if model_type == "smolvlm" else "language_model"
    trainer = make_trainer(model, processor, tmp_path, peft_config=LoraConfig())
    _, gradients = loss_and_gradients(trainer, [[0, 10]])
    trained = {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    assert gradients.keys() == trained.keys()  # DDP would wait for a weight that gets no gradient.
    trainer.train()
    trainer.save_model()

    rates = {weight: group["initial_lr"] for group in trainer.optimizer.param_groups for weight in group["params"]}
    gate_rates = {name.split(".")[-2]: rates[weight] for name, weight in trained.items() if "conv_gate" in name}
    assert gate_rates == {"conv_proj": 4e-4, "gate": 3e-5}
    merged = AutoModel.from_pretrained(tmp_path)
    assert parts_of(changed(before, merged)) == {"conv_gate", decoder}
    reloaded = tiny.logits(merged, AutoProcessor.from_pretrained(tmp_path))
    torch.testing.assert_close(reloaded, tiny.logits(trainer.model, processor), atol=1e-3, rtol=0)


def test_with_a_frozen_language_model_only_the_gate_trains(parts, tmp_path):
    model, processor = vilamr.graft(tiny_families.folder("qwen3_5"), parts.conv_tower, dtype=torch.float32)
    before = weights(model)
    # One row a batch, so that the row without an image is alone.
    make_trainer(model, processor, tmp_path, freeze_language_model=True, per_device_train_batch_size=1).train()
    assert parts_of(changed(before, model)) == {"conv_gate"}


@pytest.mark.parametrize("model_type", ["qwen3_vl", "smolvlm"])
@pytest.mark.parametrize("rows", [[0, 1, 10], [11]], ids=["images", "text"])
def test_towers_that_ran_ahead_give_the_gate_the_gradients_of_live_ones(parts, tmp_path, model_type, rows):
    ahead, live = (
        make_trainer(*tiny_families.tuned_graft(model_type, parts.conv_tower), tmp_path, freeze_towers=is_frozen)
        for is_frozen in (True, False)
    )
    (loss, gradients), (live_loss, live_gradients) = (loss_and_gradients(one, [rows]) for one in (ahead, live))
    torch.testing.assert_close(loss, live_loss)
    for name in ("model.conv_gate.conv_proj.weight", "model.conv_gate.gate.weight"):
        torch.testing.assert_close(gradients[name], live_gradients[name], atol=1e-4, rtol=1e-3)


def test_the_command_grafts_and_the_graft_answers_as_its_donor(parts, tmp_path):
    donor, photo = tiny_families.folder("qwen3_5"), tmp_path / "photo.png"
    tiny.image().save(photo)
    run("graft", donor, "--conv-tower", parts.conv_tower, "--output", tmp_path / "graft")
    question = ["ask", photo, "Why?", "--max-new-tokens", 4, "--max-description-tokens", 4]
    assert run(*question, "--model", tmp_path / "graft") == run(*question, "--model", donor)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_loaded_model_with_recurrent_layers_trains_on_after_an_evaluation(tmp_path, bf16):
    settings = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "eval_max_new_tokens": 0, "bf16": bf16}

    def losses(pack_rows):
        options = {"trainer_options": {"eval_dataset": pooled_rows()[:2]}, "logging_steps": 1, "pack_rows": pack_rows}
        trainer = make_trainer(tiny_families.folder("qwen3_5"), None, tmp_path, **options, **settings)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    assert losses(pack_rows=True) == pytest.approx(losses(pack_rows=False), abs=0.02 if bf16 else 1e-4)


def test_the_log_counts_each_token_of_a_pack_once_under_m_rope(tmp_path):
    rows = [{"images": [tiny.image()], "question": "Why?", "answer": "So."}]
    trainer = make_trainer(*tiny_families.build("qwen3_vl"), tmp_path, rows, num_train_epochs=1)
    trainer.train()
    batch = trainer.data_collator([trainer.train_dataset[0]])
    assert trainer.state.log_history[-1]["num_tokens"] == batch["input_ids"].numel()
