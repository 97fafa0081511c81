from types import SimpleNamespace

import pytest
import torch
from torch import nn

from transformers_vilamr.training import precision


@pytest.mark.equivalence
def test_casting_weights_twice_changes_no_output_or_gradient(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8, bias=False)).to(device, torch.float16)
    model.requires_grad_(False).dtype = torch.float16
    trained = [torch.randn(2, 5, 8).to(device).requires_grad_(), model[0].bias.requires_grad_()]

    def output_and_gradients():
        with torch.autocast(device.type, torch.bfloat16):
            output = model(trained[0])
        return output, *torch.autograd.grad(output.float().square().sum(), trained)

    with precision.casting_weights_twice(model):
        ours = output_and_gradients()
    torch.testing.assert_close(ours, output_and_gradients())
    assert not any("forward" in vars(layer) for layer in model)


@pytest.mark.parametrize(
    ("dtype", "has_bfloat16", "asked", "expected"),
    [
        (torch.float16, False, "no", "fp16"),
        (torch.float32, False, "no", "no"),
        (torch.float16, False, "bf16", "bf16"),
        (torch.float16, True, "no", "no"),
    ],
)
def test_float16_gets_loss_scaling_on_a_gpu_without_bfloat16(monkeypatch, dtype, has_bfloat16, asked, expected):
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda _: has_bfloat16)
    args = SimpleNamespace(use_cpu=False, device=torch.device("cuda"), fp16=False, mixed_precision=asked)
    precision.scale_loss_if_needed(args, SimpleNamespace(dtype=dtype))
    assert (args.mixed_precision, args.fp16) == (expected, expected == "fp16")
