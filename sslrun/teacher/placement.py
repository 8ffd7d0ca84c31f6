"""Lays the teacher's patches over the student's view, which may be another crop of the image, flipped or turned."""

import numpy as np
import torch
from torch import Tensor

from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.parameters import draw, draw_orientation

SAME_VIEW = (0.0, 1.0, 0.0, 1.0, 0.0)
"""A placement has where the student's view begins and ends in the teacher's, down and then across, in shares of the
teacher's sides. A flip makes it run backwards. The last number is 1 if the student's rows are the teacher's columns."""


def overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the intersection over union of boxes [..., 4], each of which is top, left, height and width."""
    starts = np.maximum(boxes[..., :2], others[..., :2])
    ends = np.minimum(boxes[..., :2] + boxes[..., 2:], others[..., :2] + others[..., 2:])
    shared = (ends - starts).clip(min=0).prod(axis=-1)
    return shared / (boxes[..., 2:].prod(axis=-1) + others[..., 2:].prod(axis=-1) - shared)


def placements(student: np.ndarray, teacher: np.ndarray, views: ViewsConfig, view: int, keys: np.ndarray) -> np.ndarray:
    """Return the placement [n, 5] of each sample's view, given both networks' boxes [n, 4] in the image."""
    starts = (student[:, :2] - teacher[:, :2]) / teacher[:, 2:]
    ends = starts + student[:, 2:] / teacher[:, 2:]
    mirrored = draw(views, view, keys).flip
    upside_down, turned = draw_orientation(views, view, keys)
    # A quarter turn, which comes before the flips, reverses the columns and then makes them the rows.
    backwards = np.column_stack([np.where(turned, mirrored, upside_down), np.where(turned, ~upside_down, mirrored)])
    edges = np.stack([np.where(backwards, ends, starts), np.where(backwards, starts, ends)], axis=2)
    return np.column_stack([edges.reshape(-1, 4), turned])


def resampled(patches: Tensor, placement: Tensor, grid: int) -> tuple[Tensor, Tensor]:
    """Return the patches [n, rows, columns, width] on a square `grid` over the student's view, and which were seen.

    The resizing is bilinear with antialiasing. `placement` is [n, 5], or [1, 5] for all samples.
    """
    count, rows, columns, _ = patches.shape
    down, seen_rows = _filters(placement[:, 0:1], placement[:, 1:2], rows, grid)
    across, seen_columns = _filters(placement[:, 2:3], placement[:, 3:4], columns, grid)
    # One product with the filters of both directions is quicker than two, each of which would need a copy.
    weights = down[:, :, None, :, None] * across[:, None, :, None, :]  # [n, grid, grid, rows, columns]
    covered = seen_rows[:, :, None] & seen_columns[:, None, :]
    turned = placement[:, 4, None, None] > 0
    weights = torch.where(turned[..., None, None], weights.transpose(1, 2), weights)
    covered = torch.where(turned, covered.mT, covered)
    result = weights.flatten(3).flatten(1, 2) @ patches.flatten(1, 2)
    return result.unflatten(1, (grid, grid)), covered.to(placement.dtype).expand(count, -1, -1)


def _filters(start: Tensor, end: Tensor, sources: int, targets: int) -> tuple[Tensor, Tensor]:
    """Return the weights [n, targets, sources] along one axis, and whether each target's centre lies inside."""

    def centres(cells: int) -> Tensor:
        return torch.arange(cells, device=start.device, dtype=start.dtype) + 0.5

    step = (end - start) * sources / targets
    places = start * sources + step * centres(targets)
    distances = (places.clamp(0, sources)[..., None] - centres(sources)).abs()
    weights = (1 - distances / step.abs().clamp(min=1)[..., None]).clamp(min=0)
    return weights / weights.sum(dim=2, keepdim=True), (places >= 0) & (places <= sources)
