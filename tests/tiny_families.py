"""
Tiny random models of today's VLM classes, each with its real processor class and chat template, built offline.

`build(model_type)` gives a fresh (model, processor), and `folder(model_type)` the same pair, saved once a process.
Both take `template`, the name of another chat template that TRL ships.
"""

import copy
import functools
import tempfile
from pathlib import Path

import torch
import transformers as hf
import trl
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

import transformers_vilamr as vilamr
from tests import tiny

TEXT = tiny.TEXT_SHAPE | {"head_dim": 8, "max_position_embeddings": 4096}
VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 16}
QWEN4 = RECURRENT | {
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
QWEN_MEDIA = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


def real_template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def chatml_template(image_mark):
    """For the families whose template TRL does not ship."""
    return (
        "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
        "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
        "{{ '" + image_mark + "' if part['type'] == 'image' else part['text'] }}{% endfor %}{% endif %}"
        "{{ '<|im_end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )


def byte_tokenizer(special=("<|im_start|>",), *, bos=None, eos="<|im_end|>", plain=(), **named):
    """One token a byte. `named` tokens become attributes of the tokenizer, and `plain` ones are not special."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", *([bos] if bos else []), eos, *special, *named.values()])
    backend.add_tokens([AddedToken(token, normalized=False, special=False) for token in plain])
    return hf.TokenizersBackend(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, pad_token="<|endoftext|>", extra_special_tokens=named
    )


def text_config(processor, **fields):
    return TEXT | tiny.token_ids(processor.tokenizer) | fields


def qwen_parts(processor_class, video_class, template, **tokens):
    """A processor that gives an image 4 to 16 tokens, and the config's ids of the media tokens."""
    special = ["<|im_start|>", "<|box_start|>", "<|box_end|>", *QWEN_MEDIA.values()]
    tokenizer = byte_tokenizer(special, plain=["<think>", "</think>"], **tokens)
    pixels = hf.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 64 * 64, "longest_edge": 128 * 128})
    processor = processor_class(pixels, tokenizer, video_class(patch_size=16), chat_template=template)
    return processor, {name: tokenizer.convert_tokens_to_ids(token) for name, token in QWEN_MEDIA.items()}


def qwen(model_type, template, text=None, vision=None):
    classes = (hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor)
    if model_type == "qwen2_5_vl":
        classes = (hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor)
    processor, ids = qwen_parts(*classes, real_template(template))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    rope |= {"partial_rotary_factor": 1.0} if "layer_types" in (text or {}) else {}
    vit = {"depth": 2, "num_heads": 2, "patch_size": 16, "hidden_size": 16, "intermediate_size": 24}
    vit |= {"out_hidden_size": 32, "initializer_range": 0.3} | (vision or {})
    text = text_config(processor, rope_parameters=rope, **(text or {}))
    return hf.AutoConfig.for_model(model_type, vision_config=vit, text_config=text, **ids), processor


def gemma3(template="gemma3", image_tokens=4):
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = byte_tokenizer(["<start_of_turn>"], bos="<bos>", eos="<end_of_turn>", **marks)
    pixels = hf.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    processor = hf.Gemma3Processor(
        pixels, tokenizer, chat_template=real_template(template), image_seq_length=image_tokens
    )
    config = hf.Gemma3Config(
        text_config=text_config(processor, **SLIDING),
        vision_config=VIT | {"image_size": 64, "patch_size": 16},
        mm_tokens_per_image=image_tokens,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return config, processor


def gemma4(model_type, template="gemma4", like_the_large_ones=False):
    """An image takes up to 70 tokens, the fewest that the processor allows."""
    marks = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    marks |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    special = ["<|turn>", "<|channel>", "<channel|>", "<|think|>"]
    tokenizer = byte_tokenizer(special, bos="<bos>", eos="<turn|>", plain=["thought"], **marks)
    is_unified = model_type == "gemma4_unified"
    prefix = "Gemma4Unified" if is_unified else "Gemma4"
    processor = getattr(hf, f"{prefix}Processor")(
        feature_extractor=getattr(hf, f"{prefix}AudioFeatureExtractor")(),
        image_processor=getattr(hf, f"{prefix}ImageProcessor")(max_soft_tokens=70, patch_size=4),
        tokenizer=tokenizer,
        video_processor=getattr(hf, f"{prefix}VideoProcessor")(),
        chat_template=real_template(template),
    )
    text = text_config(processor, global_head_dim=8, **SLIDING)
    if like_the_large_ones:  # Bidirectional in images. Like the small ones too, its later layers share keys and values.
        text |= {"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2, "num_kv_shared_layers": 2}
        text |= {"use_bidirectional_attention": "vision", "global_head_dim": 16}
    if is_unified:  # It has no ViT, and an image's tokens attend to each other in both directions.
        vision = {"patch_size": 4, "mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 80}
    else:
        vision = VIT | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 256}
        text |= {"vocab_size_per_layer_input": len(tokenizer), "hidden_size_per_layer_input": 4}
    ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in ("boi_token", "eoi_token", "image_token")}
    ids |= {"video_token_id": processor.video_token_id, "audio_token_id": tokenizer.audio_token_id}
    return hf.AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision, audio_config=None, **ids
    ), processor


