import datetime
import gzip
import json

import datasets
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import transformers_vilamr as vilamr
from tests import tiny
from tests.data.tables import as_csv, as_workbook, rewrite_part, save
from transformers_vilamr.data import limits
from transformers_vilamr.data.problems import DataError
from transformers_vilamr.data.tables import read_rows
from transformers_vilamr.errors import InputError
from transformers_vilamr.media import load_image

HEADER = ["image", "question", "A", "B", "C", "answer", "pool", "topic"]
CELLS = [
    ["a.png", 'Größe, "groß"; or\nnot?', "None", "NA", "007", "007", "reasoning", "null"],
    ["sub/b.png", "Où est la fenêtre?", "here", "there", "", "b", "reasoning", "rooms"],
    ["", "Open?", "", "", "", "None", "understanding", ""],
]
GRID = [HEADER, *CELLS]
ROWS = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]
SHEET = "xl/worksheets/sheet1.xml"


def assert_is_the_table(records, folder):
    assert list(records["id"]) == ["row-1", "row-2", "row-3"]
    assert list(records["question"]) == [cells[1] for cells in CELLS]
    assert list(records["choices"]) == [["None", "NA", "007"], ["here", "there"], []]
    assert list(records["answer"]) == ["C", "B", "None"]
    assert list(records["pool"]) == ["reasoning", "reasoning", "understanding"]
    assert list(records["tags"]) == [{"topic": "null"}, {"topic": "rooms"}, {}]
    paths = [[image["path"] for image in images] for images in records["images"]]
    assert paths == [[str(folder / "a.png")], [str(folder / "sub/b.png")], []]


@pytest.mark.parametrize(
    "name", ["t.csv", "t.tsv", "t.xlsx", "t.json", "t.jsonl", "t.jsonl.gz", "t.csv.gz", "t.parquet"]
)
def test_each_format_gives_the_same_records(tmp_path, name):
    assert list(read_rows(save(tmp_path / name, ROWS))) == ROWS
    assert_is_the_table(vilamr.load_examples(tmp_path / name), tmp_path)
    assert_is_the_table(vilamr.load_examples(str(tmp_path / name), tmp_path / "other"), tmp_path / "other")


SAVED = {
    "bom": as_csv(GRID).encode("utf-8-sig"),
    "semicolons": as_csv(GRID, ";").encode(),
    "unicode text": as_csv(GRID, "\t").encode("utf-16"),
    "line ends": as_csv(GRID, lineterminator="\n").replace("\n", "\r\n").encode(),
    "markdown": f"```csv\n{as_csv(GRID)}```\n".encode(),
    "sep line": ("sep=;\n" + as_csv(GRID, ";")).encode(),
    "titles": as_csv([["Questions, 2024"], ["Source", "export"], ["Description", "a; b"], [], *GRID]).encode(),
    "known words in titles": as_csv([["Pool", "Spring"], ["Audio"], ["ID", "4711", ""], *GRID]).encode(),
    "labels": as_csv([["image", "question", "A.", "(B)", "Option C:", *HEADER[5:]], *CELLS]).encode(),
    "blank rows": as_csv([HEADER, [], CELLS[0], [""] * 8, [" "], *CELLS[1:], [""] * 8]).encode(),
    "names": as_csv(
        [[" IMAGES", "Question ", "Option A", "option-b", "OPTION_C", "Answer", "Pool", "Topic"], *CELLS]
    ).encode(),
    "numbered": as_csv([["image_1", "question", "choice1", "choice2", "choice3", *HEADER[5:]], *CELLS]).encode(),
    "index column": as_csv([["", *HEADER, ""], *([n, *cells, ""] for n, cells in enumerate(CELLS))]).encode(),
    "joined files": as_csv([*GRID[:2], HEADER, *GRID[2:]]).encode(),
    "spaces": as_csv(GRID).replace(",reasoning,", ", Reasoning , ").encode(),
    "windows paths": as_csv(GRID).replace("sub/", "sub\\").encode(),
    "accents apart": as_csv(GRID).replace("ö", "o\u0308").encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_sheet_as_people_save_it(tmp_path, way):
    (tmp_path / "t.csv").write_bytes(SAVED[way])
    assert_is_the_table(vilamr.load_examples(tmp_path / "t.csv"), tmp_path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("图中有几只猫", "gbk"),
        ("猫は何匹いますか", "cp932"),
        ("да", "cp1251"),
        ("kůň", "cp1250"),
        ("ağaç", "cp1254"),
        ("고양이가 몇 마리", "cp949"),
        ("£5", "cp1252"),
    ],
)
@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.csv.gz"])
def test_a_regional_encoding_is_never_guessed(tmp_path, text, encoding, name):
    rows = [{"question": "How many?"}] * 2000 + [{"question": text}]
    content = (gzip.decompress if name.endswith(".gz") else bytes)(save(tmp_path / name, rows).read_bytes())
    content = content.decode().encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    with pytest.raises(InputError, match=f"Line {2001 + ('csv' in name)} of .* is not Unicode text.*--encoding"):
        vilamr.load_examples(tmp_path / name)
    assert vilamr.load_examples(tmp_path / name, encoding=encoding)[-1]["question"] == text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "utf-8-sig"])
