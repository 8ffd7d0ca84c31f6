"""Pairs features with their labels, and computes accuracies from class scores."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sslrun.evaluation.headline import IMAGE_SCORES


class Labelled(NamedTuple):
    features: Tensor
    """These have the shape [n, width]."""
    labels: Tensor
    """These have the shape [n] and count from 0, or are the targets [n, classes] of images with several labels."""

    def take(self, rows: Tensor | np.ndarray | slice) -> "Labelled":
        return Labelled(self.features[rows], self.labels[rows])


def places_of(labels: Tensor, scores: Tensor) -> Tensor:
    """Return how many classes come before the true one. Of equal scores the lower class wins, as in argmax.

    `scores` is [..., n, classes]. A true class that has none, or scores -inf, comes after all.
    """
    classes = scores.shape[-1]
    index = labels.clamp(max=classes - 1)[:, None].expand(*scores.shape[:-1], 1)
    own = scores.gather(-1, index)
    before = (scores > own) | ((scores == own) & (torch.arange(classes, device=scores.device) < index))
    possible = (labels < classes) & (own[..., 0] > -torch.inf)
    return torch.where(possible, before.sum(dim=-1), torch.iinfo(torch.int64).max)


def percent(hits: Tensor) -> float:
    return 100 * int(hits.sum()) / len(hits)


def accuracies(places: Tensor, labels: Tensor, classes: int) -> dict[str, Any]:
    """Return the accuracies in percent. `top5` is None with five classes or fewer, where it is always 100."""
    counts = labels.bincount()
    right = labels[places == 0].bincount(minlength=len(counts))
    return {
        "top1": percent(places == 0),
        "top5": percent(places < 5) if classes > 5 else None,
        "mean_class_top1": 100 * float((right.double() / counts)[counts > 0].mean()),
        IMAGE_SCORES: (100 * (places == 0)).tolist(),
    }
