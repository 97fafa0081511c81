"""Ctrl-C, a kill or a full disk, at any point of a save, leaves the last good state, and the same command resumes."""

import contextlib
import functools
import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from peft import LoraConfig
from transformers import TrainerState

import transformers_vilamr as vilamr
from tests import tiny
from tests.training.runs import make_trainer, pooled_rows, weights
from transformers_vilamr.building import named_model
from transformers_vilamr.checkpoints import adapters, loading, resuming, saving
from transformers_vilamr.training.batches.feature_cache import FeatureCache
from transformers_vilamr.training.recipes.run import run_recipe
from transformers_vilamr.training.trainer import ViLaMRTrainer

KINDS = ["adapter", "merged", "full"]


@pytest.fixture
def make_recipe(parts, checkpoint, tmp_path, monkeypatch):
    """A run of 4 steps, which ends in the middle of an epoch, into tmp_path / "out"."""
    monkeypatch.setattr(named_model, "graft", functools.partial(vilamr.graft, parts.smolvlm, parts.conv_tower))
    tiny.image().save(tmp_path / "photo.png")
    rows = [json.dumps(row | {"images": ["photo.png"], "pool": None}) for row in pooled_rows(2, 4)]
    (tmp_path / "train.jsonl").write_text("\n".join(rows))

    def make(kind):
        settings = {
            "model_name_or_path": None if kind == "merged" else checkpoint,
            "dataset_name": str(tmp_path / "train.jsonl"),
            "output_dir": str(tmp_path / "out"),
            "use_peft": kind != "full",
            "per_device_train_batch_size": 2,
            "lr_scheduler_type": "constant",
            "learning_rate": 0.01,
            "max_steps": 4,
            "save_steps": 2,
            "save_total_limit": 1,
            "dtype": "float32",
            "use_cpu": not torch.cuda.is_available(),
            "bf16": False,
            "disable_tqdm": True,
        }
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(settings))
        return tmp_path / "recipe.yaml"

    return make


def saved_weights(folder):
    return weights(loading.load_model(folder, dtype=torch.float32))


def assert_holds(folder, expected):
    torch.testing.assert_close(saved_weights(folder), expected, atol=1e-4, rtol=0)
    assert not list(folder.rglob("_*"))


def model_files(folder):
    """What `from_pretrained` reads, or None if it finds no model."""
    if not any((folder / name).exists() for name in saving.MODEL_CONFIGS):
        return None
    return {path.name: path.read_bytes() for path in folder.glob("[!_]*") if path.is_file()}


@contextlib.contextmanager
def before_each_file_operation(callback):
    """Renames, removals and Python's own writes: the points between which a kill can fall."""
    is_inside = False

    def watched(function):
        def call(*args, **kwargs):
            nonlocal is_inside
            mode = kwargs.get("mode", args[1] if len(args) > 1 else "r")
            if not is_inside and (function.__name__ != "open" or "w" in mode):
                is_inside = True
                try:
                    callback()
                finally:
                    is_inside = False
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink", "remove", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr("builtins.open", watched(io.open))
        patch.setattr(io, "open", watched(io.open))
        yield


