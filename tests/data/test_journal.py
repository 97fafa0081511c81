import pytest

from transformers_vilamr.runs.journal import Journal, read_journal

ENTRIES = [{"id": "a", "text": "猫\n\u2028\r"}, {"id": "b", "text": "half a pair: \\\ud83d", "nested": {"n": 1}}]


def write(path, entries):
    with Journal(path) as journal:
        for entry in entries:
            journal.append(entry)


def test_an_entry_can_be_read_as_soon_as_it_is_appended(tmp_path):
    path = tmp_path / "new" / "journal.jsonl"
    assert list(read_journal(path)) == []
    with Journal(path) as journal:
        for count, entry in enumerate(ENTRIES, start=1):
            journal.append(entry)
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
        assert path.read_bytes() == whole


@pytest.mark.parametrize("damage", [b'{"id": ', b"[1]", b"\xff\xfe\x00"])
def test_a_damaged_line_is_named(tmp_path, damage):
    path = tmp_path / "journal.jsonl"
    path.write_bytes(b'{"id": "a"}\r\n\r\n' + damage + b'\n{"id": "b"}\n')
    with pytest.raises(ValueError, match=r"Line 3 of .*journal.jsonl"):
        list(read_journal(path))
