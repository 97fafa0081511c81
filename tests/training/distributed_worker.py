"""The runs of test_distributed.py. Each rank of a launch does them all, and one process does them for reference."""

import argparse
import dataclasses
import json
import multiprocessing
import os
from pathlib import Path
from unittest import mock

import torch
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType, gather_object
from torch.distributed.tensor import DTensor
from transformers import AutoModelForImageTextToText, AutoProcessor, set_seed

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from tests.training.runs import active_lora, make_trainer, pooled_rows, record_batches
from transformers_vilamr.evaluation.scoring.rows import score_row
from transformers_vilamr.training import accuracy


@dataclasses.dataclass
class Scenario:
    model: str
    lora: bool = False
    settings: dict = dataclasses.field(default_factory=dict)
    rows_per_step: int = 2  # One a rank, so that the row without an image leaves its rank with only text.
    accumulation: int = 1
    resume_from: int | None = None
    evaluates_first: bool = False
    fsdp_environment: dict = dataclasses.field(default_factory=dict)


SCENARIOS = {
    "full": Scenario("assembled", rows_per_step=4, accumulation=2, resume_from=3),
    "full_tied_with_towers": Scenario(
        "tied",
        settings={"freeze_towers": False, "activation_checkpointing": True},
        resume_from=4,
        fsdp_environment={"FSDP_CPU_RAM_EFFICIENT_LOADING": "true"},
    ),
    "stage_one": Scenario("assembled", settings={"freeze_language_model": True}),
    "lora_just_grafted": Scenario(
        "grafted",
        lora=True,
        resume_from=4,
        evaluates_first=True,
        # Taken at its word, this would shard the frozen towers.
        fsdp_environment={
            "FSDP_AUTO_WRAP_POLICY": "SIZE_BASED_WRAP",
            "FSDP_MIN_NUM_PARAMS": "10",
            "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
        },
    ),
    # It is not packed, and it generates through Transformers' own `generate`.
    "lora_sliding_window": Scenario("sliding", lora=True, fsdp_environment={"FSDP_ACTIVATION_CHECKPOINTING": "true"}),
    "lora_qwen_with_towers": Scenario("qwen3_vl", lora=True, settings={"freeze_towers": False}),
    "lora_grafted_qwen": Scenario("grafted_qwen", lora=True),
    "lora_bfloat16": Scenario("bfloat16", lora=True, settings={"bf16": True}),
}
EVAL_ROWS = [
    {"id": "e0", "images": [tiny.image(0)], "question": "What?", "answer": "Blocks.", "description": "Colours."},
    {"id": "e1", "question": "What colour is the square?", "answer": "Red."},
    {"id": "e2", "images": [tiny.image(7)], "question": "Where?", "answer": "Here."},
    {"id": "e3", "images": [tiny.image(1)], "question": "Why?", "answer": "So."},
]


def save_parts(root):
    tiny.language_model(root / "assembled")
    tiny.language_model(root / "tied", tie_word_embeddings=True)
    tiny.language_model(root / "sliding", "gemma3_text", head_dim=8, sliding_window=8)
    tiny.vision_tower(root / "clip")
    tiny.conv_tower(root / "conv")
    tiny.smolvlm(root / "smolvlm")
    tiny.qwen_vl(root / "qwen3_vl", "qwen3_vl")
    tiny.save(root / "qwen3_5", *tiny_families.build("qwen3_5"))


def build(name, parts):
    set_seed(0)
    if name == "qwen3_vl":
        return AutoModelForImageTextToText.from_pretrained(parts / name), AutoProcessor.from_pretrained(parts / name)
    if name == "grafted_qwen":
        return vilamr.graft(parts / "qwen3_5", parts / "conv", dtype=torch.float32)
    if name == "grafted":
        return vilamr.graft(parts / "smolvlm", parts / "conv", dtype=torch.float32)
    language_model, dtype = ("tied", torch.bfloat16) if name == "bfloat16" else (name, torch.float32)
    return vilamr.assemble(parts / language_model, parts / "clip", parts / "conv", num_prefix_tokens=2, dtype=dtype)


