"""
Follows each page of the manual from top to bottom, in a folder of synthetic files.

A folder with a Hub id's name holds a tiny model in its place, and every URL is replaced by that of a mock endpoint.
"""

import ast
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import typer
from transformers import GenerationConfig
from typer.testing import CliRunner

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from tests.curation.scripted import KEY, script
from tests.generation.mock_endpoint import MockEndpoint, completion, last_text
from tests.hub_stand_in import hub_stand_in
from transformers_vilamr.cli import app
from transformers_vilamr.training.recipes.settings import read_recipe, to_arguments

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

# The file that a page's block of data becomes. A Python block names its own, in a comment on its first line.
DATA_FILES = {
    ("README.md", "json"): "train.jsonl",
    ("audio-judge.md", "json"): "clips.jsonl",
    ("curation.md", "json"): "rows.jsonl",
    ("data.md", "csv"): "quiz.csv",
    ("evaluation.md", "json"): "replies.jsonl",
}
# A command or a Python block that holds one of these texts is only parsed.
NOT_RUN = {
    "make demo": "It tunes the real default model.",
    "make test": "It runs these tests.",
    "make gpu": "It needs a GPU.",
    "pip install": "It changes the environment.",
    "accelerate launch": "It needs several GPUs.",
    "vilamr serve": "It runs until it is stopped.",
    "from openai import": "It needs a running server. tests/serving makes the same calls.",
    "transformers serve": "It runs until it is stopped.",
    "vllm serve": "It needs an environment of its own.",
    "convert_research_checkpoint.py": "It needs a released checkpoint.",
    "puzzlevqa": "It needs PuzzleVQA. tests/test_examples.py runs its script and its recipe.",
    "vilamr eval mmstar": "It needs the whole benchmark.",
    "vilamr eval gd_vcr": "It needs the whole benchmark.",
    "vilamr eval air_bench": "It needs the whole benchmark.",
    "load_benchmark(": "It needs the whole benchmark.",
    "vilamr curate aokvqa": "It needs the public data sets.",
    "load_source(": "It needs the public data sets.",
}


