import collections
import itertools
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoProcessor, BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer

import transformers_vilamr as vilamr
from tests import tiny
from tests.training.runs import changed, make_trainer, pooled_rows, record_batches, weights


def part_of(name):
    return next(
        part for part in ("vision_tower", "conv_tower", "connector", "language_model", "lm_head") if part in name
    )


def test_rows_that_reach_the_model_follow_the_rounds(assembled, tmp_path, capsys):
    model, processor = assembled
    trainer = make_trainer(
        model, processor, tmp_path, reasoning_ratios=[0.25, 0.5, 0.75], round_size=8, pack_rows=False, logging_steps=1
    )
    seen = []
    model.model.register_forward_pre_hook(
        lambda _, args, kwargs: seen.extend(processor.batch_decode(kwargs["input_ids"])), with_kwargs=True
    )
    trainer.train()

    assert isinstance(trainer, SFTTrainer)
    assert [sum("Which" in text for text in seen[start : start + 8]) for start in (0, 8, 16)] == [2, 4, 6]
    assert len(seen) == 24
    logs = [log for log in trainer.state.log_history if "loss" in log]
    assert [log["round"] for log in logs] == [1, 1, 2, 2, 3, 3]
    for log in logs:
        pool_losses = [loss for name, loss in log.items() if name.startswith("loss/")]
        assert min(pool_losses) - 1e-3 <= log["loss"] <= max(pool_losses) + 1e-3
    assert {"loss/understanding", "loss/reasoning"} <= {name for log in logs for name in log}
    assert "4 of 4 understanding rows, 8 of 8 reasoning rows" in capsys.readouterr().out


def test_data_without_pools_trains_in_ordinary_epochs(assembled, tmp_path):
    rows = [row | {"pool": None} for row in pooled_rows(3, 7)]
    trainer = make_trainer(*assembled, tmp_path, rows, num_train_epochs=2)
    batches = record_batches(trainer)
    trainer.train()
    order = [row for batch in batches for row in batch]
    assert sorted(order[:10]) == sorted(order[10:]) == sorted(row["id"] for row in rows)
    assert order[:10] != order[10:]


@pytest.mark.parametrize(("steps", "rounds"), [(3, [1, 2, 3]), (4, [1, 2, 3, 1]), (5, [1, 1, 2, 2, 3])])
def test_max_steps_still_spans_all_rounds(assembled, tmp_path, steps, rounds):
    trainer = make_trainer(*assembled, tmp_path, pooled_rows(20, 40), max_steps=steps, logging_steps=1)
    trainer.train()
    assert [log["round"] for log in trainer.state.log_history if "loss" in log] == rounds


def test_a_frozen_tower_sees_each_image_once_even_across_runs(assembled, tmp_path):
    model, processor = assembled
    views = collections.Counter()
    for tower in (model.model.vision_tower, model.model.conv_tower):
        tower.register_forward_pre_hook(lambda module, args: views.update({module: len(args[0])}))
    make_trainer(model, processor, tmp_path).train()
    make_trainer(model, processor, tmp_path).train()
    assert list(views.values()) == [5, 5]


@pytest.mark.parametrize("targets", [None, "all-linear", ["q_proj"]])
def test_lora_tunes_the_language_model_and_the_connector_and_no_tower(grafted, tmp_path, targets):
    config = LoraConfig(target_modules=targets)
    trainer = make_trainer(*grafted, tmp_path, peft_config=config)
    before = weights(trainer.model)
    trainer.train()
    moved = changed(before, trainer.model)
    assert {part_of(name) for name in moved} == {"language_model", "connector"}
    assert {part_of(name) for name in before if "lora_" in name} == {"language_model"}
    assert sum("lora_B" in name for name in moved) == 2 * (1 if targets == ["q_proj"] else 7)
    assert any("conv_proj.weight" in name for name in moved)
    assert config.modules_to_save is None


