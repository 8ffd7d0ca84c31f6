"""Crops images, in uint8 or in floats, and resizes the crops with antialiasing."""

import functools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

TINY_SIDE = 32
"""Up to this side, one call for each crop would cost more than its arithmetic."""


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def resized_crop(pixels: np.ndarray, box: Box, size: int, mode: str = "bilinear") -> np.ndarray:
    top, left, height, width = box
    # A dense batch of one in channels_last takes torch's vectorised uint8 kernel.
    region = pixels[None, top : top + height, left : left + width].copy()
    resized = F.interpolate(torch.from_numpy(region).permute(0, 3, 1, 2), (size, size), mode=mode, antialias=True)
    crop = resized.numpy()[0].transpose(1, 2, 0)
    if mode == "bicubic" and crop.dtype != np.uint8:
        # This filter overshoots at edges, and floats have no end at which it would stop.
        return crop.clip(region.min(), region.max())
    return crop


class TinyImages:
    """Gives the pixels of a bilinear `resized_crop` for many images at once, as two matrix products."""

    def __init__(self, images: list[np.ndarray]) -> None:
        canvas = np.zeros((len(images), TINY_SIDE, TINY_SIDE, 3), np.uint8)
        for place, pixels in zip(canvas, images, strict=True):
            place[: pixels.shape[0], : pixels.shape[1]] = pixels
        self._lines = torch.from_numpy(canvas.transpose(0, 1, 3, 2).astype(np.float32, order="C")).flatten(1, 2)

    def resized_crops(self, boxes: np.ndarray, size: int) -> np.ndarray:
        """Return the crops [n, size, size, 3], given a row of a Box for each image."""
        tops, lefts, heights, widths = boxes.T
        across = torch.from_numpy(_filters(size)[widths, TINY_SIDE - lefts])
        down = torch.from_numpy(_filters(size)[heights, TINY_SIDE - tops])
        narrowed = _rounded(self._lines.to(across.dtype) @ across.mT).view(len(boxes), TINY_SIDE, 3 * size)
        planes = _rounded(down @ narrowed).to(torch.uint8).view(-1, size, 3, size)
        return np.stack(list(planes.numpy().transpose(2, 0, 1, 3)), axis=-1)


def _rounded(values: Tensor) -> Tensor:
    return values.add_(0.5).floor_()


@functools.cache
def _filters(size: int) -> np.ndarray:
    """Return the weights that resize a stretch of one axis, as [length, TINY_SIDE - start, size, TINY_SIDE].

    They have torch's fixed-point precision. So every sum is exact, in whatever order it is added up.
    """
    table = np.zeros((TINY_SIDE + 1, size, 2 * TINY_SIDE))
    most_bits = 0
    for length in range(1, TINY_SIDE + 1):
        scale = length / size
        distances = np.arange(length) - scale * (np.arange(size)[:, None] + 0.5) + 0.5
        weights = (1 - np.abs(distances * (1 / max(scale, 1)))).clip(0)
        weights /= weights.sum(axis=1, keepdims=True)
        bits = next(bits for bits in range(22) if weights.max() * 2 ** (bits + 1) + 0.5 >= 2**15)
        table[length, :, TINY_SIDE : TINY_SIDE + length] = np.floor(weights * 2**bits + 0.5) / 2**bits
        most_bits = max(most_bits, bits)
    # fp32 holds 24 bits, of which a pixel takes 8.
    exact = table.astype(np.float32 if most_bits <= 16 else np.float64)
    return sliding_window_view(exact, TINY_SIDE, axis=2).swapaxes(1, 2)
