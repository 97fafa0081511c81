import collections
import random

import pytest

from transformers_vilamr import CurriculumSampler
from transformers_vilamr.training.order.balancing import BalancedSampler
from transformers_vilamr.training.order.curriculum import EpochSampler


def pools_of(understanding, reasoning):
    return ["understanding"] * understanding + ["reasoning"] * reasoning


@pytest.mark.parametrize("seed", range(60))
def test_shares_are_exact_every_row_is_seen_and_none_repeats_early(seed):
    generator = random.Random(seed)
    pools = pools_of(generator.randint(1, 80), generator.randint(1, 80))
    generator.shuffle(pools)
    ratios = [generator.randint(1, 9) / 10 for _ in range(generator.randint(1, 4))]
    keys = [generator.choice([None, *range(10)]) for _ in pools]
    step = generator.choice([1, 4, 6])
    sampler = CurriculumSampler(
        pools, ratios, seed=seed, multiple_of=step, group_keys=keys, max_group_size=generator.randint(1, 4)
    )

    order, size = list(sampler), sampler.round_size
    assert order == list(sampler)
    assert len(order) == len(sampler) == size * len(ratios)
    assert size % step == 0
    assert set(order) == set(range(len(pools)))
    for index, ratio in enumerate(ratios):
        reasoning = sum(pools[row] == "reasoning" for row in order[index * size : (index + 1) * size])
        assert abs(reasoning - ratio * size) <= 0.5 + 1e-9
    for pool, count in collections.Counter(pools).items():
        drawn = [row for row in order if pools[row] == pool]
        for start in range(0, len(drawn), count):
            assert len(set(drawn[start : start + count])) == len(drawn[start : start + count])


def test_the_papers_round_size():
    sampler = CurriculumSampler(pools_of(76_000, 190_000))
    assert sampler.round_size == 237_500
    assert sampler.round_counts()[0] == {"understanding": 142_500, "reasoning": 95_000}


def test_a_small_round_reports_what_it_leaves_out():
    assert (
        "12 of 50 understanding rows, 18 of 50 reasoning rows"
        in CurriculumSampler(pools_of(50, 50), round_size=10).summary()
    )


def test_the_order_stays_the_one_that_saved_runs_resume_with():
    sampler = CurriculumSampler(["understanding", "reasoning"] * 4, group_keys=[0] * 4 + [1] * 4, max_group_size=2)
    assert list(sampler) == [2, 0, 1, 3, 4, 6, 5, 7, 6, 7, 4, 5, 3, 1, 7]


def test_the_seed_decides_the_order():
    assert list(CurriculumSampler(pools_of(9, 9), seed=1)) != list(CurriculumSampler(pools_of(9, 9), seed=2))


@pytest.mark.parametrize(
    ("pools", "options", "message"),
    [
        (pools_of(0, 3), {}, "understanding pool is empty"),
        (pools_of(3, 0), {}, "reasoning pool is empty"),
        ([*pools_of(1, 1), None], {}, "Row 3 has the `pool` None"),
        (pools_of(2, 2), {"reasoning_ratios": [40, 60]}, "a share from 0 to 1"),
        (pools_of(2, 2), {"reasoning_ratios": [float("nan")]}, "a share from 0 to 1"),
        (pools_of(2, 2), {"reasoning_ratios": []}, "a share from 0 to 1"),
        (pools_of(2, 2), {"reasoning_ratios": [1.0]}, "no understanding row would be seen"),
        (pools_of(2, 2), {"round_size": 0}, "at least 1"),
    ],
)
def test_bad_settings_are_refused(pools, options, message):
    with pytest.raises(ValueError, match=message):
        CurriculumSampler(pools, **options)


def test_groups_stay_together_up_to_their_cap():
    keys = [row // 6 for row in range(600)]
    order = [keys[row] for row in EpochSampler(keys, max_group_size=3)]
    assert all(len(set(order[start : start + 3])) == 1 for start in range(0, 600, 3))
    assert sum(order[start] == order[start + 3] for start in range(0, 597, 3)) < 10


def test_balancing_keeps_each_steps_rows_and_evens_the_batches():
    generator = random.Random(0)
    lengths, order = [generator.randint(10, 1000) for _ in range(325)], EpochSampler([None] * 325)
    plain, balanced = list(order), list(BalancedSampler(order, lengths, batch_size=4, step_size=16))

    def waiting(rows):
        batches = [sum(lengths[row] for row in rows[start : start + 4]) for start in range(0, 320, 4)]
        return sum(max(batches[start : start + 4]) - min(batches[start : start + 4]) for start in range(0, 80, 4))

    assert all(sorted(plain[start : start + 16]) == sorted(balanced[start : start + 16]) for start in range(0, 325, 16))
    assert waiting(balanced) < waiting(plain) / 4
