"""Compares a validation step with step 0. Each function takes both steps' results, with a row for each image."""

import numpy as np
import torch

from sslrun.diagnostics.likeness import FEWEST_IMAGES, directions_kept, distinct_images, looks_ruined, neighbours_kept
from sslrun.diagnostics.significance import mcnemar_p, paired_t_p
from sslrun.monitor.judgement import BETTER, NO_CHANGE, UNKNOWN, WORSE, Comparison
from sslrun.monitor.metrics import DIRECTIONS_KEPT, NEIGHBOURS_KEPT

LEAST_MIOU_CHANGE = 1.0
"""Each image has thousands of pixels, so the test would also detect changes that are too small to matter."""


def compare_accuracy(metric: str, right_before: np.ndarray, right_now: np.ndarray, level: float) -> Comparison:
    """Compare which images were classified rightly. A change counts if its p is below `level`."""
    before = 100 * int(right_before.sum()) / len(right_before)
    now = 100 * int(right_now.sum()) / len(right_now)
    p_value = mcnemar_p(right_before, right_now)
    return Comparison(metric, outcome_of(now - before, p_value, level), before, now, len(right_now), p_value)


def compare_miou(metric: str, shares_before: np.ndarray, shares_now: np.ndarray, level: float) -> Comparison:
    """Compare the images' values in the jackknife, whose mean is the mIoU."""
    before = float(shares_before.mean())
    now = float(shares_now.mean())
    p_value = paired_t_p(shares_now - shares_before)
    outcome = outcome_of(now - before, p_value, level, LEAST_MIOU_CHANGE)
    return Comparison(metric, outcome, before, now, len(shares_now), p_value)


def outcome_of(change: float, p_value: float, level: float, least_change: float = 0.0) -> str:
    """Return whether a change is better, worse, or too small or too likely by chance to count."""
    counts = p_value < level and abs(change) >= least_change
    if not counts:
        return NO_CHANGE
    if change > 0:
        return BETTER
    return WORSE


def compare_features(features_before: np.ndarray, features_now: np.ndarray) -> list[Comparison]:
    """Compare the features themselves. That can show harm, but never a gain."""
    before = torch.from_numpy(features_before)
    distinct = distinct_images(before)
    images = int(distinct.sum())
    if images < FEWEST_IMAGES or not before.isfinite().all():
        return []
    features = (before[distinct], torch.from_numpy(features_now)[distinct])
    directions = directions_kept(*features)
    neighbours = neighbours_kept(*features)
    outcome = UNKNOWN
    if looks_ruined(directions, neighbours):
        outcome = WORSE
    return [
        Comparison(DIRECTIONS_KEPT.key, outcome, 1.0, directions, images, None),
        Comparison(NEIGHBOURS_KEPT.key, outcome, 1.0, neighbours, images, None),
    ]
