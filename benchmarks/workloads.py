"""The models and the rows that the benchmarks run on."""

import gzip
import json
import os
import random
import re
import sys
from pathlib import Path

import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForImageTextToText, AutoProcessor, PreTrainedModel, ProcessorMixin, TokenizersBackend

import transformers_vilamr as vilamr
from transformers_vilamr.building.templates import template_with_images
from transformers_vilamr.constants import DEFAULT_DONOR
from transformers_vilamr.runtime.devices import default_device, has_fast_bfloat16

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import puzzlevqa

DATA = Path(os.environ.get("VILAMR_REFERENCE_DATA", Path(__file__).parents[2] / "shared" / "data"))
PAPER_SHAPE = "paper"


def load(name: str) -> tuple[PreTrainedModel, ProcessorMixin]:
    torch.manual_seed(0)
    device = default_device()
    dtype = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
    if name == "graft":
        model, processor = vilamr.graft()
    elif name == "assembled":  # 600 tokens an image, as in the paper.
        model, processor = vilamr.assemble(
            "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/dinov2-small", image_size=336
        )
    elif name == PAPER_SHAPE:
        model, processor = _with_random_weights(vilamr.ViLaMRConfig(), device)
    elif name == "tiny":  # The paper's token counts, for timing what does not depend on the weights.
        layers = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = vilamr.ViLaMRConfig(
            vision_config=layers | {"image_size": 336, "patch_size": 14},
            text_config=layers | {"vocab_size": 32001, "max_position_embeddings": 2048},
            conv_architecture="test_convnext2",
        )
        model, processor = _with_random_weights(config, device)
    else:
        name = DEFAULT_DONOR if name == "smolvlm" else name
        model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
        processor = AutoProcessor.from_pretrained(
            name, **({"do_image_splitting": False} if name == DEFAULT_DONOR else {})
        )
    return model.to(device).eval(), processor


def _with_random_weights(config: vilamr.ViLaMRConfig, device: torch.device) -> tuple[PreTrainedModel, ProcessorMixin]:
    """The tokens are whole words, so any generated text encodes back to itself."""
    texts = [text for row in released_questions([DATA] * 4000, 1) for text in (row["question"], row["rationale"])]
    texts += [file.read_text(encoding="utf-8") for file in sorted((DATA / "puzzlevqa").glob("*.json"))]
    real_words = dict.fromkeys(re.findall(r"[a-zA-Z0-9]+|[.,:?]", " ".join(texts)))
    words = list(dict.fromkeys(["<unk>", "<s>", "</s>", "w0", *real_words, *(f"w{n}" for n in range(32000))]))[:32000]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<unk>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    with device:
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.model.connector.float()
    model.generation_config.update(pad_token_id=0, suppress_tokens=[0, 1, model.config.image_token_id])
    model.name_or_path = "random"  # As if it had been loaded, so that the trainer writes no base of 27 GB.
    return model, vilamr.ViLaMRProcessor(vilamr.ViLaMRImageProcessor(), tokenizer, template_with_images(tokenizer))


def puzzles(count: int, held_out: bool = False) -> list[dict]:
    train, test = puzzlevqa.read_puzzles(DATA / "puzzlevqa")
    return random.Random(0).sample(test if held_out else train, count)


def photo_crops(count: int, folder: Path) -> list[Path]:
    """Different views of the reference photographs."""
    generator, photos, paths = random.Random(0), sorted((DATA / "photos").glob("*.jpg")), []
    for index in range(count):
        with Image.open(photos[index % len(photos)]) as photo:
            width, height = (int(side * generator.uniform(0.5, 0.9)) for side in photo.size)
            left, top = generator.randrange(photo.width - width), generator.randrange(photo.height - height)
            paths.append(folder / f"{index}.png")
            photo.crop((left, top, left + width, top + height)).save(paths[-1])
    return paths


def released_questions(images: list[Path], per_image: int) -> list[dict]:
    """MMBench's questions with ViLaMR-13B's real replies as the reasoning, for their lengths. The images are others."""
    folder = DATA / "released-predictions" / "mm_bench"
    questions = json.loads(gzip.decompress((folder / "questions.json.gz").read_bytes()))
    replies = [
        json.loads(line) for line in gzip.decompress((folder / "predictions.jsonl.gz").read_bytes()).splitlines()
    ]
    pairs = random.Random(0).sample(list(zip(questions, replies, strict=True)), len(images) * per_image)
    return [
        {
            "images": [images[index // per_image]],
            "question": question["question"],
            "choices": question["choice"],
            "answer": "ABCD"[question["answer"]],
            "rationale": reply["response"].partition("\n###")[0],
        }
        for index, (question, reply) in enumerate(pairs)
    ]
