import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from transformers_vilamr.runs.journal import ReplyCache, append_entry, read_journal

ENTRIES = [{"id": "a", "text": "猫\n\u2028\r"}, {"id": "b", "text": "half a pair: \\\ud83d", "nested": {"n": 1}}]


def write(path, entries):
    for entry in entries:
        append_entry(path, entry)


def test_an_entry_can_be_read_as_soon_as_it_is_appended(tmp_path):
    path = tmp_path / "new" / "journal.jsonl"
    assert list(read_journal(path)) == []
    for count, entry in enumerate(ENTRIES, start=1):
        append_entry(path, entry)
        assert list(read_journal(path)) == ENTRIES[:count]


def test_a_run_killed_at_any_byte_resumes_to_the_same_file(tmp_path):
    path = tmp_path / "journal.jsonl"
    write(path, ENTRIES)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        finished = list(read_journal(path))
        assert finished == ENTRIES[: whole[: size + 1].count(b"\n")]
        write(path, ENTRIES[len(finished) :])
        assert path.read_bytes().strip() == whole.strip()


@pytest.mark.parametrize("damage", [b'{"id": ', b"[1]", b"\xff\xfe\x00"])
def test_a_damaged_line_is_named(tmp_path, damage):
    path = tmp_path / "journal.jsonl"
    path.write_bytes(b'{"id": "a"}\r\n\r\n' + damage + b'\n{"id": "b"}\n')
    with pytest.raises(ValueError, match=r"Line 3 of .*journal.jsonl"):
        list(read_journal(path))


@pytest.mark.parametrize("name", ["replies.jsonl", "."], ids=["journal", "folder"])
def test_a_cache_keeps_the_latest_reply_of_each_key_from_all_threads(tmp_path, name):
    with contextlib.closing(ReplyCache(tmp_path / name)) as cache, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: cache.put(f"k{number}", {"text": "first"}), range(40)))
        cache.put("k0", {"text": "second"})
        assert cache.get("k0")["text"] == "second"
    with contextlib.closing(ReplyCache(tmp_path / name)) as cache:
        assert [cache.get(f"k{number}")["text"] for number in range(40)] == ["second"] + ["first"] * 39
        assert cache.get("other") is None
