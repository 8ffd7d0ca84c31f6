"""The workers' stage: decode, then crop and resize with antialiasing, all in uint8."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.data.config import SMALL_IMAGE_SIDE, ViewsConfig
from sslrun.data.sampler import Samples
from sslrun.data.source import Picture, Source, UnreadableImage
from sslrun.errors import UserError
from sslrun.seeding import Stream, derive, uniform

_ATTEMPTS = 10
_REPLACEMENTS = 100
_OPEN_AT_ONCE = 64
"""Boxes are drawn for this many files together, whose bytes are held meanwhile."""


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def view_keys(keys: np.ndarray, view: int) -> np.ndarray:
    return derive(keys, view)


def random_boxes(shapes: np.ndarray, keys: np.ndarray, scale: list[float], ratio: list[float]) -> np.ndarray:
    """Inception-style crops of images with `shapes` [n, 2], as rows of a Box.

    The first of ten proposals that fits is taken, and failing that the largest centred crop of
    an allowed ratio: the distribution of torchvision's RandomResizedCrop.
    """
    draws = uniform(keys, Stream.CROP, 2 * _ATTEMPTS + 2)
    heights, widths = shapes[:, :1], shapes[:, 1:]
    areas = heights * widths * (scale[0] + (scale[1] - scale[0]) * draws[:, :_ATTEMPTS])
    ratios = ratio[0] * (ratio[1] / ratio[0]) ** draws[:, _ATTEMPTS:-2]
    proposals = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=-1)))
    fits = ((proposals > 0) & (proposals <= shapes[:, None])).all(axis=-1)
    largest = np.rint(np.hstack([widths / ratio[0], heights * ratio[1]])).clip(1, shapes)
    found = fits.any(axis=1, keepdims=True)
    sides = np.where(found, proposals[np.arange(len(keys)), fits.argmax(axis=1)], largest)
    corners = np.where(found, draws[:, -2:] * (shapes - sides + 1), (shapes - sides) / 2)
    return np.hstack([corners, sides]).astype(np.int64)


def center_box(shape: tuple[int, int], size: int) -> Box:
    """The usual evaluation crop: 7/8 of the shorter side, or all of it for small images."""
    side = max(1, round(min(shape) * (1 if size <= SMALL_IMAGE_SIDE else 7 / 8)))
    return Box((shape[0] - side) // 2, (shape[1] - side) // 2, side, side)


def resized_crop(pixels: np.ndarray, box: Box, size: int) -> np.ndarray:
    top, left, height, width = box
    # A dense batch of one in channels_last takes torch's vectorised uint8 kernel.
    region = pixels[None, top : top + height, left : left + width].copy()
    resized = F.interpolate(torch.from_numpy(region).permute(0, 3, 1, 2), (size, size), mode="bilinear", antialias=True)
    return resized.numpy()[0].transpose(1, 2, 0)


def _reduction(picture: Picture, boxes: list[Box], sizes: list[int]) -> int:
    """The coarsest decoding at which every crop still has as many pixels as its view."""
    if len(picture.reductions) == 1:
        return 1
    spare = min(min(box[2:]) / size for box, size in zip(boxes, sizes, strict=True))
    return max(reduction for reduction in picture.reductions if reduction <= max(1, spare))


class Crops(NamedTuple):
    views: list[Tensor]
    """Each uint8 [n, side, side, 3]."""
    labels: Tensor
    samples: Samples
    """Those that the rows really show."""
    skipped: dict[int, str]
    """The reason for each unreadable index."""


class Cropper:
    def __init__(self, source: Source, size: int, views: ViewsConfig | None, replace: bool) -> None:
        """Without `views`, there is one centre crop. An unreadable image is replaced, or else left out."""
        self._source, self._views, self._replace = source, views, replace
        self._size = size
        self._sizes = views.sizes(size) if views else [size]

    def __call__(self, samples: Samples, stage: int | None = None) -> Crops:
        """`stage` is one of `views.stages`."""
        indices, keys = samples.indices.copy(), samples.keys
        sizes = self._views.sizes(self._size, stage) if self._views else self._sizes
        views = [np.empty((len(keys), size, size, 3), np.uint8) for size in sizes]
        skipped: dict[int, str] = {}
        failed = self._fill(views, np.arange(len(keys)), Samples(indices, keys), skipped)
        for attempt in range(_REPLACEMENTS if self._replace else 0):
            if not len(failed):
                break
            indices[failed] = derive(keys[failed], Stream.REPLACEMENT, attempt) % np.uint64(len(self._source))
            failed = self._fill(views, failed, Samples(indices, keys), skipped)
        if len(failed) and self._replace:
            index = int(indices[failed[0]])
            raise UserError(
                f"{_REPLACEMENTS} images in a row were unreadable. Is the data still there?\n"
                f"The last was {self._source.name(index)!r}: {skipped[index]}."
            )
        if len(failed):
            indices, keys, *views = (np.delete(rows, failed, axis=0) for rows in (indices, keys, *views))
        labels = torch.from_numpy(self._source.labels[indices])
        return Crops([torch.from_numpy(view) for view in views], labels, Samples(indices, keys), skipped)

    def _fill(self, views: list[np.ndarray], rows: np.ndarray, samples: Samples, skipped: dict[int, str]) -> np.ndarray:
        """Write these rows of the views, and return those whose image was unreadable."""
        indices = samples.indices.tolist()
        stride = len(indices) if self._source.in_memory else _OPEN_AT_ONCE
        for start in range(0, len(rows), stride):
            pictures = {}
            for row in rows[start : start + stride].tolist():
                try:
                    pictures[row] = self._source.open(indices[row])
                except UnreadableImage as error:
                    skipped[indices[row]] = str(error)
            all_boxes = self._boxes(list(pictures.values()), samples.keys[list(pictures)])
            for (row, picture), boxes in zip(pictures.items(), all_boxes, strict=True):
                try:
                    self._crop(picture, boxes, views, row)
                except UnreadableImage as error:
                    skipped[indices[row]] = str(error)
        return rows[np.isin(samples.indices[rows], list(skipped))]

    def _boxes(self, pictures: list[Picture], keys: np.ndarray) -> list[list[Box]]:
        if self._views is None:
            return [[center_box(picture.shape, self._sizes[0])] for picture in pictures]
        shapes = np.array([picture.shape for picture in pictures]).reshape(-1, 2)
        boxes = [
            random_boxes(shapes, view_keys(keys, view), self._views.scale(view), self._views.ratio)
            for view in range(self._views.count)
        ]
        return np.stack(boxes, axis=1).tolist()

    def _crop(self, picture: Picture, boxes: list[Box], views: list[np.ndarray], row: int) -> None:
        reduction = _reduction(picture, boxes, self._sizes)
        pixels = picture.pixels(reduction)
        for view, box in zip(views, boxes, strict=True):
            if reduction > 1:
                box = Box(*(length // reduction for length in box))
            view[row] = resized_crop(pixels, box, view.shape[1])
