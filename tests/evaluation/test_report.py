import base64
import dataclasses
import io
import json
import re

import pytest
from PIL import ExifTags, Image

from tests.evaluation.synthetic_runs import pets, scored_run
from transformers_vilamr.evaluation.comparison import compare
from transformers_vilamr.evaluation.report import write_report
from transformers_vilamr.evaluation.report.charts import breakdown_charts, confusion_matrix, difference_charts

NO_HURRY = float("inf")


@pytest.fixture
def written(tmp_path):
    def write(result, thumbnail_seconds=NO_HURRY):
        write_report(tmp_path / "new" / "report.html", result, thumbnail_seconds=thumbnail_seconds)
        page = (tmp_path / "new" / "report.html").read_text(encoding="utf-8")
        return page, json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])

    return write


class CountedRows(list):
    def __init__(self, rows):
        super().__init__(rows)
        self.read = []

    def __getitem__(self, position):
        self.read.append(position)
        return super().__getitem__(position)


def test_thumbnails_are_small_upright_shared_and_without_metadata(written, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "private"
    Image.new("RGB", (1600, 800), "red").save(tmp_path / "photo.jpg", exif=exif, comment="private")
    page, data = written(scored_run(pets(2, images=[tmp_path / "photo.jpg", Image.new("RGB", (5000, 1))]), "AB"))

    files = [base64.b64decode(image) for image in data["images"]]
    assert [Image.open(io.BytesIO(file)).size for file in files] == [(160, 320), (320, 1)]
    assert data["media"] == {"0": [0, 1], "1": [0, 1]}
    assert b"private" not in files[0] and "photo.jpg" not in page


def test_missing_and_broken_images_keep_their_places(written, tmp_path):
    _, data = written(scored_run(pets(1, images=[tmp_path / "gone.png", b"junk", Image.new("RGB", (4, 4))]), "A"))
    assert data["media"] == {"0": ["Image missing or unreadable", "Image missing or unreadable", 0]}
    page, data = written(scored_run(pets(2, images=[tmp_path / "gone.png"]), "AA"))
    assert data["media"] == {} and "none of the images" in page


def test_a_large_run_reads_few_images_reaches_rare_outcomes_and_says_so(written):
    run = scored_run(pets(3000, images=[Image.new("RGB", (4, 4))]), ["A"] * 2998 + ["B", "Hm."])
    examples = CountedRows(run.examples)
    page, data = written(dataclasses.replace(run, examples=examples))
    assert len(examples.read) == 500 and len(data["id"]) == 3000
    assert {"0", "19", "2998", "2999"} <= data["media"].keys()
    assert "500 of the 3,000 rows" in page


def test_a_spent_budget_or_absent_media_give_a_report_without_images(written):
    run = scored_run(pets(3, images=[Image.new("RGB", (4, 4))]), "AAB")
    for page, data in (written(run, thumbnail_seconds=0), written(dataclasses.replace(run, examples=None))):
        assert data["images"] == [] and "written without images" in page


def test_hidden_answers_give_no_figure(written):
    run = scored_run(pets(2, answer=None), "AB")
    for page, data in (written(run), written(compare([run, run]))):
        assert "No row has a score" in page and data["runs"][0]["score"] == [None, None]


def test_half_a_surrogate_pair_survives(written):
    _, data = written(scored_run(pets(1), ["\ud83d"], name="\udcff"))
    assert data["runs"][0]["text"] == ["\ud83d"]


def test_many_categories_and_classes_are_cut_to_the_largest_and_every_row_is_counted(written):
    labels = [f"class {index:02}" for index in range(60) for _ in range(2 + index // 20)]
    examples = [{"question": "Which?", "answer": label, "tags": {"kind": label}} for label in labels]
    run = scored_run(examples, labels[::-1])

    [chart] = breakdown_charts([run.scores.breakdowns])
    assert (list(chart.lines), chart.left_out) == (sorted(set(labels))[20:], 20)
    matrix = confusion_matrix(run.scores.classes)
    assert (len(matrix.rows), matrix.left_out) == (24, 36)
    assert all(sum(counts) + matrix.rest[name] == labels.count(name) for name, counts in matrix.rows.items())
    page, _ = written(run)
    assert "20 more are left out of the chart" in page and "36 more are left out of the table" in page


def test_differences_share_an_axis_that_holds_every_interval():
    runs = [scored_run(pets(40), replies) for replies in ("B" * 40, "AB" * 5 + "B" * 30, "A" * 25 + "B" * 15)]
    charts = difference_charts(compare(runs).differences)
    [(low, high)] = {(chart.low, chart.high) for chart in charts}
    estimates = [estimate for chart in charts for line in chart.lines.values() for estimate in line]
    assert low == -high and all(low <= estimate.low and estimate.high <= high for estimate in estimates)
