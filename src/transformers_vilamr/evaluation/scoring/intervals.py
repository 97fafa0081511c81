"""95% intervals for means of scores that come in clusters, such as the questions about one image."""

import math
from collections.abc import Sequence
from statistics import NormalDist

from ..results import Estimate

# The name of the cluster that a row belongs to, and the row's value.
Observation = tuple[str, float]

_Z = NormalDist().inv_cdf(0.975)


def mean_score(observations: Sequence[Observation]) -> Estimate:
    """Wilson's interval for values from 0 to 1, at the effective sample size of clustered data."""
    clusters, count = _clusters(observations), len(observations)
    mean = math.fsum(value for _, value in observations) / count
    size: float = len(clusters)
    spread = sum((value - mean) ** 2 for _, value in observations)
    if spread > 1e-12 and size > 1:
        small_sample_correction = size / (size - 1) * (count - 1) / count
        # The maximum keeps the interval at least as wide as it would be for independent rows.
        size = mean * (1 - mean) * count**2 / max(spread, small_sample_correction * _spread(clusters, mean))
    centre = (mean * size + _Z**2 / 2) / (size + _Z**2)
    margin = _Z * math.sqrt(size * mean * (1 - mean) + _Z**2 / 4) / (size + _Z**2)
    return _estimate(mean, max(centre - margin, 0), min(centre + margin, 1), count)


def mean_difference(observations: Sequence[Observation]) -> Estimate:
    """
    Bonett and Price's interval for paired differences from -1 to 1, with clusters in the place of pairs.

    It adds one cluster that wins and one that loses, so that a few rows that all agree do not claim certainty.
    """
    clusters, count = _clusters(observations), len(observations)
    total, usual_size = math.fsum(value for _, value in observations), count / len(clusters)
    clusters += [(usual_size, usual_size), (-usual_size, usual_size)]
    size = count + 2 * usual_size
    centre = total / size
    margin = _Z * math.sqrt(_spread(clusters, centre)) / size
    return _estimate(total / count, max(centre - margin, -1), min(centre + margin, 1), count)


def _clusters(observations: Sequence[Observation]) -> list[tuple[float, float]]:
    """The sum of the values in each cluster, and their number."""
    clusters: dict[str, tuple[float, float]] = {}
    for name, value in observations:
        total, size = clusters.get(name, (0, 0))
        clusters[name] = (total + value, size + 1)
    return list(clusters.values())


def _spread(clusters: list[tuple[float, float]], mean: float) -> float:
    return sum((total - mean * size) ** 2 for total, size in clusters)


def _estimate(value: float, low: float, high: float, count: int) -> Estimate:
    return Estimate(100.0 * value, 100.0 * min(low, value), 100.0 * max(high, value), count)