@pytest.mark.parametrize(
    ("settings", "lora", "expected"),
    [
        ({}, False, {"connector", "language_model", "lm_head"}),
        ({"freeze_language_model": True, "plain_captions": True}, False, {"connector"}),
        ({"connector_learning_rate": 0.0}, True, {"language_model"}),
        ({"connector_learning_rate": 0.0}, False, {"language_model", "lm_head"}),
        ({"learning_rate": 0.0}, True, {"connector"}),
        (
            {"freeze_towers": False, "activation_checkpointing": True},
            True,
            {"vision_tower", "conv_tower", "connector", "language_model"},
        ),
    ],
)
def test_only_the_requested_parts_change(assembled, tmp_path, settings, lora, expected):
    trainer = make_trainer(*assembled, tmp_path, pooled_rows()[:-1], LoraConfig() if lora else None, **settings)
    before = weights(trainer.model)
    trainer.train()
    moved = changed(before, trainer.model)
    assert {part_of(name) for name in moved} == expected
    assert moved <= {name for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    assert moved >= {name for name in before if "lora_B" in name and part_of(name) in expected}


@pytest.mark.parametrize("lora", [True, False])
def test_what_trains_is_float32_in_a_bfloat16_model(parts, tmp_path, lora):
    model, processor = vilamr.graft(parts.smolvlm, parts.conv_tower, dtype=torch.bfloat16)
    trainer = make_trainer(model, processor, tmp_path, peft_config=LoraConfig() if lora else None, bf16=None)
    assert trainer.train().training_loss > 0
    assert {weight.dtype for weight in trainer.model.parameters() if weight.requires_grad} == {torch.float32}


def test_qlora_keeps_the_connector_in_float32(checkpoint, tmp_path):
    model = AutoModel.from_pretrained(checkpoint, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    trainer = make_trainer(model, None, tmp_path / "out", peft_config=LoraConfig(), bf16=True, max_steps=2)
    before = weights(trainer.model)
    trainer.train()
    moved = changed(before, trainer.model)
    assert {part_of(name) for name in moved} == {"language_model", "connector"}
    assert {before[name].dtype for name in moved if "connector" in name} == {torch.float32}


def test_takes_a_path_a_peft_model_and_trls_config(checkpoint, tmp_path):
    args = SFTConfig(
        str(tmp_path / "out"), use_cpu=not torch.cuda.is_available(), bf16=False, max_steps=1, save_strategy="no"
    )
    for model in (checkpoint, get_peft_model(AutoModel.from_pretrained(checkpoint), LoraConfig())):
        assert vilamr.ViLaMRTrainer(model, args, train_dataset=pooled_rows()).train().training_loss > 0


def test_checkpointing_is_on_only_when_needed_or_asked_for(assembled, tmp_path, monkeypatch):
    assert not make_trainer(*assembled, tmp_path).args.activation_checkpointing
    assert make_trainer(*assembled, tmp_path, activation_checkpointing=True).args.activation_checkpointing
    monkeypatch.setattr("transformers_vilamr.training.trainable.free_memory", lambda _: 10**6)
    assert make_trainer(*assembled, tmp_path).args.activation_checkpointing
    assert not make_trainer(*assembled, tmp_path, activation_checkpointing=False).args.activation_checkpointing


def test_tuned_model_learns_stops_and_is_scored_by_pool(assembled, tmp_path):
    rows = [
        {"image": tiny.image(0), "question": "What?", "answer": "red", "pool": "understanding"},
        {"image": tiny.image(1), "question": "What?", "answer": "green", "pool": "understanding"},
        {
            "image": tiny.image(0),
            "question": "Which?",
            "choices": ["x", "y"],
            "answer": "B",
            "rationale": "the square",
            "pool": "reasoning",
        },
    ]
    options = {"eval_dataset": vilamr.load_examples([*rows, rows[2] | {"answer": "A"}])}
    trainer = make_trainer(
        *assembled, tmp_path, rows, trainer_options=options, max_steps=60, learning_rate=1e-2, eval_max_new_tokens=12
    )
    trainer.train()
    metrics = trainer.evaluate()
    assert (metrics["eval_accuracy/understanding"], metrics["eval_accuracy/reasoning"], metrics["eval_accuracy"]) == (
        1,
        0.5,
        0.75,
    )
    assert metrics["eval_loss/understanding"] < metrics["eval_loss/reasoning"]
    [reply] = vilamr.generate(*assembled, rows[2:])
    assert (reply.strategy, reply.text, reply.finish_reason) == ("cot", "the square\nAnswer: y", "stop")


def test_compute_metrics_gets_logits_that_match_the_labels(assembled, tmp_path):
    def loss_from_logits(prediction):
        logits, labels = torch.tensor(prediction.predictions)[:, :-1], torch.tensor(prediction.label_ids)[:, 1:]
        return {"mine": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).item()}

    options = {"eval_dataset": pooled_rows()[:4], "compute_metrics": loss_from_logits}
    metrics = make_trainer(*assembled, tmp_path, trainer_options=options, eval_max_new_tokens=0).evaluate()
    assert metrics["eval_mine"] == pytest.approx(metrics["eval_loss"], abs=1e-4)


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = control.should_save = state.global_step == self.step


@pytest.mark.equivalence
@pytest.mark.parametrize(
    ("pools", "workers", "dtype"),
    [*itertools.product([True, False], [0, 2], ["float32"]), (True, 0, "bfloat16")],
)
def test_resumed_in_the_second_round_or_epoch_equals_unbroken(parts, tmp_path, pools, workers, dtype):
    def run(name, callbacks=(), resume=None):
        model, processor = vilamr.graft(parts.smolvlm, parts.conv_tower, dtype=dtype)
        settings = {"round_size": 12} if pools else {"curriculum": False, "num_train_epochs": 3}
        trainer = make_trainer(
            model,
            processor,
            tmp_path / name,
            None,
            LoraConfig(lora_dropout=0.1),
            {"callbacks": list(callbacks)},
            dataloader_num_workers=workers,
            bf16=dtype == "bfloat16",
            **settings,
        )
        trainer.train(resume_from_checkpoint=resume)
        return trainer.state.global_step, weights(trainer.model)

    assert run("broken", [StopAt(4)])[0] == 4
    (tmp_path / "broken/checkpoint-5").mkdir()  # As a kill in the middle of a save leaves it.
    torch.testing.assert_close(run("broken", resume=True), run("unbroken"), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"per_device_train_batch_size": 2}, "`global batch size` 4, not 2"),
        ({"rows": [row | {"question": "Other?"} for row in pooled_rows()]}, "differs in its data"),
        ({"rows": pooled_rows(images=4)}, "differs in its data"),
        ({"seed": 1}, "`seed` 42, not 1"),
        ({"learning_rate": 0.5}, "`learning_rate` 5e-05, not 0.5"),
        ({"weight_decay": 0.1}, "`weight_decay` 0.0, not 0.1"),
        ({"optim": "sgd"}, "`optim` .*, not 'sgd'"),
        ({"num_train_epochs": 2}, "`num_train_epochs`"),
    ],
)
def test_resuming_with_another_layout_is_refused(assembled, tmp_path, change, message):
    make_trainer(*assembled, tmp_path, trainer_options={"callbacks": [StopAt(1)]}).train()
    with pytest.raises(ValueError, match=message):
        make_trainer(*assembled, tmp_path, **change).train(resume_from_checkpoint=True)


