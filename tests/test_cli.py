import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModel, AutoProcessor
from typer.testing import CliRunner

import transformers_vilamr as vilamr
from tests import tiny
from tests.training.runs import pooled_rows
from transformers_vilamr import cli
from transformers_vilamr.cli import app
from transformers_vilamr.errors import InputError, blaming_input, printable
from transformers_vilamr.training.recipes.settings import read_recipe, to_arguments

RECIPES = sorted((Path(__file__).parents[1] / "examples/recipes").glob("*.yaml"))


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def data(photo):
    rows = [json.dumps(row | {"images": [photo.name]}) for row in pooled_rows()]
    (photo.parent / "train.jsonl").write_text("\n".join(rows))
    return photo.parent / "train.jsonl"


def test_ask_streams_the_description_then_the_reply(checkpoint, photo):
    arguments = ["ask", photo, "Why?", "--model", checkpoint, "--choice", "red", "--choice", "green"]
    arguments += ["--max-new-tokens", 8, "--max-description-tokens", 8]
    example = {"image": photo, "question": "Why?", "choices": ["red", "green"]}
    model, processor = AutoModel.from_pretrained(checkpoint), AutoProcessor.from_pretrained(checkpoint)
    [reply] = vilamr.generate(model, processor, [example], max_new_tokens=8, max_description_tokens=8)
    assert run(*arguments) == printable(f"Description: {reply.description}\n\nReply: {reply.text}\n", keep="\n\t")
    assert vilamr.Reply(**json.loads(run(*arguments, "--json"))) == reply
    assert json.loads(run(*arguments, "--json", "--strategy", "cod+cot"))["strategy"] == "cod+cot"


def test_graft_and_assemble_write_what_python_builds(parts, grafted, tmp_path):
    run("graft", parts.smolvlm, "--conv-tower", parts.conv_tower, "--output", tmp_path / "graft", "--dtype", "float32")
    saved = AutoModel.from_pretrained(tmp_path / "graft"), AutoProcessor.from_pretrained(tmp_path / "graft")
    assert torch.equal(tiny.logits(*saved), tiny.logits(*grafted))

    arguments = ["assemble", "--language-model", parts.language_model, "--vision-tower", parts.vision_tower]
    arguments += [
        "--conv-tower",
        parts.conv_tower,
        "--spatial-merge-size",
        2,
        "--no-gate",
        "--output",
        tmp_path / "new",
    ]
    run(*arguments)
    assert AutoProcessor.from_pretrained(tmp_path / "new").image_seq_length == 24 + 4
    assert AutoModel.from_pretrained(tmp_path / "new").model.connector.gate is None
    with pytest.raises(FileExistsError):
        run(*arguments)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_each_recipe_trains_a_model_that_answers(recipe, checkpoint, data, photo, tmp_path):
    if "qlora" in recipe.stem:
        pytest.importorskip("bitsandbytes")
    overrides = ["--model_name_or_path", checkpoint, "--dataset_name", data, "--output_dir", tmp_path / "out"]
    run(
        "train",
        recipe,
        *overrides,
        "--max_steps",
        3,
        "--per_device_train_batch_size",
        2,
        "--gradient_accumulation_steps",
        1,
    )
    tuned = AutoModel.from_pretrained(tmp_path / "out")
    assert not torch.equal(
        *(
            tiny.logits(model, AutoProcessor.from_pretrained(checkpoint))
            for model in (tuned, AutoModel.from_pretrained(checkpoint))
        )
    )
    reply = json.loads(
        run(
            "ask",
            photo,
            "Why?",
            "--model",
            tmp_path / "out",
            "--json",
            "--max-new-tokens",
            2,
            "--max-description-tokens",
            2,
        )
    )
    assert reply["strategy"] == ("cod" if recipe.stem == "stage1" else "cot")


def test_train_resumes_never_overwrites_and_merges(checkpoint, data, tmp_path):
    recipe, out = tmp_path / "recipe.yaml", tmp_path / "out"
    recipe.write_text(
        f"model_name_or_path: {checkpoint}\ndataset_name: {data}\noutput_dir: {out}\nuse_peft: true\nsave_steps: 2\n"
        "image_processor_options: {max_tiles: 4}"
    )
    run("train", recipe)
    finished = tiny.logits(AutoModel.from_pretrained(out), AutoProcessor.from_pretrained(out))
    with pytest.raises(ValueError, match="holds a model already"):
        run("train", recipe)

    for path in [out / "adapter_config.json", *out.glob("checkpoint-[3-9]/trainer_state.json")]:
        path.unlink()
    with pytest.raises(ValueError, match="`lora_r` 16, not 4"):
        run("train", recipe, "--lora_r", 4)
    assert "Resuming from" in run("train", recipe)
    run("merge", out, "--output", tmp_path / "merged")
    merged = AutoModel.from_pretrained(tmp_path / "merged"), AutoProcessor.from_pretrained(tmp_path / "merged")
    assert merged[1].image_processor.max_tiles == 4
    torch.testing.assert_close(tiny.logits(*merged), finished, atol=2e-3, rtol=0)


