import contextlib
import errno
import os
import threading
import time
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from tests import tiny
from tests.training.runs import loss_and_gradients, make_trainer
from transformers_vilamr.training.batches.feature_cache import CacheWriter, FeatureCache

ENTRY = {"features": torch.arange(1000.0)}
ROOM_FOR_TWO = 9000


@pytest.fixture(autouse=True)
def any_disk_has_room(monkeypatch):
    monkeypatch.setattr("transformers_vilamr.training.batches.feature_cache._DISK_LEFT_FREE", 0)


def stored(directory):
    return sorted(path.stem for path in Path(directory).glob("*.features"))


def test_the_budget_holds_across_writers_and_older_runs_make_way(tmp_path):
    first, second = FeatureCache(tmp_path, ROOM_FOR_TWO), FeatureCache(tmp_path, ROOM_FOR_TWO)
    for cache, key in ((first, "a"), (second, "b"), (first, "c")):
        cache.put(key, ENTRY)
    assert stored(tmp_path) == ["a", "b"]

    later = FeatureCache(tmp_path, ROOM_FOR_TWO)
    torch.testing.assert_close(later.get("a"), ENTRY)
    later.put("c", ENTRY)
    later.put("d", ENTRY)
    assert stored(tmp_path) == ["a", "c"]


def test_an_interrupted_write_is_never_read(tmp_path, monkeypatch):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise KeyboardInterrupt

    cache = FeatureCache(tmp_path, ROOM_FOR_TWO)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "write_bytes", write_half)
        cache.put("a", ENTRY)
    assert stored(tmp_path) == []
    (tmp_path / "b.features").write_bytes(b"as a power cut leaves it")
    assert cache.get("a") is cache.get("b") is None


@pytest.mark.equivalence
def test_other_weights_preprocessing_or_content_miss_the_cache(assembled, tmp_path):
    model, processor = assembled
    tiny.image(0).save(path := tmp_path / "a.png")
    rows = [{"image": path, "question": "Why?", "answer": "So."}]

    def entries_after_a_step():
        cached, live = (
            make_trainer(model, processor, tmp_path, rows, num_train_epochs=2, feature_cache_gb=size) for size in (1, 0)
        )
        torch.testing.assert_close(loss_and_gradients(cached, [[0]]), loss_and_gradients(live, [[0]]))
        return len(stored(cached.data_collator.cache.directory))

    assert entries_after_a_step() == entries_after_a_step() == 1
    model.model.conv_tower.stem[0].weight.data[0] += 1
    assert entries_after_a_step() == 2
    processor.image_processor.fit = "stretch"
    assert entries_after_a_step() == 3
    tiny.image(1).save(path)
    assert entries_after_a_step() == 4


@pytest.mark.parametrize(
    ("settings", "entries"),
    [({}, 0), ({"num_train_epochs": 2}, 4), ({"num_train_epochs": 2, "freeze_towers": False}, 0)],
)
def test_only_a_frozen_towers_recurring_images_are_stored(assembled, tmp_path, settings, entries):
    rows = [{"image": tiny.image(seed), "question": "Why?", "answer": "So."} for seed in range(4)]
    make_trainer(*assembled, tmp_path, rows, feature_cache_dir=str(tmp_path / "cache"), **settings).train()
    assert len(stored(tmp_path / "cache")) == entries


def fail_with(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_cache_that_cannot_be_written_is_still_read(tmp_path, monkeypatch, caplog, code):
    FeatureCache(tmp_path, ROOM_FOR_TWO).put("a", ENTRY)
    monkeypatch.setattr(Path, "write_text", fail_with(code))
    monkeypatch.setattr(os, "utime", fail_with(code))
    cache = FeatureCache(tmp_path, ROOM_FOR_TWO)
    cache.put("b", ENTRY)
    torch.testing.assert_close(cache.get("a"), ENTRY)
    assert stored(tmp_path) == ["a"]
    [warning] = caplog.messages
    assert os.strerror(code) in warning


def test_a_run_goes_on_without_a_cache_that_cannot_be_made(assembled, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.delenv("VILAMR_FEATURE_CACHE")
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "file"))
    without, with_bad = (make_trainer(*assembled, tmp_path, feature_cache_gb=size) for size in (0, 1))
    torch.testing.assert_close(loss_and_gradients(with_bad, [[0, 4]]), loss_and_gradients(without, [[0, 4]]))


def test_a_damaged_ledger_does_not_end_the_run(tmp_path):
    cache = FeatureCache(tmp_path, ROOM_FOR_TWO)
    (tmp_path / "bytes-used").write_bytes(bytes(4))
    cache.put("a", ENTRY)
    FeatureCache(tmp_path, ROOM_FOR_TWO).put("b", ENTRY)
    assert stored(tmp_path) == ["b"]


def test_a_slow_disk_holds_up_no_step_until_the_queue_is_full(tmp_path, monkeypatch):
    cache, disk_is_ready = FeatureCache(tmp_path, 10**6), threading.Event()
    put = cache.put
    monkeypatch.setattr(cache, "put", lambda *entry: disk_is_ready.wait(10) and put(*entry))
    writer = CacheWriter(cache, most_bytes=ROOM_FOR_TWO)
    writer.put("a", ENTRY)
    writer.put("b", ENTRY)
    assert stored(tmp_path) == [] and writer.get("a") is ENTRY

    third = threading.Thread(target=writer.put, args=("c", ENTRY))
    third.start()
    third.join(0.05)
    assert third.is_alive()
    disk_is_ready.set()
    third.join()
    writer.flush()
    assert stored(tmp_path) == ["a", "b", "c"]
    torch.testing.assert_close(writer.get("a"), ENTRY)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_run_ends_with_all_its_features_written_by_another_thread(assembled, tmp_path, monkeypatch, is_interrupted):
    put, threads = FeatureCache.put, set()

    def slow_put(*arguments):
        threads.add(threading.current_thread())
        time.sleep(0.1)
        put(*arguments)

    class Interrupt(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    monkeypatch.setattr(FeatureCache, "put", slow_put)
    rows = [{"image": tiny.image(seed), "question": "Why?", "answer": "So."} for seed in range(4)]
    options = {"callbacks": [Interrupt()] * is_interrupted}
    trainer = make_trainer(*assembled, tmp_path, rows, trainer_options=options, num_train_epochs=2)
    with pytest.raises(KeyboardInterrupt) if is_interrupted else contextlib.nullcontext():
        trainer.train()
    assert len(stored(trainer.data_collator.cache.directory)) == 4
    assert threading.main_thread() not in threads