def snippets(page):
    """(language, text) of each block, and of each command in a shell block. A `text` block is a formula or output."""
    for language, text in FENCE.findall(page.read_text(encoding="utf-8")):
        if language == "bash":
            yield from ((language, line) for line in text.replace("\\\n", "").splitlines() if line.strip())
        elif language != "text":
            yield language, text


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_data(folder):
    (folder / "photos").mkdir()
    photos = [f"photos/{index}.jpg" for index in range(10)]
    for seed, name in enumerate([*photos, "photo.jpg", "cat.jpg", "dog.jpg", "table.png", "IMG_0001.JPG"]):
        tiny.image(seed).save(folder / name)
    for name in ("clip.mp3", "c1.wav"):
        soundfile.write(folder / name, 0.1 * np.sin(np.arange(16_000) / 10), 16_000)

    options = {"question": "What colour is it?", "A": "red", "B": "green", "C": "blue", "answer": "B"}
    quiz = pd.DataFrame({"image": photos, **options})
    quiz.to_csv(folder / "quiz.csv", index=False)
    quiz.assign(patient=quiz.index // 2).to_csv(folder / "scans.csv", index=False)
    workbook = pd.DataFrame({"image": ["0.jpg"], "Prompt": "How many?", "Gold": 3})
    workbook.to_excel(folder / "questions.xlsx", index=False)

    counting = {"image": photos[1], "question": "How many?", "answer": "3"}
    pools = [{"pool": "understanding"}, {"pool": "reasoning", "rationale": "One and two."}]
    write_lines(folder / "train.jsonl", [counting | pool for pool in pools])
    write_lines(folder / "val.jsonl", [counting])
    write_lines(folder / "test.jsonl", [{"id": "q1", "image": photos[0], **options}, {"id": "q2", **counting}])
    write_lines(folder / "replies.jsonl", [{"id": "c1", "text": "It stops."}])
    authors_row = {"question_id": 1, "question": "Which?", "choice": ["red", "green"], "answer": 1, "img_dir": "a.jpg"}
    (folder / "questions.json").write_text(json.dumps([authors_row]))
    write_lines(folder / "predictions.jsonl", [{"question_id": 1, "text": "ANSWER: B"}])
    for name, text in {"before": "A", "after": "B"}.items():
        replies = [{"id": "q1", "text": text}, {"id": "q2", "text": "3"}]
        vilamr.score(folder / "test.jsonl", replies, output_dir=folder / "runs" / name)


def terse(model_folder):
    """A random model would run to the token limit, so a tenth of its tokens end a reply."""
    config = GenerationConfig.from_pretrained(model_folder)
    config.eos_token_id = [config.eos_token_id, *range(0, 300, 10)]
    config.save_pretrained(model_folder)
    return model_folder


@pytest.fixture(scope="module")
def user_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    write_data(folder)
    shutil.copytree(ROOT / "examples/recipes", folder / "examples/recipes")
    donor = terse(tiny.smolvlm(folder / "HuggingFaceTB/SmolVLM-256M-Instruct"))
    shutil.copytree(donor, folder / "HuggingFaceTB/SmolVLM-500M-Instruct")
    shutil.copytree(tiny_families.folder("qwen3_5"), folder / "Qwen/Qwen3.5-9B")
    terse(tiny.qwen2_audio(folder / "Qwen/Qwen2-Audio-7B-Instruct"))
    tiny.language_model(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny.vision_tower(folder / "facebook/dinov2-small", "dinov2")
    grafted = vilamr.graft(donor, tiny.conv_tower(folder / "timm/convnext_tiny.fb_in22k_ft_in1k"))
    for name in ("outputs/tuned", "vilamr-13b"):
        tiny.save(folder / name, *grafted)
    return folder


@pytest.fixture
def endpoint_url(monkeypatch):
    monkeypatch.setenv("VILAMR_API_KEY", KEY)
    label = script()
    with MockEndpoint() as server:
        server.respond = lambda request: completion("8 6") if "answer_1" in last_text(request) else label(request)
        yield server.url


def run_command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def parse_command(words):
    """Checks the options of the `vilamr` command in `words`, if there is one."""
    for program in {"vilamr", "transformers_vilamr.cli"} & set(words):
        name, *arguments = words[words.index(program) + 1 :]
        typer.main.get_command(app).commands[name].make_context(name, list(arguments))
        if name == "train":
            to_arguments(read_recipe(Path(arguments[0]), arguments[1:]))


def parse_python(text):
    """Compiles the block, and runs its imports."""
    compile(text, "<block>", "exec")
    for statement in ast.parse(text).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            exec(ast.unparse(statement), {})


@pytest.mark.parametrize("page", [page for page in PAGES if any(snippets(page))], ids=lambda page: page.stem)
def test_a_page_works_as_written(page, user_folder, endpoint_url, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(user_folder, tmp_path / "work"))
    steps = []
    for language, text in snippets(page):
        if named := re.match(r"# (\w+\.py)\n", text):
            Path(named[1]).write_text(text, encoding="utf-8")
        if name := DATA_FILES.get((page.name, language)):
            Path(name).write_text(text, encoding="utf-8")
        else:
            steps.append((language, re.sub(r"https?://[^\s\"']+", endpoint_url, text)))

    names = {}
    with hub_stand_in(tmp_path / "hub-cache"):  # It is empty, so a Hub id without a tiny model fails.
        for language, text in steps:
            print(text)  # A failure's captured output ends with the step at fault.
            is_run = not any(listed in text for listed in NOT_RUN)
            match language, shlex.split(text, comments=True) if language == "bash" else None:
                case "python", _ if is_run:
                    exec(text, names)
                case "python", _:
                    parse_python(text)
                case "bash", words if not is_run:
                    parse_command(words)
                case "bash", ["vilamr", *arguments]:
                    run_command(*arguments)
                case "bash", ["export", setting]:
                    monkeypatch.setenv(*setting.split("=", 1))
                case "yaml", _:
                    Path("recipe.yaml").write_text(text, encoding="utf-8")
                    run_command("train", "recipe.yaml")
                case _:
                    pytest.fail(f"This is neither run nor listed in NOT_RUN or DATA_FILES:\n{text}")


def test_everything_that_is_listed_is_still_in_the_manual():
    found = [(page.name, language, text) for page in PAGES for language, text in snippets(page)]
    assert [listed for listed in NOT_RUN if not any(listed in text for *_, text in found)] == []
    # A second block of data would overwrite the first unread.
    assert sorted(snippet[:2] for snippet in found if snippet[:2] in DATA_FILES) == sorted(DATA_FILES)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_paths_resolve(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    paths = re.findall(r"[ `]((?:benchmarks|conversion|examples|tests)/[\w/.]*\w)", page.read_text(encoding="utf-8"))
    assert broken + [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_links_every_page_and_every_command_is_listed():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []
    listed = re.findall(r"^\| `vilamr (\w+)", prose(ROOT / "docs/commands.md"), re.MULTILINE)
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)
