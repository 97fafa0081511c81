"""Data sets in a folder, in an archive and on a stand-in for the Hub. All are synthetic."""

import io
import json
import zipfile

import datasets
import huggingface_hub
import pytest

import transformers_vilamr as vilamr
from tests import tiny
from tests.hub_stand_in import hub_stand_in
from tests.media_forms import encoded
from transformers_vilamr.errors import InputError
from transformers_vilamr.media import load_image

PNG = encoded(tiny.image(), "PNG")
ANSWERS = ["007", "1.50", "None"]
METADATA = "file_name,question,answer\n" + "".join(f"{n}.png,Q?,{answer}\n" for n, answer in enumerate(ANSWERS))
IMAGES = {f"{n}.png": PNG for n in range(3)}
NESTED = {f"train/{name}": content for name, content in (IMAGES | {"metadata.csv": METADATA}).items()}


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def card(config, rest=""):
    return f"---\nconfigs:\n- {{config_name: hard, {config}}}\n{rest}---\n"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_stand_in(tmp_path / "hub-cache") as hub:
        settings = {"HF_ENDPOINT": hub.url, "USE_PARQUET_EXPORT": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}
        settings |= dict.fromkeys(["HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH"], tmp_path / "cache")
        for name, value in (settings | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        yield hub


@pytest.fixture(params=["folder", "hub"])
def publish(request, tmp_path):
    """Gives the name under which these files load."""

    def publish(files):
        files = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
        if request.param == "hub":
            request.getfixturevalue("hub").repos["tester/quiz"] = files
            return "tester/quiz"
        for name, content in files.items():
            (tmp_path / "quiz" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "quiz" / name).write_bytes(content)
        return tmp_path / "quiz"

    return publish


@pytest.mark.parametrize(
    "files",
    [
        IMAGES | {"metadata.csv": METADATA},
        NESTED,
        {"train.zip": zipped(NESTED)},
    ],
    ids=["plain", "nested", "zipped"],
)
def test_a_metadata_files_text_stays_as_typed(publish, files):
    records = vilamr.load_examples(publish(files))
    assert list(records["answer"]) == ANSWERS
    assert [load_image(record["images"][0]).tobytes() for record in records] == [tiny.image().tobytes()] * 3


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": "question,answer\n2024-03-01,1.50\n"},
        {"train.jsonl": '{"question": "2024-03-01", "answer": 1.50}\n'},
        {
            "train.zip": zipped(
                {"rows.jsonl": '{"question": "2024-03-01", "answer": 1.50}\n', "__MACOSX/._r.jsonl": "?"}
            )
        },
    ],
    ids=["csv", "json", "zipped"],
)
def test_a_tables_dates_and_numbers_stay_as_typed(publish, files):
    [record] = vilamr.load_examples(publish(files))
    assert (record["question"], record["answer"]) == ("2024-03-01", "1.50")


def test_a_config_and_a_split_with_stored_class_labels(publish):
    rows = datasets.Dataset.from_list([{"question": "Q?", "answer": 1}])
    rows.cast_column("answer", datasets.ClassLabel(names=["cat", "dog"])).to_parquet(buffer := io.BytesIO())
    source = publish({"README.md": card("data_files: [{split: dev, path: d.parquet}]"), "d.parquet": buffer.getvalue()})
    assert vilamr.load_examples(source, config="hard", split="dev")[0]["answer"] == "dog"
    with pytest.raises(InputError, match=r"'easy' not found.*hard"):
        vilamr.load_examples(source, config="easy")


def test_a_cards_class_labels_and_column_names_are_applied(publish):
    features = "[{name: question, dtype: string}, {name: answer, dtype: {class_label: {names: [cat, dog]}}}]"
    labels = card("data_files: t.csv", f"dataset_info: {{config_name: hard, features: {features}}}\n")
    [record] = vilamr.load_examples(publish({"README.md": labels, "t.csv": "question,answer\n007,1\n"}))
    assert (record["question"], record["answer"]) == ("007", "dog")
    headless = card("data_files: t.csv, column_names: [question, answer]")
    [record] = vilamr.load_examples(publish({"README.md": headless, "t.csv": "Q?,007\n"}))
    assert (record["question"], record["answer"]) == ("Q?", "007")


@pytest.mark.parametrize("file", ["README.md", ".huggingface.yaml"])
@pytest.mark.parametrize(
    "config",
    [
        "data_files: ../private.csv",
        "data_files: [{split: train, path: ['sub/../../private.csv']}]",
        "data_files: 'file://PRIVATE'",
        "data_files: PRIVATE",
        "data_dir: ..",
    ],
)
def test_a_card_cannot_name_files_outside_its_data_set(publish, tmp_path, file, config):
    (private := tmp_path / "private.csv").write_text("question\nSecret?\n")
    text = card(config.replace("PRIVATE", str(private)))
    source = publish({file: text if file == "README.md" else text.strip("-\n"), "train.csv": "question\nQ?\n"})
    with pytest.raises(InputError, match=f"The {file} of .* outside its folder"):
        vilamr.load_examples(source)


def test_a_saved_data_set_cannot_name_files_outside_its_folder(tmp_path):
    for name in ("private", "received"):
        datasets.Dataset.from_list([{"question": name}]).save_to_disk(tmp_path / name)
    state = json.loads((path := tmp_path / "received/state.json").read_text())
    state["_data_files"][0]["filename"] = "../private/" + state["_data_files"][0]["filename"]
    path.write_text(json.dumps(state))
    with pytest.raises(InputError, match="outside its folder"):
        vilamr.load_examples(tmp_path / "received")


@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_received_metadata_file_cannot_name_media_outside_its_data_set(hub, tmp_path, is_zipped):
    (tmp_path / "private.png").write_bytes(PNG)
    files = IMAGES | {"metadata.csv": METADATA.replace("1.png", str(tmp_path / "private.png")).encode()}
    hub.repos["tester/quiz"] = {"train.zip": zipped(files)} if is_zipped else files
    with pytest.raises(InputError, match=r"^Row 3: it names .*private\.png"):
        vilamr.load_examples("tester/quiz")


def test_a_split_from_the_hub_opens_again_offline(hub, monkeypatch):
    hub.repos["tester/quiz"] = {"train.csv": b"question,answer\nQ?,007\n", "test.csv": b"question,answer\nR?,1\n"}
    online = list(vilamr.load_examples("tester/quiz", split="train"))
    for constants in (huggingface_hub.constants, datasets.config):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(vilamr.load_examples("tester/quiz", split="train")) == online
    with pytest.raises(InputError, match="cannot be read from the Hub"):
        vilamr.load_examples("tester/quiz", split="test")


def test_a_benchmark_with_other_file_names_is_read_by_its_card(hub):
    rows = datasets.Dataset.from_list([{"image": {"bytes": PNG, "path": None}, "question": "Q?", "answer": "3"}])
    rows.to_parquet(buffer := io.BytesIO())
    readme = card("data_files: [{split: test, path: all.parquet}]").encode()
    hub.repos["tester/copy"] = {"README.md": readme, "all.parquet": buffer.getvalue()}
    assert vilamr.load_benchmark("realworldqa", "tester/copy")[0]["answer"] == "3"


def test_a_zipped_table_beside_its_images_is_not_passed_over(publish):
    with pytest.raises(InputError, match=r"media without questions.*quiz\.csv"):
        vilamr.load_examples(publish({"train.zip": zipped(IMAGES | {"quiz.csv": METADATA})}))
