import random

import pytest
import torch
from torch.nn import functional as F

from transformers_vilamr.training.batches.packing import pack


@pytest.mark.equivalence
@pytest.mark.parametrize("seed", range(50))
def test_any_pack_holds_each_row_whole_and_attends_as_the_rows_do_alone(device, seed):
    generator = random.Random(seed)
    keys = [generator.choice([None, "a", "b"]) for _ in range(generator.randint(1, 7))]
    # With two kinds of token, rows are often equal, or the start of one another.
    rows = [[0, *generator.choices([1, 2], k=generator.randint(0, 6))] for _ in keys]
    packed = pack(rows, keys)

    ids = packed.fill([torch.tensor(row) for row in rows])
    assert [ids[places].tolist() for places in packed.places] == rows
    assert torch.cat(packed.places).unique().tolist() == list(range(packed.length))
    assert packed.first_rows == [row for row, key in enumerate(keys) if key is None or keys.index(key) == row]
    for row, places in enumerate(packed.places):
        for other in range(row):
            may_share = keys[row] is not None and keys[row] == keys[other]
            assert torch.isin(places, packed.places[other]).any() == may_share

    torch.manual_seed(seed)
    query, key, value = (torch.randn(1, heads, packed.length, 8).to(device) for heads in (4, 2, 2))
    output = packed.attention.to(query.device)(0, query, key, value, None, 0.0)
    for places in packed.places:
        alone = [states[:, :, places] for states in (query, key, value)]
        expected = F.scaled_dot_product_attention(*alone, is_causal=True, enable_gqa=True)
        torch.testing.assert_close(output[:, places], expected.transpose(1, 2))
