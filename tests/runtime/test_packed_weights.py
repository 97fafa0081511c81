import pytest
import torch
from bitsandbytes.nn import Linear8bitLt
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

from transformers_vilamr.runtime.packed_weights import float16_scale, pack_weights
from transformers_vilamr.runtime.views import inference_view


def packed(model):
    pack_weights(view := inference_view(model))
    return view


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (7,), (2, 700)])
def test_packed_layers_equal_plain_ones(dtype, tolerance, shape):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(48, 100), nn.Linear(100, 24, bias=False)).to(dtype)
    inputs = torch.randn(*shape, 96, dtype=dtype)[..., ::2]
    with torch.inference_mode():
        expected = model(inputs)
        view = packed(model)
        for _ in range(12):
            torch.testing.assert_close(view(inputs), expected, atol=tolerance, rtol=tolerance)


def test_the_model_and_a_later_run_see_changed_weights():
    layer, inputs = nn.Linear(8, 8, bias=False), torch.ones(2000, 8)
    with torch.no_grad():
        packed(layer)(inputs)
        layer.weight.fill_(1)
        assert (layer(inputs) == 8).all() and (packed(layer)(inputs) == 8).all()


@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters_that_are_active_disabled_or_merged(use_dora):
    config = LoraConfig(target_modules=["0"], init_lora_weights=False, use_dora=use_dora)
    model, inputs = get_peft_model(nn.Sequential(nn.Linear(16, 16)), config).eval(), torch.randn(2000, 16)

    with torch.no_grad():
        tuned = model(inputs)
        with model.disable_adapter():
            base = model(inputs)
            torch.testing.assert_close(packed(model)(inputs), base)
        torch.testing.assert_close(packed(model)(inputs), tuned)
        model.merge_adapter()
        torch.testing.assert_close(packed(model)(inputs), tuned)
        with model.disable_adapter():  # This takes the adapter out of the weights again, inside the forward pass.
            torch.testing.assert_close(packed(model)(inputs), base)


def test_siblings_are_not_packed_with_a_merged_adapter_that_is_disabled():
    mlp = LlamaMLP(LlamaConfig(hidden_size=16, intermediate_size=16, num_attention_heads=2))
    model = get_peft_model(mlp, LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    inputs = torch.randn(5000, 16)
    model.merge_adapter()
    with torch.no_grad(), model.disable_adapter():
        torch.testing.assert_close(packed(model)(inputs), model(inputs))


@pytest.mark.parametrize("stored_as", [torch.bfloat16, torch.float16, torch.float32])
def test_sibling_layers_in_one_call_and_weights_read_as_16_bits_give_float32s_results(stored_as):
    torch.manual_seed(0)
    mlp = LlamaMLP(LlamaConfig(hidden_size=64, intermediate_size=96, num_attention_heads=2, mlp_bias=True))
    mlp, inputs = mlp.to(stored_as).float(), torch.randn(3, 2000, 64)
    assert bool(float16_scale(mlp.up_proj.weight)) == (stored_as != torch.float32)
    with torch.inference_mode():
        view = packed(mlp)
        for rows in (inputs[0], inputs[1], inputs[2, :1]):
            torch.testing.assert_close(view(rows), mlp(rows), atol=1e-6, rtol=1e-5)
        view.gate_proj(inputs[0])  # Its sibling must not hand out the output for that input.
        torch.testing.assert_close(view.up_proj(inputs[1]), mlp.up_proj(inputs[1]), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-7, 1e-3, 1e6])
def test_weights_outside_the_range_of_float16_lose_nothing(scale):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(64, 8), torch.randn(2000, 64)
    with torch.inference_mode():
        for weight in layer.parameters():
            weight.copy_((weight * scale).bfloat16())
        assert float16_scale(layer.weight)
        torch.testing.assert_close(packed(layer)(inputs) / scale, layer(inputs) / scale)


@pytest.mark.parametrize(("tokens", "tolerance"), [(1, 1e-5), (31, 1e-5), (200, 3e-2)])
def test_an_int8_layer_gives_the_product_with_its_rounded_weights(tokens, tolerance):
    torch.manual_seed(0)
    layer, inputs = Linear8bitLt(64, 24, has_fp16_weights=False).to("cpu"), torch.randn(1, tokens, 64)
    with torch.inference_mode():
        expected = nn.functional.linear(inputs, layer.weight.data * layer.weight.SCB[:, None] / 127, layer.bias)
        assert (packed(layer)(inputs) - expected).norm() < tolerance * expected.norm()