def internvl():
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = byte_tokenizer(video_token="<video>", **marks)
    processor = hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(size={"height": 64, "width": 64}, max_patches=4),
        tokenizer,
        hf.InternVLVideoProcessor(size={"height": 64, "width": 64}),
        image_seq_length=4,
        chat_template=chatml_template("<IMG_CONTEXT>\n"),
    )
    config = hf.InternVLConfig(
        text_config=text_config(processor, model_type="qwen2"),
        vision_config=VIT | {"image_size": 64, "patch_size": 16, "initializer_range": 0.3},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )
    return config, processor


def lfm2_vl(template="lfm2_2_5_vl"):
    marks = {"image_token": "<image>", "image_start_token": "<|image_start|>", "image_end_token": "<|image_end|>"}
    tiles = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5)]
    tokenizer = byte_tokenizer(
        ["<|im_start|>", *tiles], bos="<|startoftext|>", image_thumbnail="<|img_thumbnail|>", **marks
    )
    pixels = hf.Lfm2VlImageProcessor(min_image_tokens=4, max_image_tokens=16, tile_size=64, max_tiles=4)
    processor = hf.Lfm2VlProcessor(pixels, tokenizer, chat_template=real_template(template))
    config = hf.Lfm2VlConfig(
        text_config=text_config(processor, model_type="lfm2", layer_types=["conv", "full_attention"]),
        vision_config=VIT | {"model_type": "siglip2_vision_model"},
        projector_hidden_size=32,
        image_token_id=tokenizer.image_token_id,
    )
    return config, processor


def lfm3_vl():
    template = chatml_template("<|vision_start|><|image_pad|><|vision_end|>")
    processor, ids = qwen_parts(hf.Lfm3VlProcessor, hf.Qwen3VLVideoProcessor, template)
    config = hf.Lfm3VlConfig(
        text_config=text_config(processor, model_type="lfm3", layer_types=["conv", "full_attention"]),
        vision_config=VIT | {"num_key_value_heads": 2, "initializer_range": 0.3},
        projector_hidden_size=32,
        **ids,
    )
    return config, processor


def smolvlm2(template="smolvlm"):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<|im_start|>", "<global-img>", "<fake_token_around_image>", "<image>", *tiles]
    tokenizer = byte_tokenizer(special, eos="<end_of_utterance>")
    pixels = hf.SmolVLMImageProcessor(size={"longest_edge": 128}, max_image_size={"longest_edge": 64})
    processor = hf.SmolVLMProcessor(
        pixels, tokenizer, hf.SmolVLMVideoProcessor(), image_seq_len=4, chat_template=real_template(template)
    )
    config = hf.SmolVLMConfig(
        vision_config=VIT | {"image_size": 64, "patch_size": 16},
        text_config=text_config(processor, model_type="llama"),
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=2,
    )
    return config, processor


def glm4v(model_type, **text):
    marks = {"image_token_id": "<|image|>", "video_token_id": "<|video|>"}
    marks |= {f"{kind}_start_token_id": f"<|begin_of_{kind}|>" for kind in ("image", "video")}
    marks |= {f"{kind}_end_token_id": f"<|end_of_{kind}|>" for kind in ("image", "video")}
    tokenizer = byte_tokenizer(["<|im_start|>", *marks.values()])
    pixels = hf.Glm4vImageProcessor(size={"shortest_edge": 2 * 56 * 56, "longest_edge": 2 * 112 * 112})
    template = chatml_template("<|begin_of_image|><|image|><|end_of_image|>")
    processor = hf.Glm4vProcessor(pixels, tokenizer, hf.Glm4vVideoProcessor(), chat_template=template)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=text_config(processor, rope_parameters=rope, **text),
        vision_config={"depth": 2, "num_heads": 2, "hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32},
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in marks.items()},
    )
    return config, processor


def exaone4_5():
    template = chatml_template("<|vision_start|><|image_pad|><|vision_end|>")
    processor, ids = qwen_parts(hf.Exaone4_5_Processor, hf.Qwen2VLVideoProcessor, template)
    vit = {"depth": 2, "num_heads": 2, "num_key_value_heads": 2, "patch_size": 16, "hidden_size": 16}
    vit |= {"intermediate_size": 24, "out_hidden_size": 32, "window_size": 64, "fullatt_block_indexes": [1]}
    text = text_config(processor, model_type="exaone4", **SLIDING)
    return hf.Exaone4_5_Config(text_config=text, vision_config=vit, **ids), processor


