"""Decodes, crops and resizes images: ordinary ones in uint8, and those with a `PixelFormat` in float32.

This is the stage that runs in the workers.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sslrun.data.config import SMALL_IMAGE_SIDE
from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.sampler import Samples
from sslrun.data.source import Picture, Source, UnreadableImage
from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.rand_augment import rand_augment_
from sslrun.data.views.resize import TINY_SIDE, Box, TinyImages, resized_crop
from sslrun.errors import UserError
from sslrun.seeding import Stream, derive, uniform

_ATTEMPTS = 10
_REPLACEMENTS = 100
_OPEN_AT_ONCE = 64
"""Boxes are drawn for this many files together, whose bytes are held meanwhile."""

BoxChooser = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Given the images' shapes [n, 2] and their keys, it returns the Box of each view as [n, views, 4]."""


def view_keys(keys: np.ndarray, view: int) -> np.ndarray:
    return derive(keys, view)


def random_boxes(shapes: np.ndarray, keys: np.ndarray, scale: list[float], ratio: list[float]) -> np.ndarray:
    """Return Inception-style crops of images with `shapes` [n, 2], as rows of a Box.

    The first of ten proposals that fits is taken, and failing that the largest centred crop of
    an allowed ratio: the distribution of torchvision's RandomResizedCrop.
    """
    draws = uniform(keys, Stream.CROP, 2 * _ATTEMPTS + 2)
    heights = shapes[:, :1]
    widths = shapes[:, 1:]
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
    """Return the usual evaluation crop: 7/8 of the shorter side, or all of it for small images."""
    share = 1 if size <= SMALL_IMAGE_SIDE else 7 / 8
    side = max(1, round(min(shape) * share))
    return Box((shape[0] - side) // 2, (shape[1] - side) // 2, side, side)


def pixel_bytes(pixel_format: PixelFormat | None) -> int:
    """Return the size of one pixel of a crop."""
    return 4 * pixel_format.channel_count if pixel_format else 3


def blank_crops(shape: tuple[int, ...], pixel_format: PixelFormat | None) -> np.ndarray:
    """Return black pixels [*shape, channels] in the type that crops have."""
    return np.zeros_like(_empty_crops(shape, pixel_format))


def _empty_crops(shape: tuple[int, ...], pixel_format: PixelFormat | None) -> np.ndarray:
    if pixel_format is None:
        return np.empty((*shape, 3), np.uint8)
    return np.empty((*shape, pixel_format.channel_count), np.float32)


def _enclosing(boxes: np.ndarray) -> Box:
    corner = boxes[:, :2].min(axis=0)
    sides = (boxes[:, :2] + boxes[:, 2:]).max(axis=0) - corner
    return Box(*corner.tolist(), *sides.tolist())


def _reduction(picture: Picture, downscale: float) -> int:
    """Return the coarsest decoding that leaves enough pixels for a crop `downscale` times as large as its view."""
    if downscale < 2:
        return 1
    return max(reduction for reduction in picture.reductions if reduction <= downscale)


class Crops(NamedTuple):
    views: list[Tensor]
    """Each view is uint8 [n, side, side, 3], or with a pixel format float32 [n, side, side, channels]."""
    labels: Tensor
    samples: Samples
    """These are the samples that the rows show, after unreadable ones were replaced or left out."""
    skipped: dict[int, str]
    """This maps the index of each unreadable image to the reason."""
    boxes: np.ndarray
    """Each view's Box, as [n, views, 4] in shares of the image's height and width."""


class Cropper:
    def __init__(
        self,
        source: Source,
        size: int,
        views: ViewsConfig | None,
        replace: bool,
        choose: BoxChooser | None = None,
        pixel_format: PixelFormat | None = None,
    ) -> None:
        """Without `views`, there is one centre crop. An unreadable image is replaced, or else left out.

        `choose` takes the place of the views' random boxes.
        """
        self._choose = choose
        self._format = pixel_format
        self._source = source
        self._views = views
        self._filter = views.interpolation if views else "bilinear"
        self._replace = replace
        self._size = size
        self._sizes = [size]
        largest = [size]
        if views:
            self._sizes = views.sizes(size)
            largest = views.sizes(size, max([size, *(views.stages or ())]))
        self.image_bytes = pixel_bytes(pixel_format) * sum(side**2 for side in largest)
        """One image's crops take at most this many bytes."""

    def __call__(self, samples: Samples, stage: int | None = None) -> Crops:
        """Return the samples' crops. `stage` is the side of the global views, if it is one of `views.stages`."""
        indices = samples.indices.copy()
        keys = samples.keys
        sizes = self._views.sizes(self._size, stage) if self._views else self._sizes
        views = [_empty_crops((len(keys), size, size), self._format) for size in sizes]
        skipped: dict[int, str] = {}
        shares = np.empty((len(keys), len(sizes), 4))
        failed = self._fill(views, shares, np.arange(len(keys)), Samples(indices, keys), skipped)
        for attempt in range(_REPLACEMENTS):
            if not self._replace or not len(failed):
                break
            indices[failed] = derive(keys[failed], Stream.REPLACEMENT, attempt) % np.uint64(len(self._source))
            failed = self._fill(views, shares, failed, Samples(indices, keys), skipped)
        if len(failed) and self._replace:
            index = int(indices[failed[0]])
            raise UserError(
                f"{_REPLACEMENTS} images in a row were unreadable. Is the data still there?\n"
                f"The last was {self._source.name(index)!r}: {skipped[index]}."
            )
        if len(failed):
            indices, keys, shares, *views = (np.delete(rows, failed, 0) for rows in (indices, keys, shares, *views))
        if self._views and self._views.rand_augment is not None:
            for number, view in enumerate(views):
                rand_augment_(view, view_keys(keys, number), self._views.rand_augment)
        labels = torch.from_numpy(self._source.labels[indices])
        return Crops([torch.from_numpy(view) for view in views], labels, Samples(indices, keys), skipped, shares)

    def _fill(
        self, views: list[np.ndarray], shares: np.ndarray, rows: np.ndarray, samples: Samples, skipped: dict[int, str]
    ) -> np.ndarray:
        """Write these rows of the views and of their boxes' `shares`, and return those whose image was unreadable."""
        indices = samples.indices.tolist()
        stride = len(indices) if self._source.in_memory else _OPEN_AT_ONCE
        for start in range(0, len(rows), stride):
            pictures = {}
            for row in rows[start : start + stride].tolist():
                try:
                    pictures[row] = self._source.open(indices[row])
                except UnreadableImage as error:
                    skipped[indices[row]] = str(error)
            if pictures:
                shapes = np.array([picture.shape for picture in pictures.values()])
                keys = samples.keys[list(pictures)]
                regions = self._regions(shapes, keys)
                boxes = self._boxes(regions[:, 2:], keys)
                boxes[..., :2] += regions[:, None, :2]
                shares[list(pictures)] = boxes / np.tile(shapes, 2)[:, None]
                if self._format is None:
                    failures = self._crop(pictures, boxes, views)
                else:
                    failures = _crop_channels(self._format, pictures, regions, boxes, views, self._filter)
                for row, reason in failures:
                    skipped[indices[row]] = reason
        return rows[np.isin(samples.indices[rows], list(skipped))]

    def _crop(self, pictures: dict[int, Picture], boxes: np.ndarray, views: list[np.ndarray]) -> list[tuple[int, str]]:
        """Write each picture's row of the views, and return the rows that failed, each with the reason."""
        downscales = (boxes[..., 2:].min(axis=2) / self._sizes).min(axis=1).tolist()
        # A lone image gains nothing. It may also be a user's, under autocast, where the products would be inexact.
        batch_tiny_images = len(pictures) > 1 and max(view.shape[1] for view in views) <= TINY_SIDE
        batch_tiny_images &= self._filter == "bilinear"
        failures = []
        tiny = {}
        for place, (row, picture) in enumerate(pictures.items()):
            # A centre crop comes from the full decoding, so that it does not depend on the file's format.
            reduction = _reduction(picture, downscales[place]) if self._views else 1
            try:
                pixels = picture.pixels(reduction)
            except UnreadableImage as error:
                failures.append((row, str(error)))
                continue
            if reduction > 1:
                boxes[place] //= reduction
            if batch_tiny_images and max(pixels.shape) <= TINY_SIDE:
                tiny[place] = pixels
                continue
            for view, box in zip(views, boxes[place].tolist(), strict=True):
                view[row] = resized_crop(pixels, box, view.shape[1], self._filter)
        if tiny:
            images = TinyImages(list(tiny.values()))
            rows = np.array(list(pictures))[list(tiny)]
            for view, view_boxes in zip(views, boxes[list(tiny)].swapaxes(0, 1), strict=True):
                view[rows] = images.resized_crops(view_boxes, view.shape[1])
        return failures

    def _regions(self, shapes: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Return the Box [n, 4] that holds all views of each picture: all of it, or a square of `data.region`."""
        if self._format is None or self._format.region is None:
            return np.hstack([np.zeros_like(shapes), shapes])
        sides = shapes.clip(max=self._format.region)
        if self._views is None or self._choose:
            return np.hstack([(shapes - sides) // 2, sides])
        corners = uniform(keys, Stream.REGION, 2) * (shapes - sides + 1)
        return np.hstack([corners.astype(np.int64), sides])

    def _boxes(self, shapes: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Return the Box of each view of each picture, as [n, views, 4]."""
        if self._choose:
            return self._choose(shapes, keys)
        if self._views is None:
            return np.array([[center_box(shape, self._sizes[0])] for shape in shapes.tolist()])
        boxes = [
            random_boxes(shapes, view_keys(keys, view), self._views.scale(view), self._views.ratio)
            for view in range(self._views.count)
        ]
        return np.stack(boxes, axis=1)


def _crop_channels(
    pixel_format: PixelFormat,
    pictures: dict[int, Picture],
    regions: np.ndarray,
    boxes: np.ndarray,
    views: list[np.ndarray],
    mode: str,
) -> list[tuple[int, str]]:
    """Do as `Cropper._crop`, and read only the part of each picture that its views need."""
    failures = []
    for (row, picture), region, own_boxes in zip(pictures.items(), regions.tolist(), boxes, strict=True):
        # An image's own range must not depend on where its crops fall.
        area = Box(*region) if pixel_format.scaling == "image" else _enclosing(own_boxes)
        try:
            pixel_format.require_room(*region[2:])  # Or the luck of the draw would decide what is readable.
            channels = pixel_format.read(picture, area)
        except UnreadableImage as error:
            failures.append((row, str(error)))
            continue
        for view, box in zip(views, (own_boxes - (area.top, area.left, 0, 0)).tolist(), strict=True):
            view[row] = resized_crop(channels, box, view.shape[1], mode)
    return failures
