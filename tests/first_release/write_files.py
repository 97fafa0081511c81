"""
Wrote `files.tar.xz`: what a user of the first release has on disk. Never write it again with later code.

    git worktree add ../first-release 704994a
    PYTHONPATH=../first-release/src:../first-release python tests/first_release/write_files.py
"""

import contextlib
import functools
import json
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import openai
import torch
import yaml
from peft import LoraConfig
from safetensors.torch import save_file

import transformers_vilamr as vilamr
from tests import tiny
from tests.curation.scripted import script
from tests.generation.mock_endpoint import MockEndpoint, echo
from tests.training.runs import make_trainer
from transformers_vilamr.building import loading
from transformers_vilamr.training.recipe import run_recipe

ARCHIVE = Path(__file__).resolve().with_name("files.tar.xz")
KEPT = ["assembled", "tuned", "interrupted", "evaluation", "curated", "responses"]
KEPT += ["rows.jsonl", "0.png", "1.png", "recipe.yaml", "logits.safetensors"]
RECIPE = {
    "dataset_name": "rows.jsonl",
    "output_dir": "interrupted",
    "use_peft": True,
    "lora_r": 2,
    "lora_dropout": 0,  # Its masks follow the order of the tokens in a pack, which is not a stored format.
    "per_device_train_batch_size": 2,
    "learning_rate": 0.01,
    "max_steps": 4,
    "save_steps": 2,
    "dtype": "float32",
    "bf16": False,
    "use_cpu": True,
    "feature_cache_gb": 0,
    "disable_tqdm": True,
}


def write_data():
    rows = [
        {"id": f"q{n}", "images": [f"{n % 2}.png"], "question": f"Q{n}?", "choices": ["red", "green"]}
        | {"answer": "AB"[n % 2], "rationale": f"Raw {n}."}
        for n in range(6)
    ]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("recipe.yaml").write_text(yaml.safe_dump(RECIPE))
    for number in range(2):
        tiny.image(number).save(f"{number}.png")


def write_models():
    tiny.TEXT_SHAPE |= {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tiny.TEXT_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    tiny.VIT_SHAPE |= {"hidden_size": 8, "num_hidden_layers": 2}
    conv = tiny.conv_tower(Path("conv"), dims=[4, 4, 4, 4])
    parts = tiny.language_model(Path("lm")), tiny.vision_tower(Path("clip")), conv
    tiny.save("assembled", *vilamr.assemble(*parts, num_prefix_tokens=2, dtype=torch.float32))

    loading.graft = functools.partial(vilamr.graft, tiny.smolvlm(Path("smolvlm")), conv)
    options = {"peft_config": LoraConfig(r=2), "learning_rate": 0.1, "max_steps": 3, "feature_cache_gb": 0}
    trainer = make_trainer(*loading.graft(dtype=torch.float32), "tuned", **options)
    trainer.train()
    trainer.save_model()

    run_recipe(Path("recipe.yaml"), ["--output_dir", "unbroken"])
    save = vilamr.ViLaMRTrainer._save_checkpoint

    def save_and_stop(*args):
        save(*args)
        raise KeyboardInterrupt

    stopping = mock.patch.object(vilamr.ViLaMRTrainer, "_save_checkpoint", save_and_stop)
    with stopping, contextlib.suppress(KeyboardInterrupt):
        run_recipe(Path("recipe.yaml"))

    names = ["assembled", "tuned", "tuned/adapter", "tuned/base", "unbroken"]
    logits = {name: tiny.logits(*loading.load_pretrained(name, dtype="float32"))[0, -1].clone() for name in names}
    save_file(logits, "logits.safetensors")


def write_replies():
    model = loading.load_pretrained("assembled", dtype="float32")
    vilamr.evaluate(*model, "rows.jsonl", "cod", output_dir="evaluation", max_new_tokens=5, max_description_tokens=6)
    client = openai.OpenAI
    with MockEndpoint() as server, mock.patch("openai.OpenAI", lambda **kw: client(**kw | {"base_url": server.url})):
        url = "http://endpoint.invalid/v1"  # A cache is keyed by the URL, and the mock's port changes.
        server.respond = script()
        vilamr.curate(vilamr.Endpoint(url, "mock"), None, "rows.jsonl", "curated")
        server.respond = echo
        cached = vilamr.Endpoint(url, "mock", cache_dir="responses")
        vilamr.generate(cached, None, vilamr.load_examples("rows.jsonl"), "cod")


def pack(root):
    for path in [path for name in KEPT for path in Path(name).rglob("*") if path.is_file()]:
        if path.name in ("training_args.bin", "report.html"):  # Nothing reads them.
            path.unlink()
        elif path.suffix in (".json", ".md"):  # An adapter names its base by an absolute path.
            path.write_text(path.read_text().replace(root, "/elsewhere"))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in KEPT:
            archive.add(name, filter=lambda file: file.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        write_data()
        write_models()
        write_replies()
        pack(root)