@contextlib.contextmanager
def room_for(size):
    """A real failed write, in whichever library is writing: no file may grow past this size."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def states_during(action, folder, copies):
    """Copies of `folder`, as a kill would leave it at each point of `action` at which it has changed."""
    states, listings = [], [None]

    def copy():
        listings.append(sorted(folder.rglob("*")))
        if listings[-1] != listings[-2]:
            states.append(shutil.copytree(folder, copies / str(len(states)), copy_function=shutil.copyfile))

    with before_each_file_operation(copy):
        action()
    return states


@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_anywhere_in_a_run_over_an_earlier_model(make_recipe, tmp_path, kind):
    recipe, out = make_recipe(kind), tmp_path / "out"
    run_recipe(recipe, ["--seed", "1", "--max_steps", "1"])
    command, earlier = (recipe, ["--overwrite_output_dir"]), model_files(out)
    states = states_during(lambda: run_recipe(*command), out, tmp_path / "states")
    expected, finished = saved_weights(out), model_files(out)
    assert len(states) > 30

    steps = []
    for state in states:
        assert model_files(state) in (earlier, finished, None)
        if model_files(state) is None:  # The files are being moved.
            saving.finish_save(again := shutil.copytree(state, state.with_suffix(".again")))
            assert model_files(again) == finished
        checkpoint = resuming.last_checkpoint(state)
        steps.append(int(checkpoint.name.removeprefix("checkpoint-")) if checkpoint else 0)
    assert steps[steps.index(0) :] == sorted(steps[steps.index(0) :]), "A finished checkpoint was lost."

    in_second_checkpoint, being_moved = steps.index(4) - 2, [model_files(state) for state in states].index(None) + 3
    for index in (in_second_checkpoint, being_moved):
        shutil.rmtree(out)
        states[index].rename(out)
        trainer = run_recipe(*command)
        assert (trainer._initial_global_step, trainer.state.global_step) == (steps[index], 4)
        assert_holds(out, expected)


@pytest.mark.parametrize(
    ("kind", "owner", "method", "size", "kept"),
    [
        ("merged", adapters.AdapterSaver, "write_base", 20_000, None),
        ("adapter", ViLaMRTrainer, "_save_checkpoint", 20_000, "checkpoint-2"),
        ("full", ViLaMRTrainer, "_save_optimizer_and_scheduler", 20_000, "checkpoint-2"),
        ("adapter", TrainerState, "save_to_json", 300, "checkpoint-2"),
        ("merged", adapters.AdapterSaver, "save_merged", 200_000, "checkpoint-4"),
    ],
)
def test_a_full_disk_is_one_line_and_the_run_resumes(
    make_recipe, tmp_path, monkeypatch, kind, owner, method, size, kept
):
    recipe, out, original = make_recipe(kind), tmp_path / "out", getattr(owner, method)
    run_recipe(recipe, ["--output_dir", str(tmp_path / "unbroken")])

    def on_a_full_disk(*args, **kwargs):
        with room_for(size) if not kept or resuming.last_checkpoint(out) else contextlib.nullcontext():
            return original(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="If the disk is full"):
        patch.setattr(owner, method, on_a_full_disk)
        run_recipe(recipe)
    assert {path.name for path in out.iterdir()} - {"base"} == {"_unfinished", kept} - {None}
    run_recipe(recipe)
    assert_holds(out, saved_weights(tmp_path / "unbroken"))


KILLED_IN_A_CHECKPOINT = """
import os, signal, sys
from transformers import TrainerState
from transformers_vilamr.cli import main

save = TrainerState.save_to_json

def save_half(state, path):
    save(state, path)
    if state.global_step == 4:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)

