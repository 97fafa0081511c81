import pytest
import torch
from torch.nn import functional as F

from transformers_vilamr.generation.engine.attention import CachedAttention, Span
from transformers_vilamr.generation.engine.cache import KeyValueCache, has_flash_attention
from transformers_vilamr.generation.engine.decoding import DecodingAttention
from transformers_vilamr.generation.engine.states import StateCache
from transformers_vilamr.runtime.families import LayerKind


@pytest.mark.equivalence
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize("new_tokens", [(1, 1, 1), (1, 9, 3)])
def test_a_step_of_uneven_rows_equals_causal_attention_over_each_row(device, dtype, tolerance, new_tokens):
    torch.manual_seed(0)
    cache, prompts = KeyValueCache(), (20, 5, 11)
    cache.resize(3, 32, [])
    rows = [
        [torch.randn(1, heads, prompt + new, 16).to(device, dtype) for heads in (6, 2, 2)]
        for prompt, new in zip(prompts, new_tokens, strict=True)
    ]

    def step(spans):
        fed = [[part.narrow(2, s.start, s.count) for part in row] for row, s in zip(rows, spans, strict=True)]
        query, key, value = (torch.cat(parts, dim=2) for parts in zip(*fed, strict=True))
        return CachedAttention(cache, spans, device, [LayerKind()])(0, query, key, value, 0.2, 0.0)

    step([Span(0, prompt) for prompt in prompts])
    output = step([Span(prompt, new) for prompt, new in zip(prompts, new_tokens, strict=True)])

    options = {"is_causal": True, "scale": 0.2, "enable_gqa": True}
    whole = [F.scaled_dot_product_attention(*(part.float() for part in row), **options) for row in rows]
    expected = torch.cat([row[:, :, prompt:] for row, prompt in zip(whole, prompts, strict=True)], dim=2)
    torch.testing.assert_close(output.float(), expected.transpose(1, 2), atol=tolerance, rtol=tolerance)


@pytest.mark.equivalence
@pytest.mark.parametrize(("heads", "key_heads", "head_size"), [(4, 4, 128), (7, 1, 64), (2, 2, 20)])
def test_long_rows_that_decode_beside_joining_ones_attend_as_they_do_alone(device, heads, key_heads, head_size):
    torch.manual_seed(0)
    cache, lengths = KeyValueCache(), [0] * 4
    rows = [
        [torch.randn(1, count, 400, head_size).to(device, torch.bfloat16) for count in (heads, key_heads, key_heads)]
        for _ in lengths
    ]
    options = {"is_causal": True, "enable_gqa": True}
    alone = [F.scaled_dot_product_attention(*(part.float() for part in row), **options) for row in rows]
    # The tokens that each row feeds in each step. The cache grows in both directions on the way.
    for decoding, joining in [([], [255, 3]), ([1, 1], [140]), ([1, 1, 1], [7]), ([1] * 4, []), ([1], [200, 150])]:
        spans = [Span(start, count) for start, count in zip(lengths, decoding + joining, strict=False)]
        fed = [
            [part.narrow(2, span.start, span.count) for part in (*row, output)]
            for span, row, output in zip(spans, rows, alone, strict=False)
        ]
        *states, expected = (torch.cat(parts, dim=2) for parts in zip(*fed, strict=True))
        needed = max(span.start + span.count for span in spans)
        cache.resize(len(spans), max(cache.tokens, needed + -needed % 32), lengths[: min(len(spans), cache.slots)])
        attend = CachedAttention(cache, spans, device, [LayerKind()])
        if not joining:
            positions = torch.tensor([span.start for span in spans], device=device)
            attend = DecodingAttention(cache, StateCache(), [LayerKind()], positions, cache.tokens)
        torch.testing.assert_close(attend(0, *states, None, 0.0).float(), expected.transpose(1, 2), atol=4e-2, rtol=0)
        lengths[: len(spans)] = [span.start + span.count for span in spans]


@pytest.mark.equivalence
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize("kind", [LayerKind(), LayerKind(100), LayerKind(100, True), LayerKind(None, True)])
def test_a_long_prompt_attends_as_under_one_whole_mask(device, dtype, tolerance, kind):
    torch.manual_seed(0)
    states = [torch.randn(1, heads, 701, 16).to(device, dtype) for heads in (4, 2, 2)]
    positions = torch.arange(701)
    reach = positions.masked_fill((positions >= 200) & (positions < 300), 299)  # An image across two chunks.
    is_seen = positions <= (reach if kind.is_bidirectional_in_images else positions)[:, None]
    is_seen &= positions > positions[:, None] - (kind.window or 701)
    expected = F.scaled_dot_product_attention(*(part.float() for part in states), is_seen.to(device), enable_gqa=True)

    cache = KeyValueCache()
    cache.resize(1, 704, [])
    steps = [CachedAttention(cache, [Span(a, b - a, reach[a:b])], device, [kind]) for a, b in ((0, 400), (400, 700))]
    outputs = [
        attend(0, *(part[:, :, a:b] for part in states), None, 0)
        for attend, a, b in zip(steps, (0, 400), (400, 700), strict=True)
    ]
    last = DecodingAttention(cache, StateCache(), [kind], torch.tensor([700], device=device), 704)
    outputs.append(last(0, *(part[:, :, 700:] for part in states), None, 0))
    torch.testing.assert_close(torch.cat(outputs, 1).float(), expected.transpose(1, 2), atol=tolerance, rtol=tolerance)


@pytest.mark.equivalence
@pytest.mark.parametrize("kind", [LayerKind(), LayerKind(100)])
@pytest.mark.parametrize(("heads", "key_heads", "head_size"), [(40, 40, 128), (9, 3, 64), (8, 2, 256)])
def test_flash_attention_equals_masked_attention(device, monkeypatch, heads, key_heads, head_size, kind):
    if not has_flash_attention(device, torch.bfloat16, head_size):
        pytest.skip("Flash attention needs an Ampere GPU or a later one.")

    def outputs():
        torch.manual_seed(0)
        cache, lengths, steps = KeyValueCache(), [0] * 3, []
        cache.resize(3, 800, [])
        for counts in [(700, 33, 640), (1, 1, 1), (5, 1, 130), (1, 1, 1)]:
            spans = list(map(Span, lengths, counts, strict=True))
            states = [torch.randn(1, count, sum(counts), head_size) for count in (heads, key_heads, key_heads)]
            attend = CachedAttention(cache, spans, device, [kind])
            if max(counts) == 1:
                attend = DecodingAttention(cache, StateCache(), [kind], torch.tensor(lengths, device=device), 800)
            steps.append(attend(0, *(part.to(device, torch.bfloat16) for part in states), None, 0.0))
            lengths = [span.start + span.count for span in spans]
        return torch.cat(steps, dim=1)

    flash = outputs()
    for module in ("attention", "cache", "decoding"):
        monkeypatch.setattr(f"transformers_vilamr.generation.engine.{module}.has_flash_attention", lambda *_: False)
    masked = outputs()
    torch.testing.assert_close(flash, masked, atol=4e-2, rtol=0)
    assert (flash - masked).norm() < 0.01 * masked.norm()