def test_a_byte_order_mark_tells_the_encoding(tmp_path, encoding):
    (tmp_path / "t.csv").write_bytes(as_csv(GRID).encode(encoding))
    assert_is_the_table(vilamr.load_examples(tmp_path / "t.csv"), tmp_path)


def test_a_byte_order_mark_outranks_an_encoding_that_was_meant_for_another_file(tmp_path):
    (tmp_path / "t.csv").write_bytes(as_csv(GRID).encode("utf-8-sig"))
    assert_is_the_table(vilamr.load_examples(tmp_path / "t.csv", encoding="cp1251"), tmp_path)


def test_a_reader_without_the_option_does_not_advise_it(tmp_path):
    (tmp_path / "t.csv").write_bytes("id,prediction\n1,да".encode("cp1251"))
    with pytest.raises(InputError, match=r"Line 2 .* Save it as UTF-8\.$"):
        list(read_rows(tmp_path / "t.csv"))


@pytest.mark.parametrize(("suffix", "module"), [(".bz2", "bz2"), (".xz", "lzma"), (".zst", "compression.zstd")])
def test_other_compressions(tmp_path, suffix, module):
    content = pytest.importorskip(module).compress(as_csv(GRID).encode())
    (path := tmp_path / f"t.csv{suffix}").write_bytes(content)
    assert_is_the_table(vilamr.load_examples(path), tmp_path)
    path.write_bytes(content[:-20])
    with pytest.raises(InputError, match="not a complete"):
        vilamr.load_examples(path)


def test_an_encoding_can_be_given(tmp_path):
    (tmp_path / "t.jsonl").write_bytes('{"question": "kůň"}'.encode("cp1250"))
    assert vilamr.load_examples(tmp_path / "t.jsonl", encoding="cp1250")[0]["question"] == "kůň"
    with pytest.raises(ValueError, match="'hex' is not an encoding"):
        vilamr.load_examples(tmp_path / "t.jsonl", encoding="hex")


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"id": "quiz", "version": 2, "data": ROWS}),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        pandas.DataFrame(ROWS).to_json(),
    ],
    ids=["wrapped", "indented lines", "pandas"],
)
def test_other_shapes_of_json(tmp_path, text):
    (tmp_path / "t.json").write_text(text)
    assert_is_the_table(vilamr.load_examples(tmp_path / "t.json"), tmp_path)


def test_a_number_in_json_reads_as_it_does_in_a_sheet(tmp_path):
    row = '{"id": 1.10, "question": "Q?", "options": [1.5, 1.50, 1e3], "answer": 1.50, "dose": 0.00001}'
    (tmp_path / "t.json").write_text(f"[{row}]")
    (tmp_path / "t.jsonl").write_text(f'{row}\n{{"question": "R?"}}')
    (tmp_path / "t.csv").write_text("id,question,A,B,C,answer,dose\n1.10,Q?,1.5,1.50,1e3,1.50,0.00001")
    first, *others = (vilamr.load_examples(path)[0] for path in tmp_path.iterdir())
    assert (first["id"], first["choices"], first["answer"]) == ("1.10", ["1.5", "1.50", "1e3"], "B")
    assert others == [first, first]


