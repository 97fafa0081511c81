"""The models and the rows that the benchmarks run on. Only the pretrained models need a download."""

import argparse
import random
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers as hf
import trl
from measuring import DEVICE
from PIL import Image
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoModelForImageTextToText, AutoProcessor, PreTrainedModel, ProcessorMixin, TokenizersBackend

import transformers_vilamr as vilamr
from transformers_vilamr.model.donors import GRAFT_PREFIX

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


def _qwen3_5() -> tuple[hf.PreTrainedConfig, ProcessorMixin]:
    """Qwen3.5-0.8B with every width and the vocabulary halved. Its depths and head sizes are kept."""
    marks = {"vision_start": "vision_start", "vision_end": "vision_end", "image": "image_pad", "video": "video_pad"}
    marks = {f"{name}_token_id": f"<|{token}|>" for name, token in marks.items()}
    added = ["<|im_start|>", "<|box_start|>", "<|box_end|>", *marks.values()]
    tokenizer = _word_tokenizer(124160, added, bos=None, eos="<|im_end|>", plain=["<think>", "</think>"])
    pixels = hf.Qwen2VLImageProcessor(patch_size=16, size=dict.fromkeys(["shortest_edge", "longest_edge"], 512**2))
    video = hf.Qwen3VLVideoProcessor()
    processor = hf.Qwen3VLProcessor(pixels, tokenizer, video, chat_template=_real_template("qwen3_5_nothink"))
    text = _layers(512, 1792, 24, 4) | {"num_key_value_heads": 1, "vocab_size": len(tokenizer)}
    text |= {"linear_num_key_heads": 8, "linear_num_value_heads": 8, "tie_word_embeddings": True}
    vision = {"hidden_size": 384, "intermediate_size": 1536, "depth": 12, "num_heads": 6, "out_hidden_size": 512}
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in marks.items()}
    return hf.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True, **ids), processor


def _gemma4() -> tuple[hf.PreTrainedConfig, ProcessorMixin]:
    """
    Gemma 4 E2B without audio, with a quarter of its text widths and vocabulary, and 25 of its 35 layers.

    Its head sizes and window are kept. The ViT is wide and shallow, or else its attention over 2,304 patches would
    take far more than its real share of the time.
    """
    marks = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    marks |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    added = ["<|turn>", "<|channel>", "<channel|>", "<|think|>", "<|video|>"]
    tokenizer = _word_tokenizer(65536, added, bos="<bos>", eos="<turn|>", **marks)
    processor = hf.Gemma4Processor(
        feature_extractor=hf.Gemma4AudioFeatureExtractor(),
        image_processor=hf.Gemma4ImageProcessor(),
        tokenizer=tokenizer,
        video_processor=hf.Gemma4VideoProcessor(),
        chat_template=_real_template("gemma4"),
    )
    text = _layers(384, 1536, 25, 2) | {"num_key_value_heads": 1, "final_logit_softcapping": 30.0}
    text |= {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 5}
    text |= {"num_kv_shared_layers": 15, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 64}
    text |= dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], len(tokenizer))
    vision = _layers(384, 1536, 3, 6) | {"num_key_value_heads": 6, "position_embedding_size": 1024}
    names = ["boi_token_id", "eoi_token_id", "image_token_id", "audio_token_id"]
    ids = {name: getattr(tokenizer, name) for name in names} | {"video_token_id": processor.video_token_id}
    return hf.Gemma4Config(text_config=text, vision_config=vision, **ids), processor


# Stock models of about 200M parameters, which give a square image 256 tokens. With "-graft", each is also a graft.
DONOR_SHAPES = {"qwen3.5-shape": _qwen3_5, "gemma4-shape": _gemma4}


def _real_template(name: str) -> str:
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        help=f"random weights: {', '.join([*SHAPES, *(f'{name}[-graft]' for name in DONOR_SHAPES)])}; "
        "from the Hub: graft, assembled, smolvlm; or a folder or a Hub id",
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
        model, processor = _with_random_weights(*_paper_form(*SHAPES[name]), dtype)
        model.model.connector.float()
    elif name in DONOR_SHAPES:
        model, processor = _with_random_weights(*DONOR_SHAPES[name](), dtype)
    elif (donor := name.removesuffix("-graft")) in DONOR_SHAPES:
        config, processor = DONOR_SHAPES[donor]()
        model, processor = _with_random_weights(_with_conv_branch(config), processor, dtype)
        model.model.conv_gate.float()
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


