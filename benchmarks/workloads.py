"""The models and the rows that the benchmarks run on. Only the pretrained models need a download."""

import argparse
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from measuring import DEVICE
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForImageTextToText, AutoProcessor, PreTrainedModel, ProcessorMixin, TokenizersBackend

import transformers_vilamr as vilamr

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from drawn_puzzles import draw_puzzles


def _layers(hidden_size: int, intermediate_size: int, layers: int, heads: int) -> dict:
    sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": heads}


_SMOLLM = _layers(576, 1536, 30, 9) | {"num_key_value_heads": 3, "vocab_size": 49280, "max_position_embeddings": 8192}

# The config fields and the image processor's fields of each model with random weights.
SHAPES: dict[str, tuple[dict, dict]] = {
    # What `graft()` makes of SmolVLM-256M and ConvNeXt-T.
    "default-shape": (
        {
            "vision_config": _layers(768, 3072, 12, 12)
            | {"model_type": "siglip_vision_model", "image_size": 512, "patch_size": 16, "vision_use_head": False},
            "text_config": _SMOLLM,
            "conv_architecture": "convnext_tiny",
            "vision_final_norm": True,
            "conv_feature_norm": True,
            "spatial_merge_size": 4,
            "num_prefix_tokens": 0,
            "connector_hidden_act": "linear",
        },
        {"fit": "stretch", "prescale_edge": 2048, "resample": Image.Resampling.LANCZOS},
    ),
    # SmolLM2-135M, DINOv2-S and ConvNeXt-T, with the paper's 600 tokens an image.
    "assembled-shape": (
        {
            "vision_config": {"model_type": "dinov2", "hidden_size": 384, "num_hidden_layers": 11}
            | {"num_attention_heads": 6, "image_size": 336, "patch_size": 14},
            "text_config": _SMOLLM,
            "conv_architecture": "convnext_tiny",
        },
        {},
    ),
    "paper-shape": ({}, {}),
    # The paper's token counts, for timing what does not depend on the weights.
    "tiny": (
        {
            "vision_config": _layers(32, 32, 2, 2) | {"image_size": 336, "patch_size": 14},
            "text_config": _layers(32, 32, 2, 2) | {"vocab_size": 32001, "max_position_embeddings": 2048},
            "conv_architecture": "test_convnext2",
        },
        {},
    ),
}
_CONFIG_FOLDER = tempfile.TemporaryDirectory()
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }}: "
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{{ '<image>' if part['type'] == 'image' else part['text'] }}{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# Each is one token for the pretrained models too, so a text has the same length for every model.
_WORDS = """
    the a of in on and is are with which shows image left right top small large red green blue round table person
    water light line number because so this that option answer first next same other than more less
""".split()  # noqa: SIM905


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        help=f"random weights: {', '.join(SHAPES)}; from the Hub: graft, assembled, smolvlm; or a folder or a Hub id",
    )
    parser.add_argument(
        "--paper-shape",
        dest="model",
        action="store_const",
        const="paper-shape",
        help="the 13B model with random weights, which needs a GPU of 80 GB",
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument(
        "--only-ours", action="store_true", help="time no baseline, to compare two versions of this package"
    )
    parser.add_argument("--repeats", type=int, default=1, help="runs of our side under --only-ours")


def load(name: str, dtype: str = "bfloat16") -> tuple[PreTrainedModel, ProcessorMixin]:
    torch.manual_seed(0)
    if name in SHAPES:
        model, processor = _with_random_weights(*SHAPES[name], dtype)
    elif name == "graft":
        model, processor = vilamr.graft(dtype=dtype)
    elif name == "assembled":
        parts = "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/dinov2-small"
        model, processor = vilamr.assemble(*parts, image_size=336, dtype=dtype)
    else:
        options = {"do_image_splitting": False} if name == "smolvlm" else {}
        name = "HuggingFaceTB/SmolVLM-256M-Instruct" if name == "smolvlm" else name
        model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
        processor = AutoProcessor.from_pretrained(name, **options)
    return model.to(DEVICE).eval(), processor


def _with_random_weights(fields: dict, image_fields: dict, dtype: str) -> tuple[PreTrainedModel, ProcessorMixin]:
    config = vilamr.ViLaMRConfig(**fields)
    text_config = config.text_config
    config.image_token_id = text_config.vocab_size - 1
    # With smaller weights a random model repeats one token, which no real workload does.
    text_config.initializer_range = 2 / text_config.hidden_size**0.5
    with DEVICE:
        model = AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, dtype))
    model.model.connector.float()
    # As if it had been loaded from there, so that the trainer does not save it as a base model.
    model.name_or_path = _CONFIG_FOLDER.name
    config.save_pretrained(model.name_or_path)

    tokenizer = _word_tokenizer(text_config.vocab_size)
    # No reply ends early, so that both sides generate the same number of tokens.
    model.generation_config.update(pad_token_id=tokenizer.pad_token_id, suppress_tokens=tokenizer.all_special_ids)
    size = {"height": config.image_size, "width": config.image_size}
    image_processor = vilamr.ViLaMRImageProcessor(size=size, **image_fields)
    return model, vilamr.ViLaMRProcessor(image_processor, tokenizer, _CHAT_TEMPLATE, config.image_seq_length)


