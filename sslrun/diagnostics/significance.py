"""Paired tests: could the difference between two networks on the same images be chance?"""

import math

import numpy as np


def mcnemar_p(right_before: np.ndarray, right_now: np.ndarray) -> float:
    """Return the two-sided p of McNemar's exact test, for whether each image was classified rightly.

    Only the images on which the networks disagree count. If both are equally good, each of those is a coin toss.
    """
    lost = int((right_before & ~right_now).sum())
    gained = int((~right_before & right_now).sum())
    tosses = lost + gained
    tail = sum(_chance_of(heads, tosses) for heads in range(min(lost, gained) + 1))
    return min(1.0, 2 * tail)


def _chance_of(heads: int, tosses: int) -> float:
    log_ways = math.lgamma(tosses + 1) - math.lgamma(heads + 1) - math.lgamma(tosses - heads + 1)
    return math.exp(log_ways - tosses * math.log(2))


def paired_t_p(differences: np.ndarray) -> float:
    """Return the two-sided p of the t-test that the images' differences have a mean of zero."""
    images = len(differences)
    if images < 2 or not differences.any():
        return 1.0
    standard_error = differences.std(ddof=1) / math.sqrt(images)
    freedom = images - 1
    angle = math.atan2(abs(differences.mean()), standard_error * math.sqrt(freedom))
    return max(0.0, 1 - _student_within(angle, freedom))


def _student_within(angle: float, freedom: int) -> float:
    """Return the chance that |t| stays below sqrt(freedom) tan(angle) (Abramowitz and Stegun, 26.7.3 and 26.7.4)."""
    odd = freedom % 2
    series = 0.0
    term = math.cos(angle) ** odd
    for power in range(odd, freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    if odd:
        return 2 / math.pi * (angle + math.sin(angle) * series)
    return math.sin(angle) * series