def _paper_form(fields: dict, image_fields: dict) -> tuple[hf.PreTrainedConfig, ProcessorMixin]:
    config = vilamr.ViLaMRConfig(**fields)
    tokenizer = _word_tokenizer(config.text_config.vocab_size, ["<image>"])
    config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    size = {"height": config.image_size, "width": config.image_size}
    image_processor = vilamr.ViLaMRImageProcessor(size=size, **image_fields)
    return config, vilamr.ViLaMRProcessor(image_processor, tokenizer, _CHAT_TEMPLATE, config.image_seq_length)


def _with_conv_branch(donor: hf.PreTrainedConfig) -> hf.PreTrainedConfig:
    """As `graft` adds ConvNeXt-T, whose cells are 16 pixels wide."""
    fields = donor.to_dict() | {"conv_architecture": "convnext_tiny"}
    config = hf.AutoConfig.for_model(GRAFT_PREFIX + fields.pop("model_type"), **fields)
    config.conv_stack_size = config.token_size // 16
    return config


def _with_random_weights(
    config: hf.PreTrainedConfig, processor: ProcessorMixin, dtype: str
) -> tuple[PreTrainedModel, ProcessorMixin]:
    text_config, tokenizer = config.text_config, processor.tokenizer
    # With smaller weights a random model repeats one token, which no real workload does.
    text_config.initializer_range = 2 / text_config.hidden_size**0.5
    with DEVICE:
        model = AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, dtype))
    if text_config.model_type == "gemma4_text":  # Its embeddings are scaled up and tied, which has the same effect.
        model.get_input_embeddings().weight.data.div_(text_config.hidden_size**0.5)
    if dtype == "float32":  # Real checkpoints are stored in bfloat16, whichever type they are loaded in.
        for weight in model.parameters():
            weight.data.copy_(weight.bfloat16())
    # As if it had been loaded from there, so that the trainer does not save it as a base model.
    model.name_or_path = _CONFIG_FOLDER.name
    config.save_pretrained(model.name_or_path)
    # No reply ends early or loses a token to decoding, so that both sides read and write the same number of tokens.
    model.generation_config.update(
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        suppress_tokens=[*tokenizer.added_tokens_decoder, tokenizer.convert_tokens_to_ids("\n")],
    )
    return model, processor


def _word_tokenizer(
    size: int,
    special: Sequence[str],
    *,
    bos: str | None = "<s>",
    eos: str = "</s>",
    plain: Sequence[str] = (),
    **named: str,
) -> TokenizersBackend:
    """
    Its tokens are whole words, so any generated text encodes back to itself.

    `named` tokens become attributes of the tokenizer, and `plain` ones are added without being special.
    """
    marks = ["<pad>", *([bos] if bos else []), eos, *special, *named.values()]
    words = [*marks, *plain, "\n", *_WORDS, *(f"w{number}" for number in range(size))][:size]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\w+|[^\w\s]+|\n"), behavior="removed", invert=True)
    backend.add_special_tokens(marks)
    backend.add_tokens(list(plain))
    return TokenizersBackend(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, pad_token="<pad>", extra_special_tokens=named
    )


def made_up_photo(seed: int, size: tuple[int, int]) -> Image.Image:
    """Smooth patches of colour with grain, which compress about as well as a photograph does."""
    generator = np.random.default_rng(seed)
    patches = Image.fromarray(generator.integers(0, 256, (12, 16, 3), dtype=np.uint8))
    grain = generator.normal(0, 6, (size[1], size[0], 1))
    return Image.fromarray((patches.resize(size, Image.Resampling.BICUBIC) + grain).clip(0, 255).astype(np.uint8))


def photo_files(count: int, folder: Path, side: int | None = None) -> list[Path]:
    """Of uneven sizes, or squares of this side."""
    generator, paths = random.Random(0), [folder / f"photo-{side or 'any'}-{index}.png" for index in range(count)]
    for index, path in enumerate(paths):
        size = (side or generator.randrange(320, 580), side or generator.randrange(240, 440))
        made_up_photo(index, size).save(path)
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


def descriptions(images: list[Path], tokens: int) -> list[dict]:
    """A caption row of random words for each image."""
    generator, request = random.Random(0), vilamr.Prompts().describe_image
    texts = [" ".join(generator.choices(_WORDS, k=tokens)) for _ in images]
    return [{"images": [image], "question": request, "answer": text} for image, text in zip(images, texts, strict=True)]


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
