"""Two CPU processes, launched with the shipped configs, against one."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import yaml
from accelerate.state import AcceleratorState
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests import tiny
from tests.training import distributed_worker as worker
from tests.training.distributed_worker import SCENARIOS
from tests.training.runs import make_trainer, weights
from transformers_vilamr.checkpoints.loading import load_model
from transformers_vilamr.training.order.balancing import BalancedSampler
from transformers_vilamr.training.order.curriculum import EpochSampler

PROJECT = Path(__file__).parents[2]
HANG_SECONDS = 400
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
FLOAT32_SCENARIOS = [name for name in SCENARIOS if name != "lora_bfloat16"]
RESUMED_SCENARIOS = [name for name, scenario in SCENARIOS.items() if scenario.resume_from]


def launch(config, *command, processes=2, nodes=1, on_cpu=True):
    """`accelerate launch`, once for each node. A failure or a hang fails the test, and leaves no process behind."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    environment |= {"HF_HUB_OFFLINE": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", f"examples/accelerate/{config}"]
    launcher += ["--num_processes", processes, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    with tempfile.TemporaryFile("w+") as log:
        options = {"cwd": PROJECT, "env": environment, "stdout": log, "stderr": log}
        commands = [[*launcher, "--machine_rank", node, "-m", *command] for node in range(nodes)]
        launchers = [psutil.Popen(list(map(str, words)), **options) for words in commands]
        deadline = time.monotonic() + HANG_SECONDS
        try:
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                for process in launchers:
                    process.wait(max(deadline - time.monotonic(), 0))
            codes = [process.poll() for process in launchers]
        finally:
            for process in launchers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    for descendant in [*process.children(recursive=True), process]:
                        descendant.kill()
        log.seek(0)
        assert codes == [0] * nodes, f"Exit codes {codes}, where None is a hang:\n{log.read()[-8000:]}"


def launch_worker(config, parts, root, names, **options):
    launch(config, worker.__name__, parts, root, *names, **options)
    ranks = [json.loads(path.read_text()) for path in sorted(root.glob("rank-*.json"))]
    return SimpleNamespace(root=root, ranks=ranks, is_fsdp=config.startswith("fsdp"))


@pytest.fixture(scope="module")
def saved_parts(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    worker.save_parts(root)
    yield root
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="module")
def alone(saved_parts, tmp_path_factory):
    """A scenario's folder and report from this one process."""
    root = tmp_path_factory.mktemp("alone")
    return functools.cache(lambda name: (root / name, worker.run(name, saved_parts, root, use_cpu=True)))


@pytest.fixture(scope="module", params=["ddp", "fsdp2"])
def pair(request, saved_parts, tmp_path_factory):
    names = [*SCENARIOS, "epochs", "uneven", "diverging", "refusals"]
    return launch_worker(f"{request.param}.yaml", saved_parts, tmp_path_factory.mktemp(request.param), names)


def saved_weights(folder):
    return weights(load_model(folder, dtype=torch.float32))


def assert_same_model(folder, expected_folder, tolerance=2e-5):
    torch.testing.assert_close(saved_weights(folder), saved_weights(expected_folder), atol=tolerance, rtol=0)


def logged(report, key):
    return [entry[key] for entry in report["logs"] if key in entry]


def assert_same_logs(report, expected, tolerance=1e-3):
    for key in ("loss", "grad_norm", "loss/understanding", "loss/reasoning", "eval_loss"):
        assert logged(expected, key)
        assert logged(report, key) == pytest.approx(logged(expected, key), rel=tolerance), key


def rows_by_step(reports, accumulation):
    batches = [report["batches"] for report in reports]
    return [
        sorted(row for of_rank in batches for batch in of_rank[start : start + accumulation] for row in batch)
        for start in range(0, len(batches[0]), accumulation)
    ]


def assert_sharded_as_planned(report, scenario):
    whole = {key for key, is_sharded in report["is_sharded"].items() if not is_sharded}
    towers = {key for key in report["is_sharded"] if "_tower." in key or ".visual." in key}
    assert whole == (towers if scenario.settings.get("freeze_towers", True) else set())


@pytest.mark.parametrize("name", SCENARIOS)
def test_fsdp_shards_all_but_frozen_towers_and_ddp_nothing(pair, name):
    for rank in pair.ranks:
        if pair.is_fsdp:
            assert_sharded_as_planned(rank[name], SCENARIOS[name])
        else:
            assert rank[name]["wrapper"] == "DistributedDataParallel"


@pytest.mark.parametrize("name", FLOAT32_SCENARIOS)
def test_two_processes_equal_one_and_what_they_save_loads_in_one(pair, alone, name):
    folder, expected = alone(name)
    assert_same_logs(pair.ranks[0][name], expected)
    assert_same_model(pair.root / name, folder)
    checkpoint = min(path.name for path in folder.glob("checkpoint-*"))
    assert_same_model(pair.root / name / checkpoint, folder / checkpoint)


def test_a_model_that_was_just_grafted_is_saved_merged(pair):
    folder = pair.root / "lora_just_grafted"
    assert not (folder / "adapter_config.json").exists()
    merged, base = saved_weights(folder), saved_weights(folder / "base")
    changed = {name.split(".")[1] for name in base if not torch.equal(base[name], merged[name])}
    assert changed == {"connector", "language_model"}


def test_bfloat16_follows_one_process_and_keeps_the_connector_in_float32(pair, alone):
    assert logged(pair.ranks[0]["lora_bfloat16"], "loss") == pytest.approx(
        logged(alone("lora_bfloat16")[1], "loss"), rel=0.05
    )
    saved = saved_weights(pair.root / "lora_bfloat16")["model.connector.output_proj.weight"]
    assert not torch.equal(saved, saved.bfloat16().float())


@pytest.mark.parametrize("name", ["full", "stage_one"])
def test_two_ranks_share_each_steps_rows_in_the_rounds_order(pair, alone, name):
    accumulation = SCENARIOS[name].accumulation
    steps = rows_by_step([rank[name] for rank in pair.ranks], accumulation)
    assert steps == rows_by_step([alone(name)[1]], accumulation)
    rows = [row for step in steps for row in step]
    size = len(rows) // 3
    reasoning = [sum(row.startswith("r") for row in rows[start : start + size]) for start in (0, size, 2 * size)]
    assert reasoning == [round(ratio * size) for ratio in (0.4, 0.6, 0.8)]


@pytest.mark.parametrize("name", ["stage_one", "lora_just_grafted", "full_tied_with_towers", "lora_qwen_with_towers"])
def test_a_rank_with_only_text_gets_the_single_process_gradient(pair, alone, name):
    steps = [step for step, rows in enumerate(rows_by_step([rank[name] for rank in pair.ranks], 1)) if "r3" in rows]
    assert steps
    for step in steps:
        assert [rank[name]["batches"][step] for rank in pair.ranks].count(["r3"]) == 1
        expected = logged(alone(name)[1], "grad_norm")[step]
        assert logged(pair.ranks[0][name], "grad_norm")[step] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", RESUMED_SCENARIOS)
def test_resumed_in_round_two_equals_unbroken(pair, name):
    scenario = SCENARIOS[name]
    assert logged(pair.ranks[0][name], "round")[scenario.resume_from - 1 : scenario.resume_from + 1] == [2, 2]
    for rank in pair.ranks:
        assert rank[name]["resumed_batches"] == rank[name]["batches"][scenario.resume_from * scenario.accumulation :]
    assert_same_model(pair.root / f"{name}-resumed", pair.root / name, tolerance=0)


def test_resumed_in_the_second_epoch_equals_unbroken(pair):
    for rank in pair.ranks:
        batches = rank["epochs"]["batches"]
        assert batches[:3] != batches[3:6] != batches[6:]
        assert rank["epochs"]["resumed_batches"] == batches[4:]
    for name in ("epochs-resumed", "epochs-resumed-with-workers"):
        assert_same_model(pair.root / name, pair.root / "epochs", tolerance=0)


@pytest.mark.parametrize("name", FLOAT32_SCENARIOS)
def test_ranks_generate_what_one_process_does(pair, alone, name):
    first, second = (rank[name]["replies"] for rank in pair.ranks)
    # Only the first rank has a row that takes two turns.
    assert any(description is not None for _, description, _ in first)
    assert all(description is None for _, description, _ in second)
    assert sorted(first + second) == sorted(alone(name)[1]["replies"])


def test_accuracy_counts_each_row_once_and_every_rank_has_it(pair):
    for rank in pair.ranks:
        five_rows, one_row = rank["full"]["known_accuracy"]
        assert five_rows["eval_accuracy"] == 3 / 5
        assert (five_rows["eval_accuracy/understanding"], five_rows["eval_accuracy/reasoning"]) == (1, 2 / 4)
        assert one_row["eval_accuracy"] == 1


def test_rows_that_fill_up_a_last_batch_do_not_count(pair, saved_parts, tmp_path):
    expected = worker.run_uneven(saved_parts, tmp_path, use_cpu=True)
    for key in ("loss", "grad_norm", "eval_loss", "eval_entropy"):
        assert logged(expected, key)
        assert logged(pair.ranks[0]["uneven"], key) == pytest.approx(logged(expected, key), rel=1e-4), key


def test_every_rank_stops_when_one_has_a_loss_that_is_not_finite(pair):
    assert ["loss is not finite" in rank["diverging"] for rank in pair.ranks] == [True, True]


def test_launches_that_would_hang_or_lose_the_model_are_refused(pair):
    for rank in pair.ranks:
        assert len(rank["refusals"]) == 3
        for remedy, message in rank["refusals"].items():
            assert remedy in message


def test_a_model_that_is_sharded_already_is_refused(assembled, tmp_path, monkeypatch):
    model, processor = assembled
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
    try:
        fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    finally:
        torch.distributed.destroy_process_group()
    with pytest.raises(ValueError, match="sharded already"):
        make_trainer(model, processor, tmp_path)


def test_ranks_get_similar_token_counts():
    lengths = torch.randint(50, 1000, (640,), generator=torch.Generator().manual_seed(0)).tolist()
    order = EpochSampler([None] * len(lengths))
    balanced = list(BalancedSampler(order, lengths, batch_size=8, step_size=32))

    def waiting(rows):
        """The share of their time that four ranks spend waiting for the slowest."""
        tokens = torch.tensor([lengths[row] for row in rows]).view(-1, 4, 8).sum(-1).float()
        return 1 - tokens.mean() / tokens.amax(-1).mean()

    assert waiting(balanced) < 0.02 < 0.1 < waiting(order)
    assert torch.equal(*(torch.tensor(list(rows)).view(-1, 32).sort().values for rows in (balanced, order)))


def test_the_train_command_takes_steps_on_two_nodes(checkpoint, tmp_path):
    tiny.image().save(tmp_path / "blocks.png")
    rows = [{"image": "blocks.png", "question": f"What is {index}?", "answer": "Blocks."} for index in range(8)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = {
        "model_name_or_path": checkpoint,
        "dataset_name": str(tmp_path / "rows.jsonl"),
        "output_dir": str(tmp_path / "out"),
        "per_device_train_batch_size": 2,
        "use_peft": True,
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    launch("ddp_multi_node.yaml", "transformers_vilamr.cli", "train", tmp_path / "recipe.yaml", nodes=2)
    # One process would take four steps.
    assert [path.name for path in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-2"]
    assert all(weight.any() for name, weight in saved_weights(tmp_path / "out").items() if "lora_B" in name)


def test_the_fsdp2_configs_differ_only_in_their_nodes():
    one, several, ddp_several = (
        yaml.safe_load((PROJECT / "examples" / "accelerate" / f"{name}.yaml").read_text())
        for name in ("fsdp2", "fsdp2_multi_node", "ddp_multi_node")
    )
    assert several == ddp_several | {key: one[key] for key in ("distributed_type", "fsdp_config")}


@pytest.mark.equivalence
@pytest.mark.skipif(not torch.cuda.is_available(), reason="Unpatched, accelerate runs FSDP only on an accelerator.")
def test_unpatched_fsdp2_on_one_gpu_equals_no_fsdp(saved_parts, tmp_path):
    (tmp_path / "fsdp").mkdir()
    launched = launch_worker("fsdp2.yaml", saved_parts, tmp_path / "fsdp", SCENARIOS, processes=1, on_cpu=False)
    for name, report in launched.ranks[0].items():
        assert_sharded_as_planned(report, SCENARIOS[name])
        expected = worker.run(name, saved_parts, tmp_path / "plain")
        if name in FLOAT32_SCENARIOS:
            assert_same_logs(report, expected, tolerance=5e-3)
            assert_same_model(launched.root / name, tmp_path / "plain" / name, tolerance=2e-4)
        else:
            assert logged(report, "loss") == pytest.approx(logged(expected, "loss"), rel=0.05)
        if name in RESUMED_SCENARIOS:
            assert_same_model(launched.root / f"{name}-resumed", launched.root / name, tolerance=2e-4)
