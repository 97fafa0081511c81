"""The jobs of the sweep. Each prepares what is not timed, and gives our function, its floor and our command."""

import dataclasses
import importlib
import json
import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import datasets
import generation
import sweep_floors as floors
import timm
import transformers as hf
from peft import LoraConfig, get_peft_model
from sweep_inputs import CONCURRENCY, SHAPES, Inputs

import transformers_vilamr as vilamr

# So that no function is timed with its first import.
for public_name in vilamr.__all__:
    getattr(vilamr, public_name)
for module in ("matplotlib.figure", "openai"):
    importlib.import_module(module)

DATA_IMPORTS = "import datasets, PIL.Image"
MODEL_IMPORTS = "import timm; from transformers import AutoProcessor, Idefics3ForConditionalGeneration"
TOKENS = {"max_new_tokens": 16, "max_description_tokens": generation.Workload.max_description_tokens}
TOKEN_OPTIONS = ["--max-new-tokens", 16, "--max-description-tokens", generation.Workload.max_description_tokens]


@dataclasses.dataclass
class Sides:
    ours: Callable[[], object] | None
    floor: Callable[[], object] | None
    command: Sequence[object] = ()
    imports: str = ""  # What the command cannot do without.


def show_help(inputs: Inputs, size: str, out: Path) -> Sides:
    return Sides(None, None, ["--help"], "import typer.rich_utils")


def load_examples(inputs: Inputs, size: str, out: Path) -> Sides:
    sheet = inputs.sheet(size)
    return Sides(lambda: vilamr.load_examples(sheet.path), lambda: floors.read_sheet(sheet, out))


def load_release(load: Callable[..., object], name: str) -> Callable[[Inputs, str, Path], Sides]:
    def job(inputs: Inputs, size: str, out: Path) -> Sides:
        rows = [
            {"question_id": row["id"], "image": f"{row['id']}.png", "question": row["question"], "answer": "grün"}
            | {"options": row["choices"], "choices": row["choices"], "correct_choice_idx": 0}
            | {"rationales": [row["rationale"]] * 3}
            for row in inputs.sheet(size).rows
        ]
        (path := out / "release.json").write_text(json.dumps(rows))
        return Sides(lambda: load(name, path), lambda: datasets.Dataset.from_json(str(path), cache_dir=out))

    return job


def mix_sources(inputs: Inputs, size: str, out: Path) -> Sides:
    rows = vilamr.load_examples(inputs.sheet(size).path)
    halves = [rows.shard(2, index) for index in range(2)]
    return Sides(
        lambda: vilamr.mix_sources(halves),
        lambda: datasets.concatenate_datasets(halves).map(lambda row: {"id": f"source/{row['id']}"}),
    )


def check(inputs: Inputs, size: str, out: Path) -> Sides:
    """The command also counts tokens, for which it needs a processor."""
    sheet = inputs.sheet(size)
    return Sides(
        lambda: vilamr.check_examples(vilamr.load_examples(sheet.path)),
        lambda: (floors.read_sheet(sheet, out), floors.scan_images(sheet)),
        ["check", sheet.path, "--model", inputs.model("tiny")],
        f"{DATA_IMPORTS}; from transformers import AutoProcessor",
    )


def split(inputs: Inputs, size: str, out: Path) -> Sides:
    sheet = inputs.sheet(size)
    return Sides(
        lambda: vilamr.save_splits(vilamr.split_examples(sheet.path), out / "python"),
        lambda: floors.split(sheet, out),
        ["split", sheet.path, "--output", out / "command"],
        DATA_IMPORTS,
    )


def sample(inputs: Inputs, size: str, out: Path) -> Sides:
    pools = ["understanding", "reasoning"] * 25 * SHAPES[size].rows
    count = len(vilamr.CurriculumSampler(pools))
    return Sides(lambda: list(vilamr.CurriculumSampler(pools)), lambda: random.sample(range(count), count))


def extract_choice(inputs: Inputs, size: str, out: Path) -> Sides:
    sheet = inputs.sheet(size)
    replies, choices = sheet.replies(0), sheet.rows[0]["choices"]
    return Sides(
        lambda: [vilamr.extract_choice(reply, choices) for reply in replies],
        lambda: [re.findall(floors.LETTER, reply) for reply in replies],
    )


