"""Random erasing (Zhong et al., 2020) as timm does it: a box of a normalised view becomes standard normal noise."""

import functools

import numpy as np
import torch
from torch import Tensor

from sslrun.data.views.noise import keyed_normal
from sslrun.runtime.hardware import send
from sslrun.seeding import derive, keyed_uniform

_ATTEMPTS = 10
_AREAS = (0.02, 1 / 3)
_SMALLEST_RATIO = 0.3
_NOISE_STARTS = 2**18
"""A view's noise is a stretch of one long sequence, because the host is too slow to draw a number for each pixel."""


def erased_boxes(keys: np.ndarray, side: int, chance: float) -> np.ndarray:
    """Return the top, left, height and width of each view's box, as [n, 4]. A view that is spared has an empty one."""
    numbers = keyed_uniform(keys, "sslrun.erasing", 2 * _ATTEMPTS + 3)
    areas = side**2 * np.interp(numbers[:, :_ATTEMPTS], (0, 1), _AREAS)
    ratios = _SMALLEST_RATIO ** (1 - 2 * numbers[:, _ATTEMPTS:-3])
    proposals = np.rint(np.sqrt(np.stack([areas * ratios, areas / ratios], axis=-1)))
    fits = (proposals < side).all(axis=-1)
    is_erased = (numbers[:, -1] < chance) & fits.any(axis=1)
    sides = proposals[np.arange(len(keys)), fits.argmax(axis=1)] * is_erased[:, None]
    corners = numbers[:, -3:-1] * (side - sides + 1)
    return np.hstack([corners, sides]).astype(np.int64)


def box_masks(boxes: np.ndarray, views: Tensor) -> Tensor:
    """Return [n, 1, side, side] on the views' device, which is true inside each of the boxes [n, 4]."""
    places = np.arange(views.shape[-1])
    starts = boxes[:, :2, None]
    inside = (places >= starts) & (places < starts + boxes[:, 2:, None])
    rows, columns = send(inside, views.device, views.dtype).unbind(1)
    return rows[:, None, :, None] & columns[:, None, None, :]


def erase_(views: Tensor, keys: np.ndarray, chance: float) -> None:
    """Erase a box from each of the views [n, channels, side, side] with this chance, given that view's keys."""
    boxes = erased_boxes(keys, views.shape[-1], chance)
    chosen = np.flatnonzero(boxes[:, 2:].all(axis=1))
    if not len(chosen):
        return
    starts = (keyed_uniform(keys[chosen], "sslrun.erasing_noise", 1)[:, 0] * _NOISE_STARTS).astype(np.int64)
    rows = send(chosen, views.device, views.dtype)
    before = views.index_select(0, rows)
    length = views[0].numel()
    stretches = _noise(length, views.device, views.dtype).unfold(0, length, 1)
    noise = stretches[send(starts, views.device, views.dtype)].view(before.shape)
    views[rows] = torch.where(box_masks(boxes[chosen], views), noise, before)


@functools.lru_cache(maxsize=4)
def _noise(length: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return send(keyed_normal(derive(0), "sslrun.noise", _NOISE_STARTS + length), device, dtype)