TrainerState.save_to_json = save_half
main()
"""


def test_a_real_kill_in_the_last_file_of_a_checkpoint(make_recipe, tmp_path, capsys):
    recipe = make_recipe("adapter")
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_A_CHECKPOINT, "train", recipe], check=False)
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(ValueError, match="not a finished checkpoint"):
        run_recipe(recipe, ["--resume_from_checkpoint", str(tmp_path / "out/checkpoint-4")])
    run_recipe(recipe)
    assert f"Resuming from {tmp_path / 'out/checkpoint-2'}" in capsys.readouterr().out
    run_recipe(recipe, ["--output_dir", str(tmp_path / "unbroken")])
    assert_holds(tmp_path / "out", saved_weights(tmp_path / "unbroken"))


def test_ctrl_c_anywhere_in_a_save_leaves_one_whole_model(tmp_path):
    earlier = {"config.json": b"0", "model.safetensors": b"0", "adapter_model.safetensors": b"0", "notes.txt": b"0"}
    new = {"config.json": b"1", "model-1-of-2.safetensors": b"1", "model-2-of-2.safetensors": b"1"}
    outcomes = []
    for point in range(20):
        (folder := tmp_path / str(point)).mkdir()
        for name, content in earlier.items():
            (folder / name).write_bytes(content)
        operations = iter(range(100))

        def interrupt(operations=operations, point=point):
            if next(operations) == point:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt), before_each_file_operation(interrupt):  # noqa: SIM117
            with saving.staged(folder) as staging:
                for name, content in new.items():
                    (staging / name).write_bytes(content)
        outcomes.append([earlier, new | {"notes.txt": b"0"}].index(model_files(folder)))
        assert not list(folder.glob("_*"))
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}


@pytest.mark.parametrize("exists", [False, True], ids=["new folder", "empty folder"])
def test_a_grafted_or_merged_model_appears_whole_or_not_at_all(grafted, tmp_path, exists):
    (root := tmp_path / "root").mkdir()
    if exists:
        (root / "out").mkdir()
    with room_for(20_000), pytest.raises(OSError, match="If the disk is full"):
        saving.save_whole(root / "out", *grafted)
    assert list(root.rglob("*")) == [root / "out"] * exists

    states = states_during(lambda: saving.save_whole(root / "out", *grafted), root, tmp_path / "states")
    finished = model_files(root / "out")
    assert b'from_pretrained("out")' in finished["README.md"]
    assert all(model_files(state / "out") in (None, finished) for state in states)
    for state in states[1::3]:
        with contextlib.suppress(FileExistsError):  # It was written already, and only had to be moved.
            saving.save_whole(state / "out", *grafted)
        assert model_files(state / "out") == finished
        assert not list(state.rglob("_*"))


def test_an_earlier_adapter_never_meets_another_base(parts, tmp_path):
    def start(donor):
        model, processor = vilamr.graft(donor, parts.conv_tower, dtype=torch.float32)
        trainer = make_trainer(model, processor, tmp_path, peft_config=LoraConfig(), max_steps=1)
        trainer.train()
        return trainer

    start(parts.smolvlm).save_model()
    earlier = model_files(tmp_path)
    start(parts.llava)
    assert model_files(tmp_path) == earlier
    assert not list(tmp_path.glob("adapter/adapter_*"))


def test_the_feature_cache_does_without_an_entry_that_it_cannot_write(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers_vilamr.training.batches.feature_cache._DISK_LEFT_FREE", 0)
    cache, entry = FeatureCache(tmp_path, 10**6), {"features": torch.arange(1000.0)}
    for size in (1000, 0):  # With no room at all, the count of bytes is lost too.
        with room_for(size):
            cache.put("a", entry)
        assert cache.get("a") is None
    assert not list(Path(tmp_path).glob("*.features*"))
    (later := FeatureCache(tmp_path, 10**6)).put("a", entry)
    torch.testing.assert_close(later.get("a"), entry)


@pytest.mark.parametrize("name", ["README.md", "base/notes.txt", "checkpoint-9/model.safetensors", "config.json"])
def test_train_overwrites_nothing_unasked(make_recipe, tmp_path, name):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True)
    path.write_text("Mine.")
    for flags in ([], ["--resume_from_checkpoint", "true"]):
        with pytest.raises(ValueError, match="--overwrite_output_dir"):
            run_recipe(make_recipe("merged"), flags)
    assert [file.read_text() for file in (tmp_path / "out").rglob("*") if file.is_file()] == ["Mine."]


def test_overwriting_replaces_the_model_and_keeps_the_users_files(make_recipe, tmp_path):
    recipe, out = make_recipe("merged"), tmp_path / "out"
    run_recipe(recipe, ["--max_steps", "1"])
    names = ["model.safetensors.bak", "model-best-of-3.safetensors", "adapter/notes.txt", "base/notes.txt"]
    names += ["README.md", "checkpoint-1-best/model.safetensors"]
    run_recipe(recipe, ["--overwrite_output_dir", "--max_steps", "2"])
    assert "Steps: 2," in (out / "README.md").read_text()
    for name in names:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("- vilamr train recipe.yaml")
    run_recipe(recipe, ["--overwrite_output_dir", "--max_steps", "1", "--save_total_limit", "0"])
    assert [(out / name).read_text() for name in names] == ["- vilamr train recipe.yaml"] * len(names)
    with pytest.raises(ValueError, match="this run could delete"):
        run_recipe(recipe, ["--overwrite_output_dir", "--model_name_or_path", str(out / "checkpoint-1")])
    assert resuming.checkpoints(out) == [out / "checkpoint-1"]


def test_a_run_that_diverges_leaves_the_model_and_checkpoints_that_it_was_to_overwrite(make_recipe, tmp_path):
    recipe, out = make_recipe("full"), tmp_path / "out"
    run_recipe(recipe, ["--max_steps", "1"])
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    flags = ["--overwrite_output_dir", "--save_steps", "1", "--learning_rate", "1e30"]
    with pytest.raises(ValueError, match="Training has diverged"):
        run_recipe(recipe, flags)
    assert resuming.checkpoints(out / "diverged")
    after = {path: path.read_bytes() for path in out.rglob("*") if path.is_file() and "diverged" not in path.parts}
    assert after == before


def test_a_run_that_is_told_not_to_resume_does_not(make_recipe, tmp_path):
    recipe, flags = make_recipe("adapter"), ["--max_steps", "1", "--resume_from_checkpoint", "False"]
    run_recipe(recipe, flags)
    saving.remove_model(tmp_path / "out")
    with pytest.raises(ValueError, match="holds checkpoints"):
        run_recipe(recipe, flags)
    assert run_recipe(recipe, [*flags, "--overwrite_output_dir"])._initial_global_step == 0


def test_overwriting_with_other_settings_starts_anew_and_a_refusal_deletes_nothing(make_recipe, tmp_path, monkeypatch):
    recipe, out = make_recipe("full"), tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("transformers_vilamr.training.trainer.save_final", mock.Mock(side_effect=KeyboardInterrupt))
        run_recipe(recipe, ["--overwrite_output_dir"])
    assert run_recipe(recipe, ["--overwrite_output_dir", "--weight_decay", "0.1"])._initial_global_step == 0
    with pytest.raises(ValueError, match="holds a whole model"):
        run_recipe(recipe, ["--overwrite_output_dir", "--use_peft"])
    assert resuming.last_checkpoint(out) == out / "checkpoint-4"

    layout = out / "checkpoint-4/run_layout.json"
    layout.write_text(json.dumps(json.loads(layout.read_text()) | {"format_version": 2}))
    with pytest.raises(ValueError, match="newer transformers-vilamr"):
        resuming.check_layout(layout.parent, {})