def mistral3():
    tokenizer = byte_tokenizer(["<|im_start|>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    pixels = hf.PixtralImageProcessor(size={"longest_edge": 112}, patch_size=14)
    processor = hf.PixtralProcessor(
        pixels, tokenizer, patch_size=14, spatial_merge_size=2, chat_template=chatml_template("[IMG]")
    )
    config = hf.Mistral3Config(
        text_config=text_config(processor, model_type="mistral", sliding_window=None),
        vision_config=VIT | {"model_type": "pixtral", "head_dim": 8, "image_size": 112, "patch_size": 14},
        image_token_index=processor.image_token_id,
        tie_word_embeddings=False,
    )
    return config, processor


def _qwen_family(model_type, template, **parts):
    return {model_type: functools.partial(qwen, model_type, template=template, **parts)}


# By `model_type`, a function that gives (config, processor).
FAMILIES = {
    **_qwen_family("qwen2_5_vl", "qwen2_5_vl", vision={"window_size": 64, "fullatt_block_indexes": [1]}),
    **_qwen_family("qwen3_vl", "qwen3_vl", vision={"deepstack_visual_indexes": [0]}),
    **_qwen_family("qwen3_vl_moe", "qwen3_vl", text=EXPERTS, vision={"deepstack_visual_indexes": [0]}),
    **_qwen_family("qwen3_5", "qwen3_5_nothink", text=RECURRENT),
    **_qwen_family("qwen3_5_moe", "qwen3_5_nothink", text=RECURRENT | SHARED_EXPERT),
    **_qwen_family("qwen4", "qwen3_5_nothink", text=QWEN4),
    **_qwen_family("qwen4_moe", "qwen3_5_nothink", text=QWEN4 | SHARED_EXPERT),
    "gemma3": gemma3,
    "gemma4": functools.partial(gemma4, "gemma4"),
    "gemma4_unified": functools.partial(gemma4, "gemma4_unified"),
    "internvl": internvl,
    "lfm2_vl": lfm2_vl,
    "lfm3_vl": lfm3_vl,
    "smolvlm": smolvlm2,
}
# The other donors of grafts. Their decoders are of kinds that the families above have too.
MORE_DONORS = {
    **_qwen_family("qwen4_exp", "qwen3_5_nothink", text=QWEN4 | SHARED_EXPERT),
    "glm4v": functools.partial(glm4v, "glm4v"),
    "glm4v_moe": functools.partial(
        glm4v, "glm4v_moe", n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    ),
    "exaone4_5": exaone4_5,
    "mistral3": mistral3,
}

# As (model_type, options, is_graft): each family's graft, and a stock model with each kind of decoder.
GRAFTS_AND_STOCK = [
    *((model_type, {}, True) for model_type in FAMILIES | MORE_DONORS),
    *((model_type, {}, False) for model_type in ("qwen3_5", "qwen4", "gemma3", "lfm2_vl")),
    *(("gemma4", {"like_the_large_ones": True, "template": "gemma4_v10"}, is_graft) for is_graft in (True, False)),
]
# These have attention that the engine and packing cannot reproduce.
WITHOUT_OUR_ATTENTION = ("qwen4", "gemma4_unified")


@functools.cache
def _build(model_type, **options):
    config, processor = (FAMILIES | MORE_DONORS)[model_type](**options)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = hf.AutoModelForImageTextToText.from_config(config).eval()
        if model_type == "gemma3":  # Its projector starts at zero, and the image would then change nothing.
            torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    if model_type.startswith("gemma"):  # Its embeddings are scaled up and tied, so it would repeat its last token.
        with torch.no_grad():
            model.get_input_embeddings().weight.mul_(0.1)
            model.get_decoder().norm.weight.add_(5)
            # Gemma 4 does not scale its attention logits. Over four random layers that would magnify rounding errors.
            for layer in model.get_decoder().layers if options.get("like_the_large_ones") else ():
                layer.self_attn.q_norm.weight.mul_(0.3)
    return model, processor


def build(model_type, **options):
    """A (model, processor) that the caller may change."""
    return copy.deepcopy(_build(model_type, **options))


@functools.cache
def _saved(model_type, **options):
    directory = tempfile.TemporaryDirectory(prefix=f"tiny-{model_type}-")
    tiny.save(directory.name, *_build(model_type, **options))
    return directory  # The cache keeps it alive until the process ends.


def folder(model_type, **options):
    """The folder of the saved model and processor. Tests share it, so they must not write to it."""
    return _saved(model_type, **options).name


def tuned_graft(model_type, conv_tower, **options):
    """A graft on the CPU whose conv branch is not zero, as after tuning, and its processor."""
    model, processor = vilamr.graft(folder(model_type, **options), conv_tower, dtype=torch.float32)
    generator = torch.Generator().manual_seed(1)
    for weight in model.cpu().model.conv_gate.parameters():
        torch.nn.init.normal_(weight, std=0.01, generator=generator)
    return model, processor


def graft_or_stock(model_type, options, is_graft, conv_tower):
    """The (model, processor) of an entry in `GRAFTS_AND_STOCK`."""
    return tuned_graft(model_type, conv_tower, **options) if is_graft else build(model_type, **options)
