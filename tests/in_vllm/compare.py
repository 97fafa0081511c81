"""
Compares the exports of `write_exports.py` with this package's logits, in an environment with vLLM and timm alone.

    VLLM_ENV/bin/python tests/in_vllm/compare.py OUTPUT/default OUTPUT/qwen3_vl

It runs vLLM's chat renderer, processor, weight loader and model class on a CPU, but not its engine.
"""

import contextlib
import importlib.util
import json
import os
import sys
import tempfile
import traceback
from multiprocessing.reduction import ForkingPickler

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1")

import torch
import transformers
import vllm.triton_utils
from vllm.config import CompilationConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory, init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.utils import group_and_batch_mm_kwargs
from vllm.renderers import ChatParams, renderer_from_config

TOLERANCE = 2e-3


def in_transformers(folder, messages):
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=True)
    for message in messages:
        if isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    return inputs.input_ids[0].tolist(), model(**inputs).logits[0]


def in_vllm(folder, messages):
    vllm.triton_utils.HAS_TRITON = True  # The config refuses a CPU without it.
    config = VllmConfig(
        model_config=ModelConfig(folder, dtype="float32", trust_remote_code=True, enforce_eager=True),
        compilation_config=CompilationConfig(mode=0, custom_ops=["none"]),
    )
    vllm.triton_utils.HAS_TRITON = False
    ForkingPickler.loads(ForkingPickler.dumps(config))  # As the engine sends it to its workers.

    chat = ChatParams(chat_template_kwargs={"add_generation_prompt": True})
    _, [prompt] = renderer_from_config(config).render_chat([messages], chat)
    ids, items, places = prompt["prompt_token_ids"], prompt["mm_kwargs"]["image"], prompt["mm_placeholders"]["image"]
    is_image, reach = torch.zeros(len(ids), dtype=torch.bool), torch.arange(len(ids))
    for place in places:
        for first, last in place.extract_embeds_range():
            is_image[first : last + 1] = True
            if config.model_config.is_mm_prefix_lm:
                reach[first : last + 1] = last
    Attention.forward = attention_up_to(reach)

    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        initialize_model_parallel()
        model, positions = get_model(vllm_config=config), torch.arange(len(ids))
        if config.model_config.uses_mrope:
            images = [MultiModalFeatureSpec(item, "image", "", at) for item, at in zip(items, places, strict=True)]
            positions, _ = model.get_mrope_input_positions(ids, images)
        with set_forward_context(None, config):
            batches = group_and_batch_mm_kwargs([("image", item) for item in items])
            features = [feature for *_, batch in batches for feature in model.embed_multimodal(**batch)]
            embeddings = model.embed_input_ids(torch.tensor(ids), features, is_multimodal=is_image)
            return ids, model.compute_logits(model(None, positions, inputs_embeds=embeddings))


def attention_up_to(reach):
    """In place of paged attention, whose CPU kernels the wheel lacks. `reach` is the last place that a token sees."""
    positions = torch.arange(len(reach))

    def forward(self, *parts):
        mask = (positions <= reach[:, None]) & (positions[:, None] - positions < (self.sliding_window or len(reach)))
        heads = (part.reshape(len(part), -1, self.head_size).transpose(0, 1) for part in parts)
        output = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=self.impl.scale, enable_gqa=True)
        return output.transpose(0, 1).flatten(1)

    return forward


def agrees(folder, run):
    expected = torch.load(f"{folder}.pt")
    try:
        ids, logits = run(folder, json.loads(expected["messages"]))
        assert ids == expected["ids"], "The prompt has other token ids."
    except Exception as error:
        traceback.print_exc()
        print(f"{folder} {run.__name__}: {error!r:.200}")
        return False
    difference = (logits - expected["logits"]).abs().max()
    print(f"{folder} {run.__name__}: the same {len(ids)} ids, and logits within {difference:.1e}")
    return difference < TOLERANCE


if __name__ == "__main__":
    assert not importlib.util.find_spec("transformers_vilamr"), "Use an environment without the package."
    torch.set_grad_enabled(False)
    # vLLM changes classes of Transformers, so it goes last.
    results = [agrees(folder.rstrip("/"), run) for run in (in_transformers, in_vllm) for folder in sys.argv[1:]]
    sys.exit(not all(results))
