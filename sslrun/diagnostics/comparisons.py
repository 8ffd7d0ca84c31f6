"""Compares a validation step with step 0, image by image."""

import numpy as np
import torch

from sslrun.diagnostics.findings import ImageResults, paired
from sslrun.diagnostics.likeness import FEWEST_IMAGES, directions_kept, looks_ruined, neighbours_kept
from sslrun.diagnostics.significance import mcnemar_p
from sslrun.monitor.judgement import BETTER, NO_CHANGE, UNKNOWN, WORSE, Comparison
from sslrun.monitor.metrics import DIRECTIONS_KEPT, NEIGHBOURS_KEPT


def compare_accuracy(metric: str, start: ImageResults, now: ImageResults, level: float) -> Comparison | None:
    """Compare which images were classified rightly. A change counts if its p is below `level`."""
    right_before, right_now = paired(start, now)
    if not len(right_now):
        return None
    before = 100 * float(right_before.mean())
    after = 100 * float(right_now.mean())
    p_value = mcnemar_p(right_before, right_now)
    return Comparison(metric, _outcome(after - before, p_value < level), before, after, len(right_now), p_value)


def _outcome(change: float, counts: bool) -> str:
    if not counts:
        return NO_CHANGE
    if change > 0:
        return BETTER
    return WORSE


def compare_features(start: ImageResults, now: ImageResults) -> list[Comparison]:
    """Compare the features themselves. That can show harm, but never a gain."""
    features_before, features_now = paired(start, now)
    images = len(features_now)
    if images < FEWEST_IMAGES or not np.isfinite(features_before).all():
        return []
    features = (torch.from_numpy(features_before), torch.from_numpy(features_now))
    directions = directions_kept(*features)
    neighbours = neighbours_kept(*features)
    outcome = UNKNOWN
    if looks_ruined(directions, neighbours):
        outcome = WORSE
    return [
        Comparison(DIRECTIONS_KEPT.key, outcome, 1.0, directions, images, None),
        Comparison(NEIGHBOURS_KEPT.key, outcome, 1.0, neighbours, images, None),
    ]
