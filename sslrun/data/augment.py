"""The device's stage: flip, colour jitter, greyscale, blur, solarize and normalise whole batches.

Parameters are drawn on the host, which therefore knows which samples take each operation and never
has to ask the device.
"""

import math
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from sslrun.data import color
from sslrun.data.config import DataConfig, ViewsConfig
from sslrun.data.crops import view_keys
from sslrun.hardware import send
from sslrun.seeding import Stream, uniform

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)

_CHUNK_PIXELS = {"cpu": 2**18, "cuda": 2**24}
"""Worked on at a time: what a CPU keeps in its cache over the many passes, and what bounds a GPU's temporaries."""


@dataclass(frozen=True)
class Draws:
    """One view's random choices, with a row for each sample."""

    flip: np.ndarray
    jitter: np.ndarray
    order: np.ndarray
    """[n, 4]: BRIGHTNESS to HUE in the order of application."""
    amounts: np.ndarray
    """[n, 4]: three factors and the hue shift."""
    grayscale: np.ndarray
    sigma: np.ndarray
    """0 for no blur."""
    solarize: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Draws":
        return Draws(*(getattr(self, field.name)[rows] for field in fields(self)))


def draw(views: ViewsConfig, view: int, keys: np.ndarray) -> Draws:
    numbers = uniform(view_keys(keys, view), Stream.COLOR, 14)
    flip, jitter, grayscale, blur, sigma, solarize = numbers[:, :6].T
    spread = np.array([views.brightness, views.contrast, views.saturation])
    low, high = np.append((1 - spread).clip(0), -views.hue), np.append(1 + spread, views.hue)
    blur_p, solarize_p = (chances[min(view, len(chances) - 1)] for chances in (views.blur_p, views.solarize_p))
    return Draws(
        flip=flip < views.flip_p,
        jitter=jitter < views.jitter_p,
        order=numbers[:, 6:10].argsort(axis=1),
        amounts=low + (high - low) * numbers[:, 10:],
        grayscale=grayscale < views.grayscale_p,
        sigma=np.interp(sigma, (0, 1), views.blur_sigma) * (blur < blur_p),
        solarize=solarize < solarize_p,
    )


class Augmenter:
    """Turns uint8 crops [n, side, side, 3] into normalised views [n, 3, side, side] in channels_last."""

    def __init__(self, data: DataConfig, views: ViewsConfig, device: torch.device, dtype: torch.dtype) -> None:
        self._views, self._device, self._dtype = views, device, dtype
        mean, std = np.array(data.mean)[:, None, None], np.array(data.std)[:, None, None]
        self._scale, self._shift = self._send(1 / std), self._send(-mean / std)

    def __call__(self, crops: Tensor, view: int, keys: np.ndarray) -> Tensor:
        return self.apply(crops, draw(self._views, view, keys))

    def normalize(self, crops: Tensor) -> Tensor:
        """No augmentation: the input for evaluation."""
        return crops.permute(0, 3, 1, 2).to(self._dtype).mul_(self._scale / 255).add_(self._shift)

    def restore(self, views: Tensor) -> Tensor:
        """Back to [0, 1], for display."""
        return ((views - self._shift) / self._scale).clamp_(0, 1)

    def apply(self, crops: Tensor, draws: Draws) -> Tensor:
        count, side = crops.shape[:2]
        result = torch.empty(crops.shape, dtype=self._dtype, device=self._device).permute(0, 3, 1, 2)
        # Sorted by the turn of their hue shift, the samples for each jitter step form a slice.
        by_turn = np.argsort(_hue_turns(draws), kind="stable")
        chunks = math.ceil(count * side**2 / _CHUNK_PIXELS[self._device.type])
        for rows in np.array_split(by_turn, min(count, chunks)) if count else ():
            index = self._send(rows)
            planar = crops.index_select(0, index).permute(0, 3, 1, 2)
            images = planar.to(self._dtype, memory_format=torch.contiguous_format).mul_(1 / 255)
            self._distort_(images, draws[rows])
            images = images.mul_(self._scale).add_(self._shift).contiguous(memory_format=torch.channels_last)
            result.permute(0, 2, 3, 1).index_copy_(0, index, images.permute(0, 2, 3, 1))
        return result

    def _distort_(self, images: Tensor, draws: Draws) -> None:
        self._jitter_(images, draws)
        if (rows := self._rows(draws.flip)) is not None:
            images.index_copy_(0, rows, images.index_select(0, rows).flip(3))
        if (rows := self._rows(draws.grayscale)) is not None:
            images.index_copy_(0, rows, color.luma(images.index_select(0, rows)).expand(-1, 3, -1, -1))
        if (rows := self._rows(draws.sigma > 0)) is not None:
            sigmas = self._send(draws.sigma[draws.sigma > 0])
            radius = blur_radius(self._views, images.shape[-1])
            images.index_copy_(0, rows, color.blur(images.index_select(0, rows), sigmas, radius))
        if (rows := self._rows(draws.solarize)) is not None:
            images.index_copy_(0, rows, color.solarize(images.index_select(0, rows)))

    def _jitter_(self, images: Tensor, draws: Draws) -> None:
        starts = np.searchsorted(_hue_turns(draws), np.arange(5)).tolist()
        count = starts[-1]
        if not count:
            return
        order, amounts = draws.order[:count], draws.amounts[:count]
        blends = order[order != HUE].reshape(count, 3)
        factors = np.take_along_axis(amounts, blends, axis=1)
        rest = 1 - factors
        weights = self._send(np.stack([factors, rest * (blends == SATURATION), rest * (blends == CONTRAST)], -1))
        shifts = self._send(amounts[:, HUE])
        for turn in range(4):
            rows = slice(starts[turn], starts[turn + 1])
            if rows.stop > rows.start and self._views.hue:
                color.shift_hue_(images[rows], shifts[rows])
            if turn < 3:
                color.blend_(images[:count], weights[:, turn])

    def _rows(self, chosen: np.ndarray) -> Tensor | None:
        return self._send(np.flatnonzero(chosen)) if chosen.any() else None

    def _send(self, array: np.ndarray) -> Tensor:
        return send(array, self._device, self._dtype)


def blur_radius(views: ViewsConfig, side: int) -> int:
    """Three times the widest sigma, which holds 99.7% of the kernel. Reflection needs it below the side."""
    return min(math.ceil(3 * views.blur_sigma[1]), side - 1)


def _hue_turns(draws: Draws) -> np.ndarray:
    """How many jitter steps come before the hue shift, or 4 for a sample without jitter."""
    return np.where(draws.jitter, (draws.order == HUE).argmax(axis=1), 4)
