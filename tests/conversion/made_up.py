"""Tiny random releases in the layout of the authors' fork, with the outputs of a plain rewrite of its forward pass."""

import io
import json

import numpy as np
import sentencepiece
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, processors
from torch.nn import functional
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from tests import tiny
from tests.conversion.fork import CONNECTOR, CONVNEXT, IMAGE_ID, VIT

QUESTIONS = ["What animal is in the image?\nA. a cat\nB. a dog", "Describe the picture."]
LLAMA3_OPENING = (
    "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n"
    "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n"
)
PROMPTS = {
    "vicuna": "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, "
    "detailed, and polite answers to the user's questions. USER: <image>\n{} ASSISTANT:",
    "llama3": LLAMA3_OPENING + "You are a helpful language and vision assistant. You are able to understand the visual "
    "content that the user provides, and assist the user with a variety of tasks using natural language.<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\n<image>\n{}<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
}
WIDTH, VIT_WIDTH, CONV_WIDTH = 64, 32, 48
FORK_SETTINGS = {
    "model_type": "llava_llama",
    "architectures": ["LlavaLlamaForCausalLM"],
    "image_aspect_ratio": "pad",
    "mm_hidden_size": VIT_WIDTH,
    "mm_num_register_tokens": 24,
    "mm_projector_type": "gate_mixer",
    "mm_vision_select_layer": -2,
    "mm_vision_tower": "checkpoints/openai/clip-vit-large-patch14-336",
    "vision_tower_mix": True,
    "torch_dtype": "bfloat16",
}


