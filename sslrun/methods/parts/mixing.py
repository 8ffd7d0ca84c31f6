"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), with the draws and the partners of timm's mode `elem`.

Sample i of a global batch of n is mixed with sample n - 1 - i, on whichever rank that is.
"""

import dataclasses

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.data.views.erasing import box_masks
from sslrun.data.views.noise import keyed_beta
from sslrun.runtime import comm
from sslrun.runtime.hardware import send
from sslrun.seeding import keyed_uniform


def partners(rows: Tensor) -> Tensor:
    """Return this rank's share of the reversed global batch. All ranks call this together.

    The ranks take the samples in turn, so that is the share of the rank at the other end, reversed.
    """
    reversed_rows = rows.flip(0)
    if comm.world_size() == 1:
        return reversed_rows
    counts = [0] * comm.world_size()
    counts[-1 - comm.rank()] = len(rows)
    received = rows.new_empty(rows.shape)
    dist.all_to_all_single(received, reversed_rows.contiguous(), counts, counts)
    return received


def draw_mixes(keys: np.ndarray, side: int, mixup_alpha: float, cutmix_alpha: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's weight in a blend with its partner, and the box [n, 4] that shows only the partner.

    Mixup has an empty box, and CutMix a weight of 1. If both have an alpha above 0, they are equally likely.
    """
    numbers = keyed_uniform(keys, "sslrun.mixing", 3)
    cuts = np.full(len(keys), cutmix_alpha > 0)
    if mixup_alpha > 0:
        cuts &= numbers[:, 0] < 0.5
    shares = keyed_beta(keys, "sslrun.mixing_share", np.where(cuts, cutmix_alpha, mixup_alpha))
    box_sides = (side * np.sqrt(1 - shares) * cuts).astype(np.int64)[:, None]
    centres = (side * numbers[:, 1:]).astype(np.int64)
    starts = (centres - box_sides // 2).clip(0, side)
    ends = (centres - box_sides // 2 + box_sides).clip(0, side)
    return np.where(cuts, 1.0, shares), np.hstack([starts, ends - starts])


def mixed_batch(batch: Batch, mixup_alpha: float, cutmix_alpha: float) -> Batch:
    """Return a batch of one view with each image mixed with its partner. All ranks call this together.

    Its extras gain `own_shares`, the share of each image that is its own, and `partner_labels`.
    """
    (views,) = batch.views
    side = views.shape[-1]
    weights, boxes = draw_mixes(batch.keys, side, mixup_alpha, cutmix_alpha)
    shares = weights - boxes[:, 2] * boxes[:, 3] / side**2
    # The channels lie last in memory, and so travel without a copy.
    others = partners(views.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    own_weights = send(weights, views.device, views.dtype)[:, None, None, None] * ~box_masks(boxes, views)
    mixed = torch.lerp(others, views, own_weights).contiguous(memory_format=torch.channels_last)
    extras = {"own_shares": send(shares, views.device, views.dtype), "partner_labels": partners(batch.labels)}
    return dataclasses.replace(batch, views=[mixed], extras=batch.extras | extras)
