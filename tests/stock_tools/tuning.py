"""Adapters and data for the tests of stock tools."""

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModel

from tests import tiny

QUESTION = [{"role": "user", "content": "What colour is the square?"}]


def reply(text):
    return [{"role": "assistant", "content": text}]


def data(*rows):
    """Each row asks `QUESTION` about its own image, unless it names its `images`."""
    return Dataset.from_list(
        [{"prompt": QUESTION, "images": [tiny.image(index)]} | row for index, row in enumerate(rows)]
    )


def arguments(config_class, folder, **options):
    """Quiet, in float32, and on the GPU if there is one."""
    defaults = {
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return config_class(str(folder), **defaults | options)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def adapted(checkpoint, seed=0, dtype="auto", **options):
    """The checkpoint with an adapter that is not the identity, as after tuning."""
    torch.manual_seed(seed)
    model = get_peft_model(AutoModel.from_pretrained(checkpoint, dtype=dtype), LoraConfig(**options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return model


def adapted_parts(model):
    """The parts of a ViLaMR in which something trains."""
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    parts = ("vision_tower", "conv_tower", "connector", "language_model", "lm_head")
    return {part for part in parts if any(part in name for name in names)}


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def assert_other_logits(actual, expected):
    assert (actual - expected).abs().max() > 0.05
