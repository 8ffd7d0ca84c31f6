"""Measures, without labels, how much of the starting network's features is left. docs/training.md has the limits.

A good adaptation replaces most of an image's nearest neighbours too. But the old ones stay near, whereas a ruin
scatters them and leaves few directions.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.diagnostics.leave_one_out import nearest_others
from sslrun.evaluation.health import spectrum

FEWEST_IMAGES = 50
"""In a smaller sample, the share that counts as an image's nearest neighbours would be less than one image."""
MOST_IMAGES = 1024
"""The cost grows with the square of the images, and the limits were chosen on samples up to this size."""

_NEAREST_SHARE = 1 / FEWEST_IMAGES
_NEAR_SHARE = 0.1
_SAME_IMAGE = 1 - 1e-6
"""Features with a higher cosine differ only by rounding."""

_DIRECTIONS_LIMIT = 0.6
_NEIGHBOURS_LIMIT = 0.7
_NEIGHBOURS_GONE = 0.3
"""Unrelated features keep `_NEAR_SHARE` of the neighbours by chance."""


def distinct_images(start: Tensor) -> Tensor:
    """Return whether each image is the first with its features. Copies, such as blank tiles, have no real order."""
    units = F.normalize(start.double(), dim=1)
    return ~(units @ units.T > _SAME_IMAGE).tril(-1).any(dim=1)


def directions_kept(start: Tensor, now: Tensor) -> float:
    """Return the effective number of directions in which the features vary, as a share of that at the start."""
    if not now.isfinite().all():
        return 0.0
    return _effective_directions(now) / _effective_directions(start)


def _effective_directions(features: Tensor) -> float:
    """Return exp of the entropy of the principal directions' shares of the variance, which is at least 1."""
    return float(torch.special.entr(spectrum(features)).sum().exp())


def neighbours_kept(start: Tensor, now: Tensor) -> float:
    """Return the share of each image's nearest 2% at the start that is now among its nearest 10%."""
    if not now.isfinite().all():
        return 0.0
    images = len(start)
    _, nearest_before = nearest_others(start.double(), math.floor(_NEAREST_SHARE * images))
    _, near_now = nearest_others(now.double(), math.floor(_NEAR_SHARE * images))
    is_near = torch.zeros(images, images, dtype=torch.bool).scatter_(1, near_now, True)
    return float(is_near.gather(1, nearest_before).double().mean())


def looks_ruined(directions: float, neighbours: float) -> bool:
    """Return whether both have fallen far, or the neighbourhoods are all but gone."""
    if neighbours < _NEIGHBOURS_GONE:
        return True
    return directions < _DIRECTIONS_LIMIT and neighbours < _NEIGHBOURS_LIMIT
