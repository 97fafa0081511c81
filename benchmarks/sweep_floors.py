"""The sweep's jobs done with stock tooling, or with only the library calls that they cannot do without."""

import base64
import hashlib
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import generation
import httpx2
import openai
import timm
import torch
import training
import transformers as hf
from peft import LoraConfig, PeftModel
from PIL import Image
from sweep_inputs import CONCURRENCY, Parts, Sheet
from trl import SFTConfig, SFTTrainer

import transformers_vilamr as vilamr
from transformers_vilamr.runtime.devices import default_device

LETTER = re.compile(r"\b[A-D]\b")


def read_sheet(sheet: Sheet, cache: Path) -> datasets.Dataset:
    return datasets.Dataset.from_csv(str(sheet.path), cache_dir=cache)


def scan_images(sheet: Sheet) -> None:
    """The least decoding that finds damage."""
    for path in sheet.images:
        with Image.open(path) as image:
            image.draft(None, (1, 1))
            image.load()


def split(sheet: Sheet, folder: Path) -> None:
    for path in sheet.images:
        hashlib.sha1(path.read_bytes())
    for name, rows in read_sheet(sheet, folder).train_test_split(0.1).items():
        rows.to_json(folder / f"{name}.jsonl")


def score(sheet: Sheet, predictions: Path, cache: Path) -> int:
    texts = {reply["id"]: reply["text"] for reply in map(json.loads, predictions.read_text().splitlines())}
    return sum(LETTER.findall(texts[row["id"]])[-1:] == [row["answer"]] for row in read_sheet(sheet, cache).to_list())


def report(sheet: Sheet, run: vilamr.ScoredRun, folder: Path) -> None:
    """The texts, and the thumbnails of the first page."""
    for path in sheet.images[:20]:
        with Image.open(path) as image:
            image.thumbnail((320, 320))
            image.save(io.BytesIO(), "JPEG")
    (folder / "floor.html").write_text(
        json.dumps([(row.question, row.choices, row.prediction.text) for row in run.rows])
    )


def load(name: str, **processor_options: object) -> tuple[hf.PreTrainedModel, hf.ProcessorMixin]:
    model = hf.AutoModelForImageTextToText.from_pretrained(name).to(default_device())
    return model, hf.AutoProcessor.from_pretrained(name, **processor_options)


def save(folder: Path, *parts: hf.PreTrainedModel | hf.ProcessorMixin) -> None:
    for part in parts:
        part.save_pretrained(folder)


def timm_name(name: str) -> str:
    return f"{'local-dir' if Path(name).is_dir() else 'hf-hub'}:{name}"


def copy_parts(parts: Parts, folder: Path) -> None:
    language = hf.AutoModelForCausalLM.from_pretrained(parts.language_model)
    save(folder / "language", language, hf.AutoTokenizer.from_pretrained(parts.language_model))
    save(folder / "vision", hf.AutoModel.from_pretrained(parts.vision_tower))
    timm.create_model(timm_name(parts.conv_tower), pretrained=True)


def merge(base: str, adapter: Path, folder: Path) -> None:
    model = PeftModel.from_pretrained(hf.AutoModel.from_pretrained(base, dtype=torch.float32), adapter)
    save(folder, model.merge_and_unload(), hf.AutoProcessor.from_pretrained(base))


def generate(model: hf.PreTrainedModel, processor: hf.ProcessorMixin, rows: list[dict], strategy: str) -> None:
    generation.stock_replies(model, processor, generation.Workload("", rows, strategy), batch_size=16)


def train(name: str, rows: list[dict], folder: Path, settings: dict) -> None:
    model, processor = load(name)
    dataset = datasets.Dataset.from_list(list(map(training.as_trl_row, rows)))
    dataset = dataset.cast_column("images", datasets.List(datasets.Image()))
    on_cpu = default_device().type == "cpu"
    args = SFTConfig(str(folder), use_cpu=on_cpu, activation_checkpointing=False, max_length=None, **settings)
    trainer = SFTTrainer(model, args, train_dataset=dataset, processing_class=processor, peft_config=LoraConfig())
    trainer.train()
    trainer.save_model()


def curate(sheet: Sheet, url: str) -> None:
    """A call for each image, with its file as it is, and then three of text for each row."""

    def call(content: str | list[dict]) -> None:
        body = {"model": "mock", "messages": [{"role": "user", "content": content}]}
        client.post("/chat/completions", body=body, cast_to=httpx2.Response).json()

    def describe(path: Path) -> None:
        data_url = f"data:image/*;base64,{base64.b64encode(path.read_bytes()).decode()}"
        call([{"type": "image_url", "image_url": {"url": data_url}}])

    with openai.OpenAI(base_url=url, api_key="none") as client, ThreadPoolExecutor(CONCURRENCY) as pool:
        list(pool.map(describe, sheet.images))
        list(pool.map(lambda row: [call(row["rationale"]) for _ in range(3)], sheet.rows))
