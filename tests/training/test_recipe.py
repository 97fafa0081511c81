"""Recipes as people type and save them. All of them here are synthetic."""

import json
import os
import random

import datasets
import pytest
from typer.testing import CliRunner

from tests import tiny
from transformers_vilamr.checkpoints import loading
from transformers_vilamr.cli import app
from transformers_vilamr.errors import InputError
from transformers_vilamr.training.recipes.run import run_recipe
from transformers_vilamr.training.recipes.settings import read_recipe, to_arguments

CLEAN = """\
# Réglages
learning_rate: 5e-5
reasoning_ratios: [0.3, 0.5]
eval_strategy: no
use_peft: true
output_dir: 模型
image_processor_options:
  max_tiles: 4
"""


@pytest.fixture
def read(tmp_path):
    def read(content, *flags):
        (tmp_path / "recipe.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_recipe(tmp_path / "recipe.yaml", flags)

    return read


def test_a_recipe_reads_the_same_however_it_was_saved(read):
    variants = [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "  \n\n")),
        f"---\n{CLEAN}...\n",
        CLEAN.replace("true", "Yes").replace("5e-5", '"5E-05"').replace("[0.3, 0.5]", "\n- 3e-1\n- .5"),
    ]
    assert [read(variant) for variant in variants] == [read(CLEAN)] * len(variants)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("learning_rate", "5e-5", 5e-5),
        ("reasoning_ratios", "[4e-1, 1]", [0.4, 1.0]),
        ("reasoning_ratios", "0.5", [0.5]),
        ("save_strategy", "no", "no"),
        ("bf16", "no", False),
        ("use_peft", '"false"', False),
        ("seed", "010", 10),
        ("max_steps", "10_000", 10_000),
        ("run_name", "1.10", "1.10"),
        ("output_dir", "2027-01-04", "2027-01-04"),
        ("output_dir", "~/out", os.path.expanduser("~/out")),  # noqa: PTH111
        ("model_revision", "123e456", "123e456"),
        ("report_to", "none", "none"),
        ("eval_dataset_name", "None", None),
        ("lora_target_modules", "all-linear", ["all-linear"]),
        ("lr_scheduler_kwargs", "{num_cycles: 5e-1}", {"num_cycles": 0.5}),
        ("gradient_checkpointing_kwargs", """'{"use_reentrant": "false"}'""", {"use_reentrant": False}),
        ("image_processor_options", "{do_image_splitting: no}", {"do_image_splitting": False}),
        ("columns", "{answer: No, choices: [1, 2]}", {"answer": "No", "choices": ["1", "2"]}),
    ],
)
def test_a_settings_type_decides_what_its_text_means(read, name, text, value):
    assert repr(read(f"{name}: {text}")[name]) == repr(value)
    if isinstance(value, dict):
        assert read("seed: 1", f"--{name}", text.strip("'"))[name] == value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nlerning_rate: 1", "line 2: `lerning_rate` is not a setting. Did you mean `learning_rate`?"),
        ("torch_dtype: auto", "Did you mean `dtype`?"),
        ("LORA-R: 8", "Did you mean `lora_r`?"),
        ("lora:\n  r: 8", "Did you mean `lora_r`?"),
        ("lr_scheduler_kwargs: {num_cycle: 1}", "of `lr_scheduler_kwargs`. Did you mean `num_cycles`?"),
        ("accelerator_config: {split_batch: true}", "Did you mean `split_batches`?"),
        ("activation_checkpointing_kwargs: {use_rentrant: no}", "Did you mean `use_reentrant`?"),
        ("seed: 1\nlora_r: 4\nseed: 2", "line 3: `seed` was set already at line 1"),
        ("image_processor_options:\n  fit: pad\n  fit: crop", "line 3: `fit` was set already at line 2"),
        ("lora_r: 4.5", "`lora_r` must be a whole number, but is '4.5'"),
        ("lora_r:", "`lora_r` must be a whole number, but is empty"),
        ("learning_rate: 0,001", "must be a number, but is '0,001'"),
        ("learning_rate: true", "must be a number"),
        ("learning_rate: nan", "must be a number"),
        ("learning_rate: -1", "must be 0 or more"),
        ("per_device_train_batch_size: 0", "must be above 0"),
        ("use_peft: ture", "must be true or false"),
        ("reasoning_ratios: 0.4, 0.6", "must be a list"),
        ("reasoning_ratios: [40%, 60%]", "Each item of `reasoning_ratios` must be a number"),
        ("dataset_name: [a.csv, b.csv]", "must be text"),
        ("columns: prompt", "must be a mapping"),
        ("dtype: bf16", "one of auto, bfloat16"),
        ("lr_scheduler_type: cosin", "one of linear, cosine"),
        ("", "holds no settings"),
        ("# Nothing yet.", "holds no settings"),
        ("- seed: 1", "holds no settings"),
        ("seed=1", "holds no settings"),
        ("columns:\n\tquestion: prompt", "line 2: YAML takes spaces, not tabs"),
        ("lora_r: 8\nseed:\xa01\nbf16: no", "no-break spaces"),
        ("seed:\t1", "line 1: YAML takes spaces, not tabs"),
        ("seed: 1\n---\nseed: 2", "line 2"),
        ("# Réglages\nseed: 1".encode("cp1252"), "Save it as UTF-8"),
        ("run_name: !!python/name:os.getcwd", "takes no tags"),
        ("columns: &a {question: *a}", "an alias may stand only for a single value"),
        ("columns: " + "[" * 1000, "nested too deeply"),
        ("#" * 200_000, "too large for a recipe"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_mistake_gets_one_line_that_names_it(read, content, message):
    with pytest.raises(ValueError) as error:
        read(content)
    assert message in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lerning-rate=1"], "Did you mean `learning_rate`"),
        (["lora_r=8"], "is not a flag"),
        (["--lora_r", "many"], "lora_r"),
        (["--learning_rate", "nan"], "must be 0 or more"),
        (["--lr_scheduler_kwargs", '{"num_cycle": 1}'], "Did you mean `num_cycles`"),
    ],
)
def test_a_mistaken_flag_is_refused(read, flags, message):
    with pytest.raises(ValueError, match=message):
        read("seed: 1", *flags)