def test_a_later_stage_trains_what_an_earlier_one_froze(assembled, tmp_path):
    make_trainer(*assembled, tmp_path, freeze_language_model=True)
    trainer = make_trainer(*assembled, tmp_path, freeze_towers=False)
    assert all(weight.requires_grad for weight in trainer.model.parameters())


def test_a_saved_adapter_trains_on_by_its_folder_and_is_refused_inside_a_model(checkpoint, tmp_path):
    processor = AutoProcessor.from_pretrained(checkpoint)
    processor.image_processor.max_tiles = 4
    make_trainer(checkpoint, processor, tmp_path / "first", peft_config=LoraConfig()).save_model()
    with pytest.raises(ValueError, match="Pass the adapter's folder"):
        make_trainer(AutoModel.from_pretrained(tmp_path / "first"), processor, tmp_path / "second")

    trainer = make_trainer(tmp_path / "first", None, tmp_path / "second", max_steps=2)
    before = weights(trainer.model)
    trainer.train()
    assert {part_of(name) for name in changed(before, trainer.model)} == {"language_model", "connector"}
    assert trainer.processing_class.image_processor.max_tiles == 4


def test_a_float16_model_trains_under_bfloat16(parts, tmp_path):
    model, processor = vilamr.graft(parts.llava, parts.conv_tower, dtype=torch.float16)
    trainer = make_trainer(model, processor, tmp_path, peft_config=LoraConfig(), bf16=True, max_steps=1)
    assert trainer.train().training_loss > 0


def test_several_visible_gpus_need_no_launcher(monkeypatch):
    monkeypatch.setattr(vilamr.ViLaMRTrainingConfig, "n_gpu", 2)
    assert vilamr.ViLaMRTrainingConfig()._n_gpu == 1


def test_rows_of_mixed_shapes_all_bring_their_images_to_the_batch(assembled, tmp_path):
    for seed in range(3):
        tiny.image(seed).save(tmp_path / f"{seed}.png")
    slot, text = {"type": "image", "text": None}, {"type": "text", "text": "Why?", "image": None}
    rows = [
        {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "So."}], **images}
        for content, images in [
            ("Why?", {}),
            ([slot, text], {"image": "0.png"}),
            ("Why?", {"image": ["1.png", "2.png"]}),
            ([slot | {"image": "2.png"}, text], {"image": None}),
        ]
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trainer = make_trainer(*assembled, tmp_path / "out", tmp_path / "rows.jsonl", feature_cache_gb=0)
    for record, seeds in zip(trainer.train_dataset, [[], [0], [1, 2], [2]], strict=True):
        given = [image.pixels["pixel_values"] for image in trainer.data_collator([record])["images"]]
        expected = [assembled[1].image_processor(tiny.image(seed), return_tensors="pt").pixel_values for seed in seeds]
        torch.testing.assert_close(given, expected)