def fork_pixels(image):
    side = max(image.size)
    square = Image.new("RGB", (side, side), tuple(int(255 * mean) for mean in OPENAI_CLIP_MEAN))
    square.paste(image.convert("RGB"), ((side - image.width) // 2, (side - image.height) // 2))
    pixels = np.asarray(square.resize((336, 336), Image.Resampling.BICUBIC)) / 255
    return torch.tensor((pixels - OPENAI_CLIP_MEAN) / OPENAI_CLIP_STD).permute(2, 0, 1)[None].float()


def fork_ids(checkpoint, prompt):
    """Each side of an image tokenised alone, by the checkpoint's own files."""
    if (checkpoint / "tokenizer.json").exists():
        tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        sides = [tokenizer.encode(side, add_special_tokens=False).ids for side in prompt.split("<image>")]
        return [token for side in sides for token in (IMAGE_ID, *side)][1:]
    pieces = sentencepiece.SentencePieceProcessor(str(checkpoint / "tokenizer.model"))
    tokens = [token for side in prompt.split("<image>") for token in (IMAGE_ID, *pieces.encode(side))]
    return [pieces.bos_id(), *tokens[1:]]


def write_vicuna_tokenizer(folder):
    """Returns the config fields that go with it."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*PROMPTS["vicuna"].split("<image>"), *QUESTIONS, *tiny.CORPUS]),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=448,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False, "padding_side": "right"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens | settings))
    return {"_name_or_path": "checkpoints/vicuna-13b-v1.5", "vocab_size": 448, "bos_token_id": 1, "eos_token_id": 2}


def write_llama3_tokenizer(folder):
    """Returns the config fields that go with it, in the form of Transformers 4."""
    bos, eos = "<|begin_of_text|>", "<|eot_id|>"
    special_tokens = [bos, "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", eos]
    tokenizer = tiny.byte_level_tokenizer(
        special_tokens, bos_token=bos, eos_token=eos, pad_token="<|end_of_text|>", padding_side="right"
    )
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.bos_token_id)]
    )
    tokenizer.save_pretrained(folder)
    frequencies = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return tiny.token_ids(tokenizer) | {
        "_name_or_path": "checkpoints/Meta-Llama-3.1-8B-Instruct",
        "num_key_value_heads": 2,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "rope_scaling": frequencies | {"rope_type": "llama3", "original_max_position_embeddings": 8192},
    }


class ForkModel(torch.nn.Module):
    def __init__(self, text_fields):
        super().__init__()
        self.llama = hf.LlamaForCausalLM(hf.LlamaConfig(**text_fields))
        vit_shape = {"hidden_size": VIT_WIDTH, "intermediate_size": 64, "num_attention_heads": 2}
        self.vit = hf.CLIPVisionModel(
            hf.CLIPVisionConfig(**vit_shape, num_hidden_layers=3, image_size=336, patch_size=14)
        )
        self.convnext = timm.create_model("test_convnext", num_classes=0, ls_init_value=0.5)
        inputs = {"proj_dn1": VIT_WIDTH, "proj_dn2": CONV_WIDTH, "gate": 2 * WIDTH, "proj_up": WIDTH}
        self.connector = torch.nn.ModuleDict({name: torch.nn.Linear(size, WIDTH) for name, size in inputs.items()})
        self.connector.register_token_embedding = torch.nn.Parameter(torch.randn(1, 24, WIDTH))
        # It computes in float32 with the values that a release stores in bfloat16.
        for parameter in self.eval().requires_grad_(False).parameters():
            parameter.copy_(parameter.bfloat16())

    def weights(self):
        parts = {"": self.llama, f"{VIT}vision_model.": self.vit, CONVNEXT: self.convnext, CONNECTOR: self.connector}
        return {
            prefix + key: value.bfloat16() for prefix, part in parts.items() for key, value in part.state_dict().items()
        }

    def image_features(self, pixels):
        vit = self.vit(pixels, output_hidden_states=True).hidden_states[-2][:, 1:]
        enlarged = functional.interpolate(pixels, size=384, mode="bicubic")
        conv = self.convnext.stages[:3](self.convnext.stem(enlarged)).flatten(2).transpose(1, 2)
        vit, conv = self.connector.proj_dn1(vit), self.connector.proj_dn2(conv)
        gate = self.connector.gate(torch.cat([vit, conv], -1)).sigmoid()
        mixed = torch.cat([self.connector.register_token_embedding, (1 - gate) * vit + gate * conv], 1)
        return self.connector.proj_up(functional.silu(mixed))[0]

    def logits(self, ids, features):
        place, embed = ids.index(IMAGE_ID), self.llama.get_input_embeddings()
        embeddings = torch.cat([embed(torch.tensor(ids[:place])), features, embed(torch.tensor(ids[place + 1 :]))])
        return self.llama(inputs_embeds=embeddings[None]).logits[0]


def write_release(folder):
    """Write what `Reference` reads. The folder's name, "vicuna" or "llama3", picks the language model."""
    torch.manual_seed(0)
    checkpoint, stage1 = folder / "checkpoint", folder / "stage1"
    checkpoint.mkdir(parents=True)
    stage1.mkdir()
    text_fields = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    text_fields |= {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    text_fields |= {"vicuna": write_vicuna_tokenizer, "llama3": write_llama3_tokenizer}[folder.name](checkpoint)
    for release in (checkpoint, stage1):
        (release / "config.json").write_text(json.dumps(text_fields | FORK_SETTINGS, indent=2))

    model = ForkModel(text_fields)
    weights = model.weights() | {"model.convnext_xxl.visual.head.proj.weight": torch.ones(8, 64).bfloat16()}
    weight_map = {key: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, key in enumerate(weights)}
    for shard in set(weight_map.values()):
        save_file({key: weights[key] for key in weights if weight_map[key] == shard}, checkpoint / shard)
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    torch.save({key: weights[key] for key in weights if key.startswith(CONNECTOR)}, stage1 / "mm_projector.bin")
    tiny.save(folder / "clip", model.vit, hf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336))

    cases, expected = [], {}
    for index, (question, size) in enumerate(zip(QUESTIONS, [(240, 160), (100, 150)], strict=True)):
        image, prompt = tiny.image(index, size), PROMPTS[folder.name].format(question)
        image.save(folder / f"image{index}.png")
        ids, pixels = fork_ids(checkpoint, prompt), fork_pixels(image)
        cases.append({"image": f"image{index}.png", "question": question, "prompt": prompt, "input_ids": ids})
        features = expected[f"{index}.image_features"] = model.image_features(pixels)
        expected[f"{index}.pixel_values_every_7th"] = pixels[0, :, ::7, ::7].contiguous()
        expected[f"{index}.last_logits"] = model.logits(ids, features)[-16:]
    (folder / "cases.json").write_text(json.dumps(cases))
    save_file(expected, folder / "expected.safetensors")
    return folder
