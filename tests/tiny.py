"""Tiny random models of the real classes, built offline."""

import functools
import json

import numpy as np
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CORPUS = [
    "Describe the image in detail: the objects, the scene, the colours and where things are.",
    "What colour is the square? A. red B. green C. blue D. yellow Answer: A",
    "Think step by step, then answer with the letter of the right option. User Assistant USER ASSISTANT",
]
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message['role'] | capitalize }}"
    "{{ ':' if message['content'][0]['type'] == 'image' else ': ' }}{% for part in message['content'] %}"
    "{{ '<image>' if part['type'] == 'image' else part['text'] }}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Like LLaVA-1.5's, it writes neither a BOS nor an EOS.
LLAVA_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | upper }}: {% for part in message['content'] %}"
    "{{ '<image>\n' if part['type'] == 'image' else part['text'] + ' ' }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part['type'] == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    # At the usual 0.02, a random model repeats one token whatever its prompt, and equivalences prove nothing.
    "initializer_range": 0.3,
}
VIT_SHAPE = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}


def image(seed=0, size=(40, 30)):
    """A distinct picture for each seed."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def as_imagenet_input(picture, shape):
    """What a ConvNeXt that was trained on ImageNet expects of this picture at this (height, width)."""
    pixels = torch.tensor(np.asarray(picture.resize(tuple(shape)[::-1]))) / 255
    return ((pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(2, 0, 1)


def byte_level_tokenizer(special_tokens=("<|im_start|>", "<|im_end|>"), **kwargs):
    """BPE as in GPT-2 and Qwen. It adds no BOS, and pads with its EOS."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_special_tokens(list(special_tokens))
    tokens = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return hf.TokenizersBackend(tokenizer_object=backend, **(tokens | kwargs))