def new_trainer(scenario, parts, folder, rows=None, **settings):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    defaults = {
        "per_device_train_batch_size": scenario.rows_per_step // scenario.accumulation // ranks,
        "gradient_accumulation_steps": scenario.accumulation,
        "per_device_eval_batch_size": 1,
        "eval_max_new_tokens": 4,
        "logging_steps": 1,
        "learning_rate": 3e-3,
        "connector_learning_rate": 2e-3,
        "adam_epsilon": 1e-3,  # Or else Adam would blow the rounding errors of a zero gradient up to whole steps.
        "feature_cache_dir": str(folder.parent / "features"),
    }
    return make_trainer(
        *build(scenario.model, parts),
        folder,
        rows or pooled_rows(understanding=2, reasoning=4),
        active_lora() if scenario.lora else None,
        {"eval_dataset": EVAL_ROWS},
        **defaults | scenario.settings | settings,
    )


def run(name, parts, root, **settings):
    """Train, with an evaluation and a checkpoint in round 2, and save. Returns what this rank saw."""
    scenario = SCENARIOS[name]
    midway = scenario.resume_from or 5
    settings |= {"eval_strategy": "steps", "eval_steps": midway, "save_strategy": "steps", "save_steps": midway}
    trainer = new_trainer(scenario, parts, root / name, **settings)
    replies = []

    def recording_generate(model, processor, records, *args, **kwargs):
        generated = vilamr.generate(model, processor, records, *args, **kwargs)
        replies.extend([row["id"], one.description, one.text] for row, one in zip(records, generated, strict=True))
        return generated

    with mock.patch.object(accuracy, "generate", recording_generate):
        if scenario.evaluates_first:
            trainer.evaluate()
        batches = record_batches(trainer)
        trainer.train()
    trainer.save_model()
    report = {
        "batches": [batch for batch in batches if not batch[0].startswith("e")],
        "replies": replies,
        "logs": list(trainer.state.log_history),
        "is_sharded": {key: isinstance(weight, DTensor) for key, weight in trainer.model.state_dict().items()},
        "wrapper": type(trainer.model_wrapped).__name__,
    }
    if name == "full":
        report["known_accuracy"] = _evaluate_on_own_answers(trainer)
    if scenario.resume_from and "WORLD_SIZE" in os.environ:
        resumed = new_trainer(scenario, parts, root / f"{name}-resumed")
        report["resumed_batches"] = _resume(resumed, root / name / f"checkpoint-{midway}")
    return report


def _evaluate_on_own_answers(trainer):
    """Five rows, of which the model must get the first three right. And one row, which leaves a rank without any."""
    pools = ["understanding", "reasoning", "reasoning", "reasoning", "reasoning"]
    rows = [
        {"id": f"e{index}", "images": [tiny.image(index)], "question": "What?", "answer": "Never said.", "pool": pool}
        for index, pool in enumerate(pools)
    ]
    answers = []

    def recording_score_row(*args, **kwargs):
        row = score_row(*args, **kwargs)
        answers.append((row.id, row.answer))
        return row

    with mock.patch.object(accuracy, "score_row", recording_score_row):
        trainer.evaluate(rows)
    own = dict(gather_object(answers))
    rows[:3] = [row | {"answer": own[row["id"]]} for row in rows[:3]]
    return [trainer.evaluate(rows), trainer.evaluate(rows[:1])]


def _resume(trainer, checkpoint):
    batches = record_batches(trainer)
    trainer.accelerator.wait_for_everyone()
    trainer.train(resume_from_checkpoint=str(checkpoint))
    trainer.save_model()
    return batches


EPOCHS = Scenario("assembled", rows_per_step=4, settings={"num_train_epochs": 3})


def unpooled_rows(count):
    return [row | {"pool": None} for row in pooled_rows(understanding=4, reasoning=count - 4)]