def score(inputs: Inputs, size: str, out: Path) -> Sides:
    sheet = inputs.sheet(size)
    predictions = sheet.write_predictions(0, out)
    return Sides(
        lambda: vilamr.score(sheet.path, predictions),
        lambda: floors.score(sheet, predictions, out),
        ["score", sheet.path, predictions],
        DATA_IMPORTS,
    )


def compare(inputs: Inputs, size: str, out: Path) -> Sides:
    sheet, runs = inputs.sheet(size), [out / "first", out / "second"]
    for seed, run in enumerate(runs):
        vilamr.score(sheet.path, sheet.write_predictions(seed, out), output_dir=run)
    return Sides(
        lambda: vilamr.compare(runs),
        lambda: [json.loads((run / "results.json").read_bytes()) for run in runs],
        ["compare", *runs],
        "import pydantic, rich.table, typer",
    )


def write_report(inputs: Inputs, size: str, out: Path) -> Sides:
    sheet = inputs.sheet(size)
    run = vilamr.score(sheet.path, sheet.write_predictions(0, out))
    return Sides(lambda: vilamr.write_report(out / "report.html", run), lambda: floors.report(sheet, run, out))


def process_images(inputs: Inputs, size: str, out: Path) -> Sides:
    paths = list(map(str, inputs.sheet(size).images[:4]))
    ours = hf.AutoProcessor.from_pretrained(inputs.model("real"))
    stock = hf.AutoProcessor.from_pretrained(inputs.parts("real").donor, do_image_splitting=False)
    return Sides(
        lambda: [ours(images=[path], text="<image>") for path in paths],
        lambda: [stock(images=[hf.image_utils.load_image(path)], text="<image>") for path in paths],
    )


def graft(inputs: Inputs, size: str, out: Path) -> Sides:
    donor, _, _, conv = inputs.parts(size)
    return Sides(
        lambda: floors.save(out / "python", *vilamr.graft(donor, conv)),
        lambda: (floors.save(out / "floor", *floors.load(donor)), timm.create_model(floors.timm_name(conv), True)),
        ["graft", donor, "--conv-tower", conv, "--output", out / "command"],
        MODEL_IMPORTS,
    )


def assemble(inputs: Inputs, size: str, out: Path) -> Sides:
    _, language, vision, conv = inputs.parts(size)
    options = ["--language-model", language, "--vision-tower", vision, "--conv-tower", conv]
    return Sides(
        lambda: floors.save(out / "python", *vilamr.assemble(language, vision, conv)),
        lambda: floors.copy_parts(inputs.parts(size), out / "floor"),
        ["assemble", *options, "--output", out / "command"],
        MODEL_IMPORTS,
    )


def from_pretrained(inputs: Inputs, size: str, out: Path) -> Sides:
    model = inputs.model(size)
    return Sides(lambda: floors.load(model), lambda: floors.load(inputs.parts(size).donor))


def merge(inputs: Inputs, size: str, out: Path) -> Sides:
    base, adapter = inputs.model(size), out / "adapter"
    get_peft_model(floors.load(base)[0], LoraConfig()).save_pretrained(adapter)
    return Sides(
        lambda: vilamr.merge(adapter, out / "python"),
        lambda: floors.merge(base, adapter, out / "floor"),
        ["merge", adapter, "--output", out / "command"],
        f"{MODEL_IMPORTS}; import peft",
    )


def ask(inputs: Inputs, size: str, out: Path) -> Sides:
    """With the loading. The real model is the default one, which is built each time. Its floor is stock SmolVLM."""
    donor, _, _, conv = inputs.parts(size)
    row = {"images": inputs.sheet("small").images[:1], "question": "Is it a cup? Answer yes or no."}
    options = ["--strategy", "direct", *TOKEN_OPTIONS, *([] if size == "real" else ["--model", inputs.model(size)])]
    return Sides(
        lambda: vilamr.generate(*vilamr.graft(donor, conv), [row], "direct", **TOKENS),
        lambda: floors.generate(*floors.load(donor, do_image_splitting=False), [row], "direct"),
        ["ask", *row["images"], row["question"], *options],
        MODEL_IMPORTS,
    )