def sentencepiece_tokenizer(**kwargs):
    """BPE over word-start pieces, as in Llama 2. It adds a BOS."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [chr(code) for code in (10, *range(33, 127))]
    special_tokens = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return hf.TokenizersBackend(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>", **kwargs
    )


def token_ids(tokenizer):
    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    return {"vocab_size": len(tokenizer), **{name: getattr(tokenizer, name) for name in names}}


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def language_model(folder, model_type="llama", tokenizer=None, **config):
    torch.manual_seed(0)
    tokenizer = tokenizer or byte_level_tokenizer(chat_template=CHATML)
    config = hf.AutoConfig.for_model(model_type, **(TEXT_SHAPE | token_ids(tokenizer) | config))
    return save(folder, hf.AutoModelForCausalLM.from_config(config), tokenizer)


def vision_tower(folder, family="clip"):
    torch.manual_seed(0)
    cropping = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    if family == "dinov2":
        # Like the real one, it has position embeddings for a larger image than its processor makes.
        model = hf.Dinov2Model(hf.Dinov2Config(**VIT_SHAPE | {"image_size": 64}))
        return save(folder, model, hf.BitImageProcessor(**cropping))
    towers = {
        "vision_config": VIT_SHAPE | {"intermediate_size": 24},
        "text_config": {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2},
    }
    if family == "siglip":
        processor = hf.SiglipImageProcessor(size={"height": 32, "width": 32})
        return save(folder, hf.SiglipModel(hf.SiglipConfig(**towers)), processor)
    return save(folder, hf.CLIPModel(hf.CLIPConfig(**towers)), hf.CLIPImageProcessor(**cropping))


def conv_tower(folder, architecture="test_convnext2", **model_args):
    torch.manual_seed(0)
    model_args = {"dims": [8, 8, 16, 16], "ls_init_value": 0.5} | model_args
    model = timm.create_model(architecture, **model_args)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"architecture": architecture, "model_args": model_args, "pretrained_cfg": {"num_classes": 1000}}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    return str(folder)


def smolvlm(folder):
    torch.manual_seed(0)
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special_tokens = ["<|im_start|>", "<|im_end|>", "<global-img>", "<fake_token_around_image>", "<image>"]
    tokenizer = byte_level_tokenizer([*special_tokens, "<end_of_utterance>", *tiles], eos_token="<end_of_utterance>")
    image_processor = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = hf.Idefics3Processor(image_processor, tokenizer, image_seq_len=4, chat_template=SMOLVLM_TEMPLATE)
    config = hf.Idefics3Config(
        vision_config=VIT_SHAPE | {"intermediate_size": 24},
        text_config=TEXT_SHAPE | token_ids(tokenizer) | {"model_type": "llama"},
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=2,
    )
    return save(folder, hf.Idefics3ForConditionalGeneration(config), processor)


def llava(folder, pad=False):
    torch.manual_seed(0)
    tokenizer = sentencepiece_tokenizer(pad_token="<unk>")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    processor = hf.LlavaProcessor(
        hf.LlavaImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}, do_pad=pad),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=LLAVA_TEMPLATE,
    )
    config = hf.LlavaConfig(
        vision_config=VIT_SHAPE | {"intermediate_size": 24},
        text_config=TEXT_SHAPE | token_ids(tokenizer),
        image_token_index=processor.image_token_id,
    )
    return save(folder, hf.LlavaForConditionalGeneration(config), processor)


def qwen_vl(folder, model_type):
    torch.manual_seed(0)
    media_tokens = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = byte_level_tokenizer(["<|im_start|>", "<|im_end|>", *media_tokens])
    is_qwen3 = model_type == "qwen3_vl"
    pixels = {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 32 * 32}}
    processor_class = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}[
        model_type
    ] + "Processor"
    processor = getattr(hf, processor_class)(
        hf.Qwen2VLImageProcessor(**pixels),
        tokenizer,
        (hf.Qwen3VLVideoProcessor if is_qwen3 else hf.Qwen2VLVideoProcessor)(),
        chat_template=QWEN_TEMPLATE,
    )
    vision = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.3} | {
        "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
        "qwen2_5_vl": {"hidden_size": 16, "out_hidden_size": 32, "intermediate_size": 24, "window_size": 16},
        "qwen3_vl": {
            "hidden_size": 16,
            "out_hidden_size": 32,
            "intermediate_size": 24,
            "deepstack_visual_indexes": [0],
        },
    }[model_type]
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = hf.AutoConfig.for_model(
        model_type,
        vision_config=vision,
        text_config=TEXT_SHAPE | token_ids(tokenizer) | rope | ({"head_dim": 8} if is_qwen3 else {}),
        **dict(zip(names, tokenizer.convert_tokens_to_ids(media_tokens), strict=True)),
    )
    return save(folder, hf.AutoModelForImageTextToText.from_config(config), processor)


def qwen2_audio(folder):
    torch.manual_seed(0)
    tokenizer = byte_level_tokenizer(["<|im_start|>", "<|im_end|>", "<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"])
    extractor = hf.WhisperFeatureExtractor(feature_size=16, chunk_length=2)
    processor = hf.Qwen2AudioProcessor(extractor, tokenizer, chat_template=QWEN_TEMPLATE)
    encoder = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
    config = hf.Qwen2AudioConfig(
        audio_config=encoder | {"num_mel_bins": 16, "max_source_positions": 100, "initializer_range": 0.3},
        text_config=TEXT_SHAPE | token_ids(tokenizer) | {"model_type": "qwen2"},
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    return save(folder, hf.Qwen2AudioForConditionalGeneration(config), processor)


STOCK_MODELS = {
    "smolvlm": smolvlm,
    "llava": llava,
    "qwen2_audio": qwen2_audio,
    **{name: functools.partial(qwen_vl, model_type=name) for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")},
}


def chat(text, *images):
    content = [*({"type": "image", "image": picture} for picture in images), {"type": "text", "text": text}]
    return [{"role": "user", "content": content}]


def encode(processor, conversations, **processor_kwargs):
    """Model inputs, made the stock way."""
    return processor.apply_chat_template(
        conversations,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=processor_kwargs,
    )


@torch.no_grad()
def logits(model, processor, conversation=None):
    inputs = encode(processor, conversation or chat("What colour is the square?", image()))
    return model.eval()(**inputs.to(model.device)).logits.cpu()
