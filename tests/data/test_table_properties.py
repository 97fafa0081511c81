"""Seeded properties of the readers and the record. FUZZ_EXAMPLES=5000 makes a round of fuzzing of them."""

import contextlib
import datetime
import functools
import json
import os
import tempfile
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import transformers_vilamr as vilamr
from tests.data.tables import rewrite_part, save
from transformers_vilamr.data.cells import LETTERS
from transformers_vilamr.data.columns import FIELDS
from transformers_vilamr.data.record import to_record
from transformers_vilamr.data.tables import read_rows
from transformers_vilamr.data.tables.cell_formats import as_typed

seeded = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 25)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
AWKWARD = ['"', "'", ",", ";", "\t", "\n", "|", " ", "[", "]", "{", "}", ":", "\\", "None", "NA", "007", "A", "b", "1"]
awkward = st.lists(st.sampled_from([*AWKWARD, "=", "é", "猫", "😀", "question"]), max_size=8).map("".join)
cells = (awkward | st.text(st.characters(exclude_categories=["C"]))).map(str.strip)
anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | awkward
    | st.text(st.characters())
    | st.sampled_from(["user", "assistant", "human", "gpt", "text", "image", "<image>", "a.png", "\ud83d"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["role", "content", "type", "text", "from", "value", "path", "bytes", "array", "A", "B"]),
            inner,
        )
        | inner.map(json.dumps)
    ),
    max_leaves=8,
)
any_rows = st.dictionaries(st.sampled_from([*FIELDS, "image", "A", "B", "image_1", "video", "x"]), anything, max_size=4)
edits = st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 8), st.binary(max_size=3) | awkward.map(str.encode)))


@contextlib.contextmanager
def scratch(name):
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, name)


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.xlsx", "t.json", "t.jsonl.gz"])
@seeded
@given(st.lists(st.fixed_dictionaries({"question": cells.filter(bool), "answer": cells}), min_size=1, max_size=4))
@example([{"question": "question;", "answer": ";"}])
def test_saved_cells_come_back(name, rows):
    with scratch(name) as path:
        assert list(read_rows(save(path, rows))) == rows


@seeded
@given(st.lists(cells, min_size=1, max_size=5), st.sampled_from([json.dumps, repr]))
def test_options_typed_into_a_cell_equal_the_list(options, spell):
    assert to_record({"choices": spell(options)}, 0) == to_record({"choices": options}, 0)


@seeded
@given(st.lists(st.from_regex(r"[a-z]{2,5}", fullmatch=True), min_size=2, max_size=26, unique=True), st.data())
def test_an_answer_by_letter_or_text_is_the_same_choice(options, data):
    letter, text = data.draw(st.sampled_from(list(zip(LETTERS, options, strict=False))))
    columns = dict(data.draw(st.permutations(list(zip(LETTERS, options, strict=False)))))
    for answer in (letter, letter.lower(), text, text.upper()):
        record = to_record(columns | {"answer": answer}, 0)
        assert (record["choices"], record["answer"]) == (options, letter)


@seeded
@given(any_rows)
def test_any_row_is_refused_by_name_or_gives_a_record_that_loads_as_itself(row):
    try:
        [record] = vilamr.load_examples([row])
    except ValueError as error:
        assert str(error).startswith("Row 1")
    else:
        assert vilamr.load_examples([record])[0] == record


@functools.cache
def sound_file(name):
    rows = [{"question": f"Größe {n}?", "options": '["x", "y"]', "answer": "A", "level": n / 2} for n in range(3)]
    with scratch(name) as path:
        return save(path, rows).read_bytes()


def damaged(content, changes):
    for place, removed, added in changes[:4]:
        place %= len(content) + 1
        content = content[:place] + added + content[place + removed :]
    return content


@pytest.mark.parametrize(
    ("name", "part"),
    [(name, None) for name in ("t.csv", "t.json", "t.jsonl", "t.jsonl.gz", "t.parquet", "t.xlsx")]
    + [("t.xlsx", f"xl/{part}.xml") for part in ("worksheets/sheet1", "styles", "workbook")],
)
@seeded
@given(changes=edits)
def test_a_damaged_file_is_read_or_refused_with_a_message_of_ours(name, part, changes):
    with scratch(name) as path:
        path.write_bytes(sound_file(name) if part else damaged(sound_file(name), changes))
        if part:
            rewrite_part(path, part, lambda content: damaged(content, changes))
        try:
            assert len(vilamr.load_examples(path)) > 0
        except ValueError as error:
            assert str(path) in str(error) or "Row " in str(error)


@seeded
@given(st.decimals(-(10**9), 10**9, places=4), st.sampled_from(["General", "0", "0.00", "#,##0.0", "00000", '"$"0.00']))
def test_a_format_never_changes_a_numbers_value(number, number_format):
    assert Decimal(as_typed(float(number), number_format).replace(",", "").replace("$", "")) == number


@seeded
@given(
    st.floats() | st.integers() | st.datetimes() | st.times() | st.timedeltas(max_value=datetime.timedelta(10**6)),
    st.text('0#?.,%/"\\[]$-_*; eE+ymdhsAMP@', max_size=12),
)
@example(float("nan"), "0.00")
def test_any_format_gives_text_or_a_message(value, number_format):
    try:
        assert isinstance(as_typed(value, number_format), str)
    except ValueError as error:
        assert "without a year" in str(error)
