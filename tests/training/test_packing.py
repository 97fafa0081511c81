import random

import pytest
import torch
from torch.nn import functional as F

from transformers_vilamr.chat.encoder import EncodedChat, MediaSpan
from transformers_vilamr.media import Medium
from transformers_vilamr.runtime.families import LayerKind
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
