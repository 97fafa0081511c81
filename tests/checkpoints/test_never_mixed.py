"""A training run never loses its work, or mixes it with another run's."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, TrainerCallback

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from tests.hub_stand_in import hub_stand_in
from tests.training.runs import active_lora, make_trainer, pooled_rows
from transformers_vilamr.checkpoints.loading import load_model

EVERY_STEP = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1}


def retrain(model):
    model.get_decoder().layers[0].mlp.up_proj.weight.data[3, 5] += 1
    return model


def tune(base, out, resume=None, peft_config=None, **settings):
    rows, settings = pooled_rows()[:4], EVERY_STEP | {"curriculum": False} | settings
    trainer = make_trainer(base, None, out, rows, peft_config or active_lora(), **settings)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def test_a_second_run_in_a_folder_is_refused(checkpoint, tmp_path):
    second, errors = make_trainer(checkpoint, None, tmp_path / "out", max_steps=1), []

    class Meanwhile(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            with ThreadPoolExecutor(1) as other:
                errors.extend(other.submit(action).exception() for action in (second.train, second.save_model))

    tune(checkpoint, tmp_path / "out", trainer_options={"callbacks": [Meanwhile()]})
    assert ["Another run is writing" in str(error) for error in errors] == [True, True]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["checkpoint-1"]


def test_an_adapter_refuses_a_base_that_was_retrained_in_place(checkpoint, tmp_path):
    tune(checkpoint, out := tmp_path / "out").save_model()
    model = AutoModel.from_pretrained(shutil.copytree(checkpoint, tmp_path / "copy"))
    shutil.rmtree(checkpoint)
    model.save_pretrained(checkpoint, max_shard_size="50KB")
    load_model(out, dtype=torch.bfloat16)  # The same weights, in other shards and another precision.

    shutil.copytree(tmp_path / "copy", checkpoint, dirs_exist_ok=True)
    retrain(model).save_pretrained(checkpoint)
    for use in [
        lambda: vilamr.merge(out, tmp_path / "merged"),
        lambda: load_model(out / "checkpoint-1"),
        lambda: AutoModel.from_pretrained(out),
        lambda: vilamr.ViLaMRForConditionalGeneration.from_pretrained(out),
    ]:
        with pytest.raises(ValueError, match="tuned on other weights"):
            use()
    with pytest.raises(ValueError, match="differs in its base model's weights"):
        tune(checkpoint, out, resume=True)
    (out / "base_fingerprint.json").unlink()
    vilamr.merge(out, tmp_path / "merged")


def test_a_model_that_is_built_again_must_equal_the_stored_base(parts, tmp_path):
    def start(resume, change=lambda model: model):
        model, processor = vilamr.graft(parts.smolvlm, parts.conv_tower, dtype=torch.float32)
        make_trainer(change(model), processor, tmp_path, None, LoraConfig(), **EVERY_STEP).train(resume)

    start(None)
    stored = (tmp_path / "base/model.safetensors").read_bytes()
    for _ in range(2):
        with pytest.raises(ValueError, match="a base with other weights"):
            start(True, retrain)
        (tmp_path / "checkpoint-1/base_fingerprint.json").unlink(missing_ok=True)  # As in the first release.
    assert (tmp_path / "base/model.safetensors").read_bytes() == stored
    start(True)


@pytest.mark.parametrize("auto_class", [AutoModel, vilamr.ViLaMRForConditionalGeneration])
def test_an_adapter_loads_on_the_revision_that_it_names(assembled, tmp_path, auto_class):
    model, processor = assembled
    with hub_stand_in(tmp_path / "hub-cache") as hub:
        model.push_to_hub("tester/base")
        first, base = hub.commit_hash("tester/base"), AutoModel.from_pretrained("tester/base")
        tuned = get_peft_model(base, LoraConfig(init_lora_weights=False), revision=first)
        tuned.save_pretrained(tmp_path / "adapter")
        model.config.connector_hidden_act = "relu"
        retrain(model).push_to_hub("tester/base")

        loaded = auto_class.from_pretrained(tmp_path / "adapter", attn_implementation="eager", initializer_range=0.5)
    torch.testing.assert_close(tiny.logits(loaded, processor), tiny.logits(tuned, processor), atol=1e-4, rtol=0)
    assert (loaded.get_decoder().config._attn_implementation, loaded.config.initializer_range) == ("eager", 0.5)


def test_a_subclassed_grafts_pushed_adapter_loads_on_the_revision_that_it_was_tuned_on(parts, tmp_path):
    model, processor = tiny_families.tuned_graft("qwen3_vl", parts.conv_tower)
    with hub_stand_in(tmp_path / "hub-cache") as hub:
        for part in (model, processor):
            part.push_to_hub("tester/base")
        options = {"revision": hub.commit_hash("tester/base"), "dtype": "float32"}
        trainer = tune("tester/base", tmp_path / "out", model_init_kwargs=options)
        trainer.model.push_to_hub("tester/adapter")
        retrain(model).push_to_hub("tester/base")

        loaded = AutoModel.from_pretrained("tester/adapter")
    expected = tiny.logits(trainer.model.eval(), processor)
    torch.testing.assert_close(tiny.logits(loaded, processor), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"peft_config": LoraConfig(init_lora_weights=False, use_rslora=True)}, "use_rslora"),
        ({"trainer_options": {"prompts": vilamr.Prompts(answer_prefix="So: ")}}, "prompts.answer_prefix"),
        ({"model_init_kwargs": {"dtype": "bfloat16"}}, "dtype"),
        ({"max_grad_norm": 0.1}, "max_grad_norm"),
    ],
)
def test_a_changed_setting_is_refused_by_name(checkpoint, tmp_path, change, name):
    tune(checkpoint, tmp_path / "out")
    with pytest.raises(ValueError, match=f"{name}`"):
        tune(checkpoint, tmp_path / "out", resume=True, **change)


def test_a_reply_that_was_switched_off_since_is_refused(checkpoint, tmp_path):
    def start(loss, resume=None):
        chat = [{"role": role, "content": "So."} for role in ("user", "assistant") * 2]
        chat[1]["loss"] = loss
        make_trainer(checkpoint, None, tmp_path / "out", [{"messages": chat}], **EVERY_STEP).train(resume)

    start(loss=True)
    with pytest.raises(ValueError, match="differs in its choice of trained replies"):
        start(loss=False, resume=True)


def test_settings_without_effect_may_change_and_a_constant_rate_may_run_on(checkpoint, tmp_path):
    settings = {"lr_scheduler_type": "constant"}
    tune(checkpoint, tmp_path / "out", **settings)
    settings |= {"max_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    assert tune(checkpoint, tmp_path / "out", resume=True, **settings).state.global_step == 2


def test_only_the_runs_own_checkpoints_rotate(checkpoint, tmp_path):
    tune(checkpoint, out := tmp_path / "out", seed=1)
    (out / "checkpoint-1").rename(out / "checkpoint-9")
    shutil.copytree(out / "checkpoint-9", out / "checkpoint-3-best")
    (out / "checkpoint-0").mkdir()
    tune(checkpoint, out, max_steps=4, save_total_limit=2)
    assert sorted(path.name.removeprefix("checkpoint-") for path in out.iterdir()) == ["0", "3", "3-best", "4", "9"]


def test_the_best_checkpoint_outlasts_the_limit(checkpoint, tmp_path):
    options = {"eval_dataset": pooled_rows()[:4]}
    settings = {"eval_strategy": "steps", "eval_steps": 1, "eval_max_new_tokens": 0, "load_best_model_at_end": True}
    settings |= {"metric_for_best_model": "loss", "greater_is_better": True, "max_steps": 3, "save_total_limit": 1}
    tune(checkpoint, tmp_path / "out", trainer_options=options, **settings)
    assert list((tmp_path / "out").iterdir()) == [tmp_path / "out/checkpoint-1"]