def test_rows_that_look_like_a_header_are_kept(tmp_path):
    for grid in ([["question", "A", "B"], ["Q?", "x", "y"], ["R?", "image", "audio"]], [["question"], ["question"]]):
        (tmp_path / "t.csv").write_text(as_csv(grid), newline="")
        assert [list(row.values()) for row in read_rows(tmp_path / "t.csv")] == grid[1:]


def test_an_object_keyed_by_id(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({"7": {"question": "a"}, "9": {"question": "b"}}, indent=1))
    assert list(read_rows(tmp_path / "t.json")) == [{"question": "a", "id": "7"}, {"question": "b", "id": "9"}]


@pytest.mark.parametrize(
    ("value", "number_format", "typed"),
    [
        (3.0, "General", "3"),
        (0.1 + 0.2, "General", "0.3"),
        (123456789012345, "General", "123456789012345"),
        (7, "000", "007"),
        (0.07, "0%", "7%"),
        (1.5, "0.00", "1.50"),
        (3.14159, "0.00", "3.14159"),
        (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "-$1,234.50"),
        (5, "#,##0\\ [$€-407]", "5 €"),
        (1.5, "# ?/?", "1 1/2"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
        (datetime.date(2024, 3, 1), "dd\\.mm\\.yyyy", "01.03.2024"),
        (datetime.date(2024, 3, 1), "[$-409]d\\ mmmm\\ yyyy;@", "1 March 2024"),
        (datetime.time(15, 5), "h:mm AM/PM", "3:05 PM"),
        (datetime.time(9, 5), "h:mm", "9:05"),
    ],
)
def test_a_workbooks_numbers_and_dates_are_as_typed(tmp_path, value, number_format, typed):
    workbook = as_workbook([["question", "answer"], ["Q?", value]])
    workbook.active["B2"].number_format = number_format
    workbook.save(tmp_path / "t.xlsx")
    assert vilamr.load_examples(tmp_path / "t.xlsx")[0]["answer"] == typed


def test_cells_that_have_lost_what_was_typed_are_named(tmp_path):
    answers = [datetime.date(2024, 1, 2), "=1+1", "#REF!", "fine"]
    workbook = as_workbook([["Quiz"], [], ["question", "answer"], *(["Q?", answer] for answer in answers)])
    workbook.active["B4"].number_format = "d-mmm"
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(
        ValueError, match=r"3 rows .*Row 4: cell B4 .*1/2.*Row 5: cell B5 has a formula.*Row 6: .*#REF!"
    ):
        vilamr.load_examples(tmp_path / "t.xlsx")


def test_an_image_merged_over_several_questions(tmp_path):
    workbook = as_workbook([["image", "question"], ["a.png", "1?"], ["", "2?"], ["", "3?"]])
    workbook.active.merge_cells("A2:A3")
    workbook.save(tmp_path / "t.xlsx")
    assert [row["image"] for row in read_rows(tmp_path / "t.xlsx")] == ["a.png", "a.png", ""]


def test_pasted_pictures_are_not_lost_silently(tmp_path):
    path = rewrite_part(save(tmp_path / "t.xlsx", [{"question": "Q?"}]), "xl/media/image1.png", lambda _: b"picture")
    with pytest.raises(ValueError, match="pasted pictures"):
        vilamr.load_examples(path)


def test_the_sheet_with_the_table_is_found_and_two_need_a_choice(tmp_path):
    workbook, path = as_workbook(GRID), tmp_path / "t.xlsx"
    workbook.create_sheet("Notes", 0).append(["Read me"])
    workbook.save(path)
    assert_is_the_table(vilamr.load_examples(path), tmp_path)
    workbook.copy_worksheet(workbook["Sheet"]).title = "Test"
    workbook.save(path)
    with pytest.raises(ValueError, match=r"several sheets.*Sheet, Test"):
        vilamr.load_examples(path)
    assert_is_the_table(vilamr.load_examples(path, split="Test"), tmp_path)
    with pytest.raises(ValueError, match="no sheet 'Tset'"):
        vilamr.load_examples(path, split="Tset")


@pytest.fixture
def labelled():
    rows = datasets.Dataset.from_list([{"image": tiny.image(), "question": "Q?", "answer": 1}])
    return rows.cast_column("answer", datasets.ClassLabel(names=["cat", "dog"]))


def test_saved_splits_with_embedded_images_and_class_labels(tmp_path, labelled):
    datasets.DatasetDict(train=labelled, test=labelled).save_to_disk(tmp_path / "saved")
    with pytest.raises(ValueError, match=r"several splits.*train, test"):
        vilamr.load_examples(tmp_path / "saved")
    [record] = vilamr.load_examples(tmp_path / "saved", split="test")
    assert (record["answer"], load_image(record["images"][0]).tobytes()) == ("dog", tiny.image().tobytes())


def write_card(folder, file):
    card = f"---\nconfigs:\n- config_name: hard\n  data_files:\n  - split: dev\n    path: {file}\n---\n"
    (folder / "README.md").write_text(card)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_folder_gives_its_files_text_as_it_is_now(tmp_path, suffix):
    write_card(tmp_path, f"part*{suffix}")
    save(tmp_path / f"part1{suffix}", [{"question": "2024-03-01", "answer": "007"}])
    [record] = vilamr.load_examples(tmp_path)
    assert (record["question"], record["answer"]) == ("2024-03-01", "007")
    save(tmp_path / f"part1{suffix}", ROWS[:1])
    save(tmp_path / f"part2{suffix}", ROWS[1:])
    assert_is_the_table(vilamr.load_examples(tmp_path), tmp_path)


def test_a_folder_that_only_datasets_reads_is_not_cached(tmp_path):
    write_card(tmp_path, "dev.arrow")
    for question in ("Old?", "New?"):
        table = pa.table({"question": [question]})
        with pa.ipc.new_stream(tmp_path / "dev.arrow", table.schema) as writer:
            writer.write_table(table)
        assert vilamr.load_examples(tmp_path)[0]["question"] == question


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_folder_of_images_with_a_metadata_file(tmp_path, suffix):
    (folder := tmp_path / "train").mkdir()
    tiny.image().save(folder / "a.png")
    save(folder / f"metadata{suffix}", [{"file_name" if k == "image" else k: v for k, v in r.items()} for r in ROWS])
    assert_is_the_table(vilamr.load_examples(tmp_path), folder)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.png": "", "b.png": "", "quiz.csv": "question\nQ?"}, "Give its table, such as .*quiz.csv"),
        ({"README.md": "---\nconfigs: [\n---\n", "train.csv": "question\nQ?"}, "cannot be read as a data set"),
        ({"state.json": "{}", "dataset_info.json": "{}"}, "cannot be read as a data set"),
        ({"README.md": "---\nconfigs:\n- config_name: a\n  data_files: file://t.csv\n---\n"}, "names its data by URL"),
        ({"train.pkl": ""}, "cannot be read as a data set"),
        ({"data.py": "raise SystemExit"}, "scripts are no longer supported"),
    ],
)
def test_a_bad_folder_is_refused_with_its_cause(tmp_path, files, message):
    (folder := tmp_path / "data").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        vilamr.load_examples(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b'question,answer\n\n"Open,a\nNext,b\n', "Row 3 of .* opens with a quote"),
        ("t.csv", b"question,answer\nRed, or blue?,red\n", "Row 2: 'red' is past the last column"),
        ("t.csv", b"question,Topic,topic\nQ?,a,b\n", "`topic` 2 times"),
        ("t.csv", b"question,A,B,,answer\nQ?,1,2,3,A\n", "Row 2: '3' is in a column without a name"),
        ("t.csv", b",question\na.png,Q?\n", "Row 2: 'a.png' is in a column without a name"),
        ("t.json", b'{"train": [{"question": "a"}], "test": [{"question": "b"}]}', "several lists of rows"),
        ("t.csv", b"question,answer\n", "has no rows"),
        ("t.json", b'{"1": {"question": "a"}, "1": {"question": "b"}}', "key '1' appears twice"),
        ("t.jsonl", b'{"question": "\\ud83d"}', "half a character"),
        ("t.jsonl.gz", gzip.compress(b'{"question": "a"}\n' * 99)[:-9], "not a complete gzip file"),
        ("t.xlsx", b"question,answer", "cannot be read as a workbook"),
        ("t.parquet", b"question,answer", "cannot be read as Parquet"),
        ("t.xls", b"", "Save it as .jsonl, .csv, .xlsx"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        vilamr.load_examples(tmp_path / name)


def test_a_missing_file_is_no_hub_id_and_a_file_has_no_splits(tmp_path):
    with pytest.raises(FileNotFoundError):
        vilamr.load_examples("data/rows.csv")
    for path in (save(tmp_path / "t.csv", ROWS), save(tmp_path / "t.xlsx", ROWS)):
        assert_is_the_table(vilamr.load_examples(path, split="train"), tmp_path)
        with pytest.raises(ValueError, match="no `split` to choose"):
            vilamr.load_examples(path, split="test")


def test_rows_are_named_as_their_file_shows_them(tmp_path):
    grid = [["Quiz"], ["question", "pool"], ["Two\nlines?", ""], [], ["Q?", "x"]]
    (tmp_path / "t.csv").write_text(as_csv(grid), newline="")
    as_workbook(grid).save(tmp_path / "t.xlsx")
    (tmp_path / "t.jsonl").write_text('{"question": "Q?"}\n\n\n\n{"question": "Q?", "pool": "x"}\n')
    for path in tmp_path.iterdir():
        with pytest.raises(DataError, match=r"^Row 5: its `pool`") as caught:
            vilamr.load_examples(path)
        assert [(problem.row, problem.field) for problem in caught.value.problems] == [(5, "pool")]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda size: {"id": "i", "question": "x" * (size - 2), "choices": ["y"]}, limits.MAX_CHARACTERS),
        (lambda size: {"images": ["a.png"] * size}, limits.MAX_MEDIA_PER_ROW),
        (lambda size: {"audios": ["a.wav"] * size}, limits.MAX_MEDIA_PER_ROW),
        (lambda size: {"extra": nested(size - 1)}, limits.MAX_NESTING),
    ],
    ids=["text", "images", "audios", "nesting"],
)
def test_a_row_at_a_limit_is_read_and_one_past_it_refused(tmp_path, make, limit, suffix):
    assert len(vilamr.load_examples(save(tmp_path / f"at{suffix}", [ROWS[0], make(limit)]))) == 2
    with pytest.raises(ValueError, match=rf"Row 2.*limit is {limit:,}"):
        vilamr.load_examples(save(tmp_path / f"past{suffix}", [ROWS[0], make(limit + 1)]))


def test_a_small_file_that_unpacks_without_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers_vilamr.data.tables.table.INFLATION_ALLOWANCE", 100_000)
    (tmp_path / "blank.jsonl.gz").write_bytes(gzip.compress(b"\n" * 10**7))
    rewrite_part(save(tmp_path / "padded.xlsx", ROWS), SHEET, lambda xml: xml + b" " * 10**7)
    repeated = as_workbook([["question", "answer"], ["x" * 30_000, "a"], *[["", "a"]] * 200])
    repeated.active.merge_cells("A2:A202")
    repeated.save(tmp_path / "repeated.xlsx")
    pq.write_table(pa.table({"question": ["x" * 10**7]}), tmp_path / "t.parquet", compression="zstd")
    one_value = pa.table({"question": pa.DictionaryArray.from_arrays([0] * 200, ["x" * 50_000])})
    for store_schema in (True, False):
        pq.write_table(one_value, tmp_path / f"{store_schema}.parquet", store_schema=store_schema)
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="unpacks to over 100 times its size"):
            vilamr.load_examples(path)