def _word_tokenizer(size: int) -> TokenizersBackend:
    """Its tokens are whole words, so any generated text encodes back to itself. The last one is the image token."""
    words = ["<pad>", "<s>", "</s>", *_WORDS, *(f"w{number}" for number in range(size))][: size - 1]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    return tokenizer


def made_up_photo(seed: int, size: tuple[int, int]) -> Image.Image:
    """Smooth patches of colour with grain, which compress about as well as a photograph does."""
    generator = np.random.default_rng(seed)
    patches = Image.fromarray(generator.integers(0, 256, (12, 16, 3), dtype=np.uint8))
    grain = generator.normal(0, 6, (size[1], size[0], 1))
    return Image.fromarray((patches.resize(size, Image.Resampling.BICUBIC) + grain).clip(0, 255).astype(np.uint8))


def photo_files(count: int, folder: Path) -> list[Path]:
    generator, paths = random.Random(0), [folder / f"photo-{index}.png" for index in range(count)]
    for index, path in enumerate(paths):
        made_up_photo(index, (generator.randrange(320, 580), generator.randrange(240, 440))).save(path)
    return paths


def questions(images: list[Path], per_image: int) -> list[dict]:
    """Random words, about as many as in MMBench's questions and in ViLaMR-13B's reasoning about them."""
    generator = random.Random(0)

    def text(fewest: int, most: int) -> str:
        return " ".join(generator.choices(_WORDS, k=generator.randint(fewest, most)))

    return [
        {
            "images": [image],
            "question": text(5, 16) + "?",
            "choices": [text(2, 8) for _ in range(4)],
            "answer": generator.choice("ABCD"),
            "rationale": text(45, 115) + ".",
        }
        for image in images
        for _ in range(per_image)
    ]


def puzzles(count: int, folder: Path) -> tuple[list[dict], list[dict]]:
    """A caption row and a question row for each of the puzzles that `make demo` draws."""
    captions, asked = [], []
    for index, drawing in enumerate(draw_puzzles(count)):
        path = folder / f"puzzle-{index}.png"
        drawing.caption["image"].save(path)
        for rows, row in ((captions, drawing.caption), (asked, drawing.questions[0])):
            rows.append({"images": [path]} | {name: value for name, value in row.items() if name != "image"})
    return captions, asked


def question_text(row: dict, reason: bool) -> str:
    """The user's turn as this package words it, for a baseline to ask the same."""
    if "choices" not in row:
        return row["question"]
    options = [f"{letter}. {choice}" for letter, choice in zip("ABCD", row["choices"], strict=True)]
    prompts = vilamr.Prompts()
    return "\n".join([row["question"], *options, prompts.reason_choice if reason else prompts.direct_choice])
