"""The ways in which a ViT learns where its patches are."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def sincos_positions(grid: int, width: int, like: Tensor) -> Tensor:
    """Return [grid * grid, width]: the sines and cosines of each patch's column, and then those of its row."""
    steps = torch.arange(max(grid, width // 4), dtype=like.dtype, device=like.device)
    angles = steps[:grid, None] * 10_000 ** (-steps[: width // 4] / (width // 4))
    axis = torch.cat([angles.sin(), angles.cos()], dim=1)
    return torch.cat([axis.repeat(grid, 1), axis.repeat_interleave(grid, dim=0)], dim=1)


def resized_positions(positions: Tensor, rows: int, columns: int, antialias: bool, offset: float = 0.0) -> Tensor:
    """Return [1, 1 + rows * columns, width]: the class token's position, and the square grid resized bicubically.

    The grid is stretched to `offset` more patches a side, and what is then beyond the last patch is left out.
    """
    side = math.isqrt(positions.shape[1] - 1)
    if rows == columns == side:
        return positions
    grid = positions[0, 1:].unflatten(0, (side, side))
    identity = torch.eye(side, dtype=grid.dtype, device=grid.device)[None, None]

    def weights_for(length: int) -> Tensor:
        if offset:
            factors = ((length + offset) / side, 1.0)
            return F.interpolate(identity, scale_factor=factors, mode="bicubic", antialias=antialias)[0, 0]
        return F.interpolate(identity, (length, side), mode="bicubic", antialias=antialias)[0, 0]

    # Resizing as two matrix products: the backward of `interpolate` is not deterministic on a GPU.
    with torch.autocast(grid.device.type, enabled=False):
        resized = torch.einsum("yh,hwc,xw->yxc", weights_for(rows), grid, weights_for(columns))
    return torch.cat([positions[:, :1], resized.flatten(0, 1)[None]], dim=1)


class Rotation(NamedTuple):
    """Rotary positions turn each query and key. Both tensors are [n or 1, 1, tokens, head width / 2]."""

    cos: Tensor
    sin: Tensor


def rotary_angles(rows: int, columns: int, head_width: int, base: float, like: Tensor) -> Tensor:
    """Return DINOv3's angles [1, rows * columns, head_width / 2]: first those of a patch's row, then its column's.

    The centres of the patches have coordinates between -1 and 1 on both axes, whatever the image's shape.
    """
    dtype = torch.promote_types(like.dtype, torch.float32)
    periods = base ** (torch.arange(head_width // 4, dtype=dtype, device=like.device) / (head_width // 4))

    def along(length: int) -> Tensor:
        centres = (2 * torch.arange(length, dtype=dtype, device=like.device) + 1) / length - 1
        return 2 * math.pi * centres[:, None] / periods

    return torch.cat([along(rows).repeat_interleave(columns, dim=0), along(columns).repeat(rows, 1)], dim=1)[None]


def rotated(heads: Tensor, rotation: Rotation) -> Tensor:
    """Turn queries or keys [n, heads, tokens, head width]. Channel i of the first half pairs with i of the second."""
    first, second = heads.chunk(2, dim=3)
    cos, sin = rotation
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=3).to(heads.dtype)