def run_uneven(parts, root, **settings):
    """Five rows, so that the last step has one row, which leaves one rank with a repeat and the other with two."""
    settings |= {"num_train_epochs": 1, "per_device_eval_batch_size": 2, "eval_max_new_tokens": 0}
    trainer = new_trainer(EPOCHS, parts, root / "uneven", unpooled_rows(5), **settings)
    trainer.train()
    trainer.evaluate(unpooled_rows(5))
    return {"logs": trainer.state.log_history}


def run_diverging(parts, root):
    """The message with which this rank stops, when only rank 1 has a loss that is not finite."""
    trainer = new_trainer(EPOCHS, parts, root / "diverging")
    compute_loss, spoiler = trainer.compute_loss, [0, float("nan")][trainer.args.process_index]
    trainer.compute_loss = lambda *args, **kwargs: compute_loss(*args, **kwargs) + spoiler
    try:
        trainer.train()
    except ValueError as error:
        return str(error)


def run_epochs(parts, root):
    """Ten rows for three epochs of three steps, whole and then from the middle of the second epoch."""
    rows, scenario = unpooled_rows(10), EPOCHS
    trainer = new_trainer(scenario, parts, root / "epochs", rows, save_strategy="steps", save_steps=4)
    report = {"batches": record_batches(trainer)}
    trainer.train()
    trainer.save_model()
    for name, workers in (("epochs-resumed", 0), ("epochs-resumed-with-workers", 2)):
        resumed = new_trainer(scenario, parts, root / name, rows, dataloader_num_workers=workers)
        report.setdefault("resumed_batches", _resume(resumed, root / "epochs" / "checkpoint-4"))
    return report


def refusals(parts, root):
    """The message with which each wrong launch is refused."""
    if "ACCELERATE_USE_FSDP" in os.environ:
        cases = {
            "fsdp_version": ({"FSDP_VERSION": "1", "FSDP_RESHARD_AFTER_FORWARD": "FULL_SHARD"}, {}),
            "fsdp_state_dict_type": ({"FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"}, {}),
            "fsdp_offload_params": ({"FSDP_OFFLOAD_PARAMS": "true"}, {}),
        }
    else:
        cases = {
            "ddp_find_unused_parameters": ({}, {"freeze_towers": False, "ddp_find_unused_parameters": False}),
            "split_batches": ({}, {"accelerator_config": {"split_batches": True}}),
            "FSDP needs GPUs": ({}, {"fsdp": True}),
        }
    messages = dict.fromkeys(cases, "")
    common = {"FSDP_SYNC_MODULE_STATES": "false", "ACCELERATE_USE_PARALLELISM_CONFIG": "false"}
    for name, (environment, settings) in cases.items():
        with mock.patch.dict(os.environ, common | environment):
            try:
                new_trainer(Scenario("assembled"), parts, root / "refused", **settings)
            except ValueError as error:
                messages[name] = str(error)
    return messages


def allow_fsdp_on_cpu():
    """Accelerate picks FSDP only for accelerators, though all that follows from the choice works over gloo."""
    initialise = AcceleratorState.__init__

    def choose_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialise(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)
        if "fsdp_plugin" in vars(state):
            state.distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = choose_fsdp


def main():
    multiprocessing.set_forkserver_preload(["__main__", "transformers_vilamr.training.trainer"])
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", type=Path)
    parser.add_argument("root", type=Path)
    parser.add_argument("names", nargs="+")
    args = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False

    if "ACCELERATE_USE_FSDP" in os.environ and not torch.cuda.is_available():
        allow_fsdp_on_cpu()
        # PyTorch's default mesh is on the accelerator that it was built for, even if there is none.
        os.environ |= {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_DP_SHARD_SIZE": "2"}
    reports = {}
    for name in args.names:
        if name in SCENARIOS:
            with mock.patch.dict(os.environ, SCENARIOS[name].fsdp_environment):
                reports[name] = run(name, args.parts, args.root)
        else:
            others = {"epochs": run_epochs, "uneven": run_uneven, "diverging": run_diverging, "refusals": refusals}
            reports[name] = others[name](args.parts, args.root)
    (args.root / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(reports))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