def generate(inputs: Inputs, size: str, out: Path) -> Sides:
    rows, loaded = inputs.sheet(size).rows, floors.load(inputs.model("tiny"))
    return Sides(lambda: vilamr.generate(*loaded, rows, "cod", **TOKENS), lambda: floors.generate(*loaded, rows, "cod"))


def describe(inputs: Inputs, size: str, out: Path) -> Sides:
    sheet, loaded = inputs.sheet(size), floors.load(inputs.model("tiny"))
    return Sides(
        lambda: vilamr.describe(*loaded, sheet.rows, max_description_tokens=16),
        lambda: floors.generate(*loaded, sheet.rows[: len(sheet.images)], "direct"),
    )


def evaluate(inputs: Inputs, size: str, out: Path) -> Sides:
    sheet, model = inputs.sheet(size), inputs.model("tiny")
    return Sides(
        lambda: vilamr.evaluate(*floors.load(model), sheet.path, "direct", output_dir=out / "python", **TOKENS),
        lambda: floors.generate(*floors.load(model), sheet.rows, "direct"),
        ["eval", sheet.path, "--model", model, "--strategy", "direct", *TOKEN_OPTIONS, "--output", out / "command"],
        f"{MODEL_IMPORTS}; {DATA_IMPORTS}",
    )


def train(inputs: Inputs, size: str, out: Path) -> Sides:
    sheet, model = inputs.sheet(size), inputs.model("tiny")
    settings = {"num_train_epochs": 1, "per_device_train_batch_size": 4}
    recipe = settings | {"model_name_or_path": model, "dataset_name": str(sheet.path), "use_peft": True}
    (out / "recipe.yaml").write_text(json.dumps(recipe))

    def ours() -> None:
        loaded, processor = floors.load(model)
        args = vilamr.ViLaMRTrainingConfig(str(out / "python"), feature_cache_dir=str(out / "own"), **settings)
        rows = vilamr.load_examples(sheet.path)
        trainer = vilamr.ViLaMRTrainer(
            loaded, args, train_dataset=rows, processing_class=processor, peft_config=LoraConfig()
        )
        trainer.train()
        trainer.save_model()

    return Sides(
        ours,
        lambda: floors.train(model, sheet.rows, out / "floor", settings),
        ["train", out / "recipe.yaml", "--output_dir", out / "command"],
        f"{MODEL_IMPORTS}; from trl import SFTTrainer",
    )


def curate(inputs: Inputs, size: str, out: Path) -> Sides:
    sheet, url = inputs.sheet(size), inputs.endpoint_url
    endpoint = vilamr.Endpoint(url, "mock", concurrency=CONCURRENCY)
    options = ["--endpoint", url, "--model", "mock", "--concurrency", CONCURRENCY]
    return Sides(
        lambda: vilamr.curate(endpoint, None, sheet.path, out / "python"),
        lambda: floors.curate(sheet, url),
        ["curate", sheet.path, *options, "--output", out / "command"],
        f"{DATA_IMPORTS}, matplotlib.figure, openai",
    )


TABLES, PICTURES, MODELS = ("small", "large"), ("small", "photos", "medium"), ("tiny", "real")
JOBS = {
    "help": (show_help, ("small",)),
    "load_examples": (load_examples, TABLES),
    "load_benchmark": (load_release(vilamr.load_benchmark, "puzzlevqa"), TABLES),
    "load_source": (load_release(vilamr.load_source, "aokvqa"), TABLES),
    "mix_sources": (mix_sources, TABLES),
    "check": (check, (*TABLES, "photos", "medium")),
    "split": (split, TABLES),
    "CurriculumSampler": (sample, TABLES),
    "extract_choice": (extract_choice, TABLES),
    "score": (score, TABLES),
    "compare": (compare, TABLES),
    "write_report": (write_report, (*TABLES, "photos")),
    "ViLaMRProcessor": (process_images, PICTURES[:2]),
    "graft": (graft, MODELS),
    "assemble": (assemble, MODELS),
    "from_pretrained": (from_pretrained, MODELS),
    "merge": (merge, MODELS),
    "ask": (ask, MODELS),
    "generate": (generate, PICTURES[:2]),
    "describe": (describe, PICTURES[:2]),
    "eval": (evaluate, PICTURES),
    "train": (train, PICTURES[:2]),
    "curate": (curate, PICTURES),
}