def test_recipe_values_and_misspelt_keys(tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text("learning_rate: 5e-5\nreasoning_ratios: [0.3, 0.5]\nlora_r: 4")
    _, model_args, args = to_arguments(read_recipe(recipe, ["--lora_r", "8"]))
    assert (args.learning_rate, args.reasoning_ratios, model_args.lora_r) == (5e-5, [0.3, 0.5], 8)
    [options, *_] = to_arguments(read_recipe(recipe, ["--image_processor_options", '{"max_tiles": 4}']))
    assert options.image_processor_options == {"max_tiles": 4}
    with pytest.raises(ValueError, match=r"`round_sise` is not a setting\. Did you mean `round_size`"):
        to_arguments(read_recipe(recipe, ["--round_sise", "8"]))
    recipe.write_text("lerning_rate: 1")
    with pytest.raises(ValueError, match="Did you mean `learning_rate`"):
        to_arguments(read_recipe(recipe, []))


@pytest.fixture
def main(monkeypatch):
    """Runs the command's entry point in this process, without the settings that it makes for a process of its own."""
    monkeypatch.setattr(cli, "quiet_libraries", lambda: None)

    def main(*arguments):
        monkeypatch.setattr("sys.argv", ["vilamr", *map(str, arguments)])
        cli.main()

    return main


def test_running_out_of_memory_is_one_line(main, monkeypatch):
    monkeypatch.setattr(cli, "app", mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of\nmemory.")))
    with pytest.raises(SystemExit, match=r"Error: CUDA out of memory\."):
        main()


@pytest.mark.parametrize("error", [ValueError, ImportError, TypeError])
def test_a_bug_of_ours_keeps_its_traceback(main, monkeypatch, data, error):
    monkeypatch.setattr("transformers_vilamr.data.record.to_answer", mock.Mock(side_effect=error("ours")))
    with pytest.raises(error, match=r"^ours$"):
        main("check", data, "--no-training")


def test_a_value_error_of_ours_passes_through_a_block_that_blames_the_input(assembled):
    with pytest.raises(ValueError, match="exactly one of") as caught, blaming_input("It cannot be used"):
        assembled[0]()
    assert not isinstance(caught.value, InputError)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ask {photo} Why? --model {empty}", "cannot be loaded"),
        ("ask {photo} Why? --model {parts.language_model}", "cannot be loaded"),
        ("ask {photo} Why? --model no:such:name", "no:such:name"),
        ("ask {photo} Why? --model {bad_adapter}", "cannot be loaded"),
        ("graft {empty} --output {out}", "cannot be loaded"),
        ("assemble --language-model {empty} --vision-tower {parts.vision_tower} {rest}", "cannot be loaded"),
        ("assemble --language-model {parts.language_model} --vision-tower {empty} {rest}", "cannot be loaded"),
        ("check {data} --model {empty}", "cannot be loaded"),
        ("check {data} --model {checkpoint} --reasoning-ratio 7", "reasoning_ratios|1 problem"),
        ("train {recipe} --eval_strategy sometimes", "sometimes"),
        ("train {recipe} --eval_strategy epoch", "eval_dataset"),
        ("train {recipe} --bf16 --fp16", "bf16"),
        ("train {recipe} --attn_implementation quick", "quick"),
        ("train {recipe} --use_peft --lora_target_modules nowhere", "target_modules"),
    ],
)
def test_a_mistake_that_a_library_finds_is_one_line(main, parts, checkpoint, photo, data, tmp_path, command, message):
    empty, bad_adapter, out, recipe = (tmp_path / name for name in ("empty", "adapter", "out", "recipe.yaml"))
    empty.mkdir()
    bad_adapter.mkdir()
    (bad_adapter / "adapter_config.json").write_text("{")
    recipe.write_text(f"model_name_or_path: {checkpoint}\ndataset_name: {data}\noutput_dir: {out}")
    rest = f"--conv-tower {parts.conv_tower} --output {out}"
    places = {"empty": empty, "bad_adapter": bad_adapter, "out": out, "recipe": recipe, "rest": rest}
    with pytest.raises(SystemExit, match=f"^Error: .*({message})"):
        main(*command.format(parts=parts, checkpoint=checkpoint, photo=photo, data=data, **places).split())


def test_only_the_command_sets_a_recipes_variables(main, tmp_path, monkeypatch):
    monkeypatch.setenv("RECIPE_VARIABLE", "before")
    (recipe := tmp_path / "recipe.yaml").write_text("seed: 1\nenv: {RECIPE_VARIABLE: 010}")
    read_recipe(recipe)
    assert os.environ["RECIPE_VARIABLE"] == "before"
    with pytest.raises(SystemExit, match="names no data"):
        main("train", recipe, "--output_dir", tmp_path / "out")
    assert os.environ["RECIPE_VARIABLE"] == "010"
