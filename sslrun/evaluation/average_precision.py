"""Scores images with several labels by the mean, over the classes, of the average precision."""

from typing import Any

import numpy as np
from torch import Tensor

from sslrun.errors import UserError
from sslrun.evaluation.headline import CLASS_AP, IMAGE_SCORES
from sslrun.evaluation.multi_label import IGNORED, PRESENT

_GROUPS = 20
"""The jackknife leaves out each of so many groups of images in turn."""


def mean_precisions(scores: Tensor, targets: Tensor) -> dict[str, Any]:
    """Return the average precisions in percent, given scores and targets [images, classes].

    `map` is interpolated as in VISSL and VOC 2010, and `map_uninterpolated` is scikit-learn's. A class that no image
    has is left out. Equal scores count as one threshold, so the order of the images does not matter.
    """
    all_scores = np.nan_to_num(scores.cpu().numpy())
    all_targets = targets.cpu().numpy()
    classes = np.flatnonzero((all_targets == PRESENT).any(axis=0))
    if not len(classes):
        raise UserError("None of the scored images that are readable has a class.\nRepair the images, or add others.")
    groups = min(_GROUPS, len(all_targets))
    # The first sample is whole, and each further one lacks a group.
    samples = np.arange(len(all_targets)) % groups != np.arange(-1, groups)[:, None]
    of_classes = [_average_precisions(all_scores[:, label], all_targets[:, label], samples) for label in classes]
    interpolated, plain = 100 * np.stack(of_classes, axis=-1)  # [samples, classes]
    means = interpolated.mean(axis=1)
    by_class = dict(zip(classes.tolist(), interpolated[0].tolist(), strict=True))
    return {
        "map": float(means[0]),
        "map_uninterpolated": float(plain[0].mean()),
        CLASS_AP: [by_class.get(label) for label in range(all_targets.shape[1])],
        IMAGE_SCORES: (groups * means[0] - (groups - 1) * means[1:]).tolist(),
    }


def _average_precisions(scores: np.ndarray, targets: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Return one class's interpolated and plain average precision on each of the `samples`, as [2, samples]."""
    counted = np.flatnonzero(targets != IGNORED)
    ranking = counted[np.argsort(-scores[counted])]
    places = np.flatnonzero(targets[ranking] == PRESENT)
    rising = -scores[ranking]
    last_of_equals = np.searchsorted(rising, rising[places], side="right") - 1
    listed = samples[:, ranking].cumsum(axis=1)[:, last_of_equals]
    is_kept = samples[:, ranking[places]]
    found = is_kept.cumsum(axis=1)[:, np.searchsorted(places, last_of_equals, side="right") - 1]
    precisions = found / listed.clip(1)
    best_from_here = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
    kept = is_kept.sum(axis=1)
    averages = (np.stack([best_from_here, precisions]) * is_kept).sum(axis=2) / kept.clip(1)
    # A sample that has lost all images of the class says nothing about it.
    return np.where(kept > 0, averages, averages[:, :1])
