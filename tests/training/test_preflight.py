import io

import pytest

import transformers_vilamr as vilamr
from tests import tiny
from tests.training.runs import make_trainer, pooled_rows

GOOD = {"image": tiny.image(), "question": "Why?", "answer": "So."}


def half_a_jpeg():
    buffer = io.BytesIO()
    tiny.image(size=(400, 400)).save(buffer, "JPEG")
    return buffer.getvalue()[: buffer.tell() // 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "nowhere/a.png"}, "nowhere/a.png' does not exist"),
        ({"image": b""}, "is not an image"),
        ({"image": half_a_jpeg()}, "cannot be read as an image"),
        ({"answer": None}, "no `answer`"),
        ({"question": None}, "no `question`"),
        ({"answer": " "}, "no `answer`"),
        ({"image": None, "description": "Seen."}, "no image or audio to describe"),
        ({"audio": b"sound"}, "has audio"),
    ],
)
def test_a_bad_row_is_named_before_the_first_step(assembled, tmp_path, change, message):
    with pytest.raises(ValueError, match=f"Row 2 \\(id 'bad'\\): .*{message}"):
        make_trainer(*assembled, tmp_path, [GOOD, GOOD | change | {"id": "bad"}])


def test_all_bad_rows_are_counted(assembled, tmp_path):
    tiny.image().save(tmp_path / "a.png")
    on_disk = GOOD | {"image": tmp_path / "a.png"}
    with pytest.raises(ValueError, match=r"12 rows cannot be trained on\. Row 1: .*Row 10: .*And 2 more"):
        make_trainer(*assembled, tmp_path, [GOOD | {"image": f"{n}.png"} for n in range(12)] + [on_disk])
    with pytest.raises(ValueError, match=r"12 rows cannot be trained on\. Each of rows 1-12: it has no `answer`"):
        make_trainer(*assembled, tmp_path, [GOOD | {"answer": None}] * 12)


def test_a_row_is_never_cut(assembled, tmp_path):
    trainer = make_trainer(*assembled, tmp_path, [GOOD])
    length = trainer.data_collator([trainer.train_dataset[0]])["input_ids"].shape[1]
    assert make_trainer(*assembled, tmp_path, [GOOD], max_length=length).args.max_length == length
    for limit in (10, length - 4, length - 1):  # In the image, after the prompt, and in the reply.
        with pytest.raises(ValueError, match=f"Row 1: it takes {length} tokens, but `max_length` is {limit}"):
            make_trainer(*assembled, tmp_path, [GOOD], max_length=limit)


def test_ratios_need_pools_in_every_row(assembled, tmp_path):
    with pytest.raises(ValueError, match="no row has a `pool`"):
        make_trainer(*assembled, tmp_path, [GOOD], reasoning_ratios=[0.5])
    with pytest.raises(ValueError, match="Row 13: it has no `pool`"):
        make_trainer(*assembled, tmp_path, [*pooled_rows(), GOOD])


@pytest.mark.parametrize(
    "setting", [{"packing": True}, {"train_sampling_strategy": "group_by_length"}, {"reasoning_ratios": [2]}]
)
def test_a_setting_that_would_be_ignored_or_is_wrong_is_refused(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        vilamr.ViLaMRTrainingConfig(**setting)
