"""
Exports models whose conv branch is not zero, each with a chat and this package's logits for it, for `compare.py`.

    python -m tests.in_vllm.write_exports OUTPUT default qwen3_vl

`default` is the real default model, `assembled` a tiny one of the paper's form, and any other name a tiny graft.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

import transformers_vilamr as vilamr
from tests import tiny, tiny_families
from transformers_vilamr.chat.encoder import ChatEncoder
from transformers_vilamr.chat.prompts import choose_thinking
from transformers_vilamr.generation.endpoint.bodies import to_request
from transformers_vilamr.generation.requests import Request

# The second turn of Chain-of-Description.
CHAT = [
    *tiny.chat("Describe the images.", tiny.image(0, (400, 300)), tiny.image(1, (200, 320))),
    {"role": "assistant", "content": [{"type": "text", "text": "Coloured blocks."}]},
    *tiny.chat("Which is brighter?"),
]


def build(name, scratch):
    torch.manual_seed(0)
    if name == "default":
        model, processor = vilamr.graft(dtype=torch.float32, device="cpu")
        torch.nn.init.normal_(model.model.connector.conv_proj.weight, std=0.01)
        return model, processor
    conv_tower = tiny.conv_tower(scratch / "conv")
    if name == "assembled":  # Granite's head scales its logits.
        decoder = tiny.language_model(scratch / "lm", "granite", logits_scaling=4.0)
        return vilamr.assemble(
            decoder, tiny.vision_tower(scratch / "vit"), conv_tower, max_tiles=4, conv_image_size=128
        )
    # vLLM relies on two traits of the real Gemmas: an image's tokens outnumber its line breaks, and padding is id 0.
    model, processor = tiny_families.tuned_graft(name, conv_tower, **{"image_tokens": 16} if name == "gemma3" else {})
    if name == "gemma4":
        model.config.text_config.pad_token_id = 0
    return model, processor


def write(name, output, scratch):
    model, processor = build(name, scratch)
    vilamr.export(tiny.save(scratch / "model", model, processor), output / name)

    encoder = ChatEncoder(processor, thinking=choose_thinking(processor, None))
    ids = encoder.prompt(CHAT, encoder.media.prepare).ids
    text = encoder.template.for_processor([encoder.template.render(CHAT, add_generation_prompt=True)])
    inputs = processor(**text, images=[[part["image"] for part in CHAT[0]["content"][:2]]], return_tensors="pt")
    assert inputs.input_ids[0].tolist() == ids
    logits = model.eval()(**inputs).logits[0]
    for key, weight in model.named_parameters():
        if "conv_proj.weight" in key:
            weight.zero_()
    print(f"{name}: the conv branch moves the logits by {(model(**inputs).logits[0] - logits).abs().max():.1e}")

    request = Request(CHAT, max_new_tokens=1, then=None, row_name=name, seed=0)
    body = to_request(request, vilamr.Endpoint("http://127.0.0.1/v1", name), {"temperature": 0})
    torch.save({"messages": json.dumps(body["messages"]), "ids": ids, "logits": logits}, output / f"{name}.pt")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as scratch:
            write(name, Path(sys.argv[1]), Path(scratch))
