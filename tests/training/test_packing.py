import random

import pytest
import torch
from torch.nn import functional as F

from transformers_vilamr.chat.encoder import EncodedChat, MediaSpan
from transformers_vilamr.media import Medium
from transformers_vilamr.runtime.attention import delegate_attention, swap_attention
from transformers_vilamr.runtime.families import LayerKind, layer_kinds
from transformers_vilamr.training.batches.packed_attention import PackedAttention
from transformers_vilamr.training.batches.packing import pack


@pytest.mark.equivalence
@pytest.mark.parametrize("seed", range(50))
def test_any_pack_holds_each_row_whole_and_attends_as_the_rows_do_alone(device, seed):
    generator = random.Random(seed)
    keys = [generator.choice([None, "a", "b"]) for _ in range(generator.randint(1, 7))]
    # With two kinds of token, rows are often equal, or the start of one another.
    rows = [[0, *generator.choices([1, 2], k=generator.randint(0, 6))] for _ in keys]
    images = [[MediaSpan(0, 1, Medium("image", b"", key, (1, 1)), None)] if key else [] for key in keys]
    packed = pack([EncodedChat(row, row, media) for row, media in zip(rows, images, strict=True)])

    ids = packed.fill([torch.tensor(row) for row in rows])
    assert [ids[places].tolist() for places in packed.places] == rows
    assert torch.cat(packed.places).unique().tolist() == list(range(packed.length))
    assert [span.medium.digest for span in packed.media] == list(dict.fromkeys(filter(None, keys)))
    starts = {
        (key or index, *row[: end + 1])
        for index, (key, row) in enumerate(zip(keys, rows, strict=True))
        for end in range(len(row))
    }
    assert packed.length == len(starts)

    torch.manual_seed(seed)
    query, key, value = (torch.randn(1, heads, packed.length, 8).to(device) for heads in (4, 2, 2))
    output = PackedAttention(packed, [LayerKind()]).to(query.device)(0, query, key, value, None, 0.0)
    for places in packed.places:
        alone = [states[:, :, places] for states in (query, key, value)]
        expected = F.scaled_dot_product_attention(*alone, is_causal=True, enable_gqa=True)
        torch.testing.assert_close(output[:, places], expected.transpose(1, 2))


@pytest.mark.equivalence
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("window", [None, 20])
def test_a_pack_gives_the_outputs_and_gradients_of_its_rows(device, dtype, tolerance, window):
    """On a GPU in half precision, the chats that start a tree take flash attention, and the branches take a mask."""
    rows = [[0] * 30 + [1] * 9, [0] * 30 + [2] * 21, [0] * 17 + [3] * 5, [4] * 45]
    images = [[MediaSpan(0, 1, Medium("image", b"", key, (1, 1)), None)] for key in "aaab"]
    packed = pack([EncodedChat(row, row, media) for row, media in zip(rows, images, strict=True)])
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, packed.length, 64).to(device).requires_grad_() for heads in (6, 2, 2)]
    weights = torch.randn(1, packed.length, 6, 64).to(device)

    def with_gradients(output):
        return [output, *torch.autograd.grad((output * weights).sum(), inputs)]

    expected = torch.zeros_like(weights)
    for places in packed.places:
        sees = torch.ones(len(places), len(places), dtype=torch.bool).tril().triu(1 - (window or len(places)))
        alone = [states[:, :, places] for states in inputs]
        expected[:, places] = F.scaled_dot_product_attention(*alone, sees.to(device), enable_gqa=True).transpose(1, 2)
    attend = PackedAttention(packed, [LayerKind(window)]).to(device)
    output = attend(0, *(states.to(dtype) for states in inputs), None, 0.0).float()
    for ours, exact in zip(with_gradients(output), with_gradients(expected), strict=True):
        assert (ours - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize(("attention", "warnings"), [("sdpa", 0), ("flash_attention_2", 1)])
def test_a_request_for_flash_attention_is_told_what_runs_in_its_place(assembled, monkeypatch, attention, warnings):
    model, messages = assembled[0], []
    monkeypatch.setattr("transformers_vilamr.runtime.attention.logger.warning_once", messages.append)
    swap_attention(model.get_decoder().config, attention)  # The public setter needs the package and a GPU.
    delegate_attention(model, layer_kinds(model)).close()
    assert len(messages) == warnings and all(f"`{attention}`" in message for message in messages)
