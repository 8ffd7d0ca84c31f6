"""Applies flip, colour jitter, greyscale, blur, solarization and normalisation to whole batches on the device.

Parameters are drawn on the host, which therefore knows which samples take each operation and never
has to ask the device. Deep and multi-band images have no colours: their jitter treats every channel alike.
"""

import functools
import logging
import math
import platform
import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sslrun.data.config import DataConfig
from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.views import color
from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.crops import view_keys
from sslrun.data.views.erasing import erase_
from sslrun.data.views.parameters import (
    COLUMNS,
    CONTRAST,
    HUE,
    SATURATION,
    AugmentParameters,
    draw,
    draw_channels,
    draw_orientation,
)
from sslrun.runtime import comm
from sslrun.runtime.hardware import send

log = logging.getLogger(__name__)

_CHUNK_PIXELS = {"cpu": 2**18, "cuda": 2**24}
"""This many pixels are worked on at a time, which fits a CPU's cache and bounds a GPU's temporaries."""


class Augmenter:
    """Turns crops [n, side, side, channels] into normalised views [n, channels, side, side] in channels_last."""

    def __init__(self, data: DataConfig, views: ViewsConfig, device: torch.device, dtype: torch.dtype) -> None:
        self._views = views
        self._device = device
        self._dtype = dtype
        self.pixel_format = PixelFormat.of(data)
        mean = np.array(data.mean)[:, None, None]
        std = np.array(data.std)[:, None, None]
        self._scale = self._send(1 / std)
        self._shift = self._send(-mean / std)

    def __call__(self, crops: Tensor, view: int, keys: np.ndarray, table: Tensor | None = None) -> Tensor:
        """Return one augmented view. Given its `AugmentParameters.table` on a GPU, Triton kernels do the work."""
        images = self._recoloured(crops, view, keys, table)
        if self._views.erase_p:
            erase_(images, view_keys(keys, view), self._views.erase_p)
        return images

    def _recoloured(self, crops: Tensor, view: int, keys: np.ndarray, table: Tensor | None) -> Tensor:
        crops = self._orient(crops, view, keys)
        if self.pixel_format:
            return self._apply_to_any_channels(crops, view, keys)
        kernels = None
        if table is not None:
            kernels = _triton_kernels(self._device, self._dtype)
        if kernels is None:
            return self.apply(crops, draw(self._views, view, keys))
        radius = 0
        if any(self._views.blur_p):
            radius = blur_radius(self._views, crops.shape[1])
        return kernels(crops, table, self._scale, self._shift, radius).permute(0, 3, 1, 2)

    def normalize(self, crops: Tensor) -> Tensor:
        """Return the crops normalised without augmentation, as evaluation takes them."""
        if self.pixel_format:  # The crops may lie in a shared buffer, so the result is a copy.
            return crops.permute(0, 3, 1, 2).to(self._dtype).mul(self._scale).add_(self._shift)
        return crops.permute(0, 3, 1, 2).to(self._dtype).mul_(self._scale / 255).add_(self._shift)

    def restore(self, views: Tensor) -> Tensor:
        """Undo the normalisation, and return all channels with values in [0, 1]."""
        return ((views - self._shift) / self._scale).clamp_(0, 1)

    def pictures(self, views: Tensor) -> Tensor:
        """Return the views for display, as RGB [n, 3, height, width] in [0, 1]."""
        restored = self.restore(views)
        return restored[:, self.pixel_format.shown_channels] if self.pixel_format else restored

    def apply(self, crops: Tensor, draws: AugmentParameters) -> Tensor:
        """Return the crops augmented with these parameters by torch's operations, and normalised."""
        count, side = crops.shape[:2]
        result = torch.empty(crops.shape, dtype=self._dtype, device=self._device).permute(0, 3, 1, 2)
        if not count:
            return result
        # Sorted by the position of their hue shift, the samples for each jitter step form a slice.
        by_hue_position = np.argsort(_hue_positions(draws), kind="stable")
        chunks = math.ceil(count * side**2 / _CHUNK_PIXELS[self._device.type])
        for rows in np.array_split(by_hue_position, min(count, chunks)):
            index = self._send(rows)
            planar = crops.index_select(0, index).permute(0, 3, 1, 2)
            images = planar.to(self._dtype, memory_format=torch.contiguous_format).mul_(1 / 255)
            self._distort_(images, draws[rows])
            images = images.mul_(self._scale).add_(self._shift).contiguous(memory_format=torch.channels_last)
            result.permute(0, 2, 3, 1).index_copy_(0, index, images.permute(0, 2, 3, 1))
        return result

    def _apply_to_any_channels(self, crops: Tensor, view: int, keys: np.ndarray) -> Tensor:
        """Return float crops with their jitter, flip and blur, and normalised."""
        count, side, _, channels = crops.shape
        draws = draw(self._views, view, keys)
        brightness, contrast, kept = map(self._send, draw_channels(self._views, view, keys, draws, channels))
        images = crops.to(self._dtype)
        # Contrast spreads a channel about its own mean. Jitter and normalisation are then one factor and one offset.
        scale = self._scale.flatten()
        means = images.mean(dim=1).mean(dim=1)
        factors = brightness * contrast * scale * kept
        offsets = (brightness * (1 - contrast) * means * scale + self._shift.flatten()) * kept
        # A CPU is slow along an axis as short as the channels, so it is given whole rows.
        factors, offsets = (weights.repeat(1, side)[:, None] for weights in (factors, offsets))
        result = torch.addcmul(offsets, images.flatten(2), factors).view(count, side, side, channels)
        if draws.flip.any():
            rows = self._rows(draws.flip)
            result.index_copy_(0, rows, result.index_select(0, rows).flip(2))
        planes = result.permute(0, 3, 1, 2)
        blurred = np.flatnonzero(draws.sigma > 0)
        at_once = max(1, 3 * _CHUNK_PIXELS[self._device.type] // (channels * side**2))
        for start in range(0, len(blurred), at_once):
            chosen = blurred[start : start + at_once]
            rows = self._send(chosen)
            sigmas = self._send(draws.sigma[chosen])
            smooth = color.blur(planes.index_select(0, rows), sigmas, blur_radius(self._views, side))
            result.index_copy_(0, rows, smooth.permute(0, 2, 3, 1))
        return planes

    def _orient(self, crops: Tensor, view: int, keys: np.ndarray) -> Tensor:
        """Return the crops with their vertical flips and quarter turns."""
        if not (self._views.vertical_flip_p or self._views.quarter_turn_p):
            return crops
        flipped, turned = draw_orientation(self._views, view, keys)
        # Between the two flips, a turn would make one undo the other.
        if turned.any():
            rows = self._rows(turned)
            crops = crops.index_copy(0, rows, crops.index_select(0, rows).rot90(1, (1, 2)))
        if flipped.any():
            rows = self._rows(flipped)
            crops = crops.index_copy(0, rows, crops.index_select(0, rows).flip(1))
        return crops

    def _distort_(self, images: Tensor, draws: AugmentParameters) -> None:
        self._jitter_(images, draws)
        if draws.flip.any():
            rows = self._rows(draws.flip)
            images.index_copy_(0, rows, images.index_select(0, rows).flip(3))
        if draws.grayscale.any():
            rows = self._rows(draws.grayscale)
            images.index_copy_(0, rows, color.luma(images.index_select(0, rows)).expand(-1, 3, -1, -1))
        blurred = draws.sigma > 0
        if blurred.any():
            rows = self._rows(blurred)
            sigmas = self._send(draws.sigma[blurred])
            radius = blur_radius(self._views, images.shape[-1])
            images.index_copy_(0, rows, color.blur(images.index_select(0, rows), sigmas, radius))
        if draws.solarize.any():
            rows = self._rows(draws.solarize)
            images.index_copy_(0, rows, color.solarize(images.index_select(0, rows)))

    def _jitter_(self, images: Tensor, draws: AugmentParameters) -> None:
        starts = np.searchsorted(_hue_positions(draws), np.arange(5)).tolist()
        count = starts[-1]
        if not count:
            return
        order = draws.order[:count]
        amounts = draws.amounts[:count]
        blends = order[order != HUE].reshape(count, 3)
        factors = np.take_along_axis(amounts, blends, axis=1)
        rest = 1 - factors
        weights = self._send(np.stack([factors, rest * (blends == SATURATION), rest * (blends == CONTRAST)], -1))
        shifts = self._send(amounts[:, HUE])
        for position in range(4):
            rows = slice(starts[position], starts[position + 1])
            if rows.stop > rows.start and self._views.hue:
                color.shift_hue_(images[rows], shifts[rows])
            if position < 3:
                color.blend_(images[:count], weights[:, position])

    def _rows(self, chosen: np.ndarray) -> Tensor:
        return self._send(np.flatnonzero(chosen))

    def _send(self, array: np.ndarray) -> Tensor:
        return send(array, self._device, self._dtype)


@functools.cache
def _triton_kernels(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor] | None:
    """Return the function that augments with Triton, or warn and return None if it does not work here.

    Triton comes with torch, but needs a C compiler and a cache folder, which a cluster's node may lack.
    """
    crop = torch.zeros(1, 8, 8, 3, dtype=torch.uint8, device=device)
    table = torch.zeros(1, COLUMNS).to(device, dtype)
    try:
        from sslrun.data.views.triton_kernels import augment

        augment(crop, table, table, table, blur_radius=1)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or repr(error)
        news = f"Triton does not work on {platform.node()} ({reason}). Augmentation is slower, and rounds differently."
        log.warning(news)
        if comm.rank():  # Only the first rank has a log.
            sys.stderr.write(f"warning: {news}\n")
        return None
    return augment


def blur_radius(views: ViewsConfig, side: int) -> int:
    """Return three times the widest sigma, which holds 99.7% of the kernel. Reflection needs it below the side."""
    return min(math.ceil(3 * views.blur_sigma[1]), side - 1)


def _hue_positions(draws: AugmentParameters) -> np.ndarray:
    """Return for each sample how many jitter steps come before its hue shift, or 4 if it has no jitter."""
    return np.where(draws.jitter, (draws.order == HUE).argmax(axis=1), 4)