def test_a_flag_before_the_recipe_is_not_taken_for_it():
    assert "Name the recipe first" in str(CliRunner().invoke(app, ["train", "--config", "recipe.yaml"]).exception)


def test_a_mutated_recipe_is_read_or_refused_in_one_line(read):
    generator, pieces = random.Random(0), [*"\t\n :-[]{}&*!|>'\"%#?,~\\\0", ": ", "1e999", "<<: ", "!!set "]
    for _ in range(150):
        text = list(CLEAN)
        for _ in range(generator.randint(1, 3)):
            start = generator.randrange(len(text))
            text[start : start + generator.choice([0, 1, 8])] = generator.choice(pieces)
        try:
            assert isinstance(read("".join(text))["learning_rate"], float | None)
        except ValueError as error:
            assert "\n" not in str(error)


def test_flags_override_the_file(tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text(CLEAN.replace("模型", str(tmp_path)), encoding="utf-8")
    _, model_args, args = to_arguments(read_recipe(recipe, ["--use_peft", "false", "--reasoning_ratios", "0.2", "0.9"]))
    assert (model_args.use_peft, args.reasoning_ratios, args.eval_strategy) == (False, [0.2, 0.9], "no")


@pytest.fixture
def recipe(checkpoint, tmp_path):
    tiny.image().save(tmp_path / "photo.png")
    splits = {
        name: datasets.Dataset.from_list([{"image": "photo.png", "prompt text": "Why?", "gold": name}] * size)
        for name, size in (("learn", 3), ("held_out", 2))
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "data")
    (tmp_path / "recipe.yaml").write_text(
        f"model_name_or_path: {checkpoint}\noutput_dir: {tmp_path / 'out'}\ndataset_name: {tmp_path / 'data'}\n"
        f"media_root: {tmp_path}\ndataset_train_split: learn\ndataset_test_split: held_out\n"
        "columns:\n  question: prompt text\n  answer: gold\nsave_strategy: no\neval_max_new_tokens: 0\n"
    )
    return tmp_path / "recipe.yaml"


def test_a_recipe_takes_splits_and_column_names(recipe):
    trainer = run_recipe(recipe)
    assert list(trainer.train_dataset["answer"]) == ["learn"] * 3
    assert list(trainer.eval_dataset["answer"]) == ["held_out"] * 2
    assert "eval_loss" in trainer.state.log_history[-1]


def test_an_adapter_loads_on_the_revision_that_it_was_tuned_on(recipe, tmp_path, monkeypatch):
    assert run_recipe(recipe, ["--use_peft", "--model_revision", "v2"]).layout["model_revision"] == "v2"
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["revision"] == "v2"

    def load_complete(*_, revision, **options):
        raise LookupError(revision)

    monkeypatch.setattr(loading, "load_complete", load_complete)
    with pytest.raises(LookupError, match="v2"):
        loading.load_model(tmp_path / "out")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--report_to", "tensorboard"], "`report_to` cannot be used: .* requires tensorboard to be installed"),
        (["--report_to", "tensorbord"], "`report_to` cannot be used: tensorbord is not supported"),
        (["--optim", "lomo"], "`optim` cannot be used: .*pip install lomo-optim"),
    ],
)
def test_a_missing_library_is_named_before_the_model_loads(recipe, monkeypatch, flags, message):
    monkeypatch.setattr("transformers.integrations.integration_utils.is_tensorboard_available", lambda: False)
    monkeypatch.delattr(loading, "load_complete")
    with pytest.raises(InputError, match=message):
        run_recipe(recipe, flags)


@pytest.mark.parametrize("is_trusted", [False, True])
def test_remote_code_is_trusted_only_on_request(recipe, monkeypatch, is_trusted):
    def load_complete(*_, trust_remote_code, **options):
        raise LookupError(trust_remote_code)

    monkeypatch.setattr(loading, "load_complete", load_complete)
    with pytest.raises(LookupError, match=str(is_trusted)):
        run_recipe(recipe, ["--trust_remote_code"] * is_trusted)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("image_processor_options", "{max_tile: 4}", "Did you mean `max_tiles`"),
        ("image_processor_options", "{max_tiles: four}", "max_tiles"),
        ("image_processor_options", "{fit: padd}", "'pad', 'crop' or 'stretch'"),
        ("image_processor_options", "{size: {hieght: 32, width: 32}}", "height"),
        ("model_init_kwargs", "{atn_implementation: eager}", "Did you mean `attn_implementation`"),
        ("columns", "{qestion: prompt text}", "`question`"),
    ],
)
def test_a_nested_mistake_is_refused_before_anything_is_written(recipe, tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        run_recipe(recipe, [f"--{name}", text])
    assert not list(tmp_path.glob("out/*"))
