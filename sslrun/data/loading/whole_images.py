"""Loads whole images of any aspect ratio with their masks, in batches of one shape."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import Dataset

from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.loading.unreadable import is_of_the_file_system
from sslrun.data.loading.workers import in_workers
from sslrun.data.masks.pairs import MaskedImages, Pair
from sslrun.data.masks.values import read_mask
from sslrun.data.source import UnreadableImage

LONGEST_ASPECT = 8
"""A longer image is squeezed to this aspect ratio, because attention costs the square of its length."""
_MASK_PIXELS = 2**25
"""A batch of several images has no more pixels in its masks, which keep their full size."""


class Sizing(NamedTuple):
    """Says at what size a backbone sees a whole image."""

    shorter_side: int
    step: int | None
    """Both sides are multiples of this. With None, the backbone takes only squares of `shorter_side`."""

    def of(self, height: int, width: int) -> tuple[int, int]:
        if self.step is None:
            return self.shorter_side, self.shorter_side
        shorter = min(height, width)
        return self._side(height / shorter, self.step), self._side(width / shorter, self.step)

    def _side(self, aspect: float, step: int) -> int:
        return step * max(1, round(self.shorter_side * min(aspect, LONGEST_ASPECT) / step))


@dataclass
class WholeBatch:
    places: list[int] = field(default_factory=list)
    """These are the readable images' places among the pairs."""
    pixels: list[np.ndarray] = field(default_factory=list)
    """Each image is [height, width, channels], resized, in the type that crops have."""
    masks: list[np.ndarray] = field(default_factory=list)
    """Each mask holds `MaskClasses.numbers`, at the image's original size."""
    skipped: dict[str, str] = field(default_factory=dict)
    missing: list[int] = field(default_factory=list)
    """These are the places of the skipped pairs for which the file system gave an error, as in an outage."""


def batches_by_shape(pairs: Sequence[Pair], sizing: Sizing, batch_size: int) -> list[list[int]]:
    """Return the places of each batch's images. A batch has no more pixels than `batch_size` squares, or one image."""
    batches: list[list[int]] = []
    filling: dict[tuple[int, int], tuple[list[int], int]] = {}  # For each shape, a batch and its masks' pixels.
    for place, pair in enumerate(pairs):
        shape = sizing.of(pair.height, pair.width)
        most = batch_size * sizing.shorter_side**2 // (shape[0] * shape[1])
        batch, mask_pixels = filling.get(shape, ([], 0))
        if not batch or len(batch) >= most or mask_pixels + pair.height * pair.width > _MASK_PIXELS:
            batch = []
            mask_pixels = 0
            batches.append(batch)
        batch.append(place)
        filling[shape] = (batch, mask_pixels + pair.height * pair.width)
    return batches


@dataclass
class _Batches(Dataset):
    images: MaskedImages
    sizing: Sizing
    batches: list[list[int]]
    pixel_format: PixelFormat | None

    def __getitem__(self, number: int) -> WholeBatch:
        batch = WholeBatch()
        for place in self.batches[number]:
            pair = self.images.pairs[place]
            try:
                picture = self.images.source.open(pair.image)
                pixels = self.pixel_format.read(picture) if self.pixel_format else picture.pixels()
                mask = self._mask(pair, pixels.shape[:2])
            except UnreadableImage as error:
                batch.skipped[self.images.source.name(pair.image)] = str(error)
                if is_of_the_file_system(str(error.__cause__ or error)):
                    batch.missing.append(place)
                continue
            batch.places.append(place)
            batch.pixels.append(_resized(pixels, self.sizing.of(pair.height, pair.width)))
            batch.masks.append(mask)
        return batch

    def _mask(self, pair: Pair, shape: tuple[int, ...]) -> np.ndarray:
        """Read a mask again. It was sound at the start, and a later change must not end a training."""
        try:
            numbers = self.images.classes.numbers(read_mask(pair.mask).values)
        except UnreadableImage as error:
            raise UnreadableImage(f"its mask {pair.mask!r} has become unreadable: {error}") from error
        if numbers.shape != shape or numbers.min() < 0:
            raise UnreadableImage(f"it or its mask {pair.mask!r} has changed since it was checked")
        return numbers


def _resized(pixels: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    planes = torch.from_numpy(pixels[None].copy()).permute(0, 3, 1, 2)
    return F.interpolate(planes, shape, mode="bilinear", antialias=True).numpy()[0].transpose(1, 2, 0)


def load_whole(
    images: MaskedImages,
    sizing: Sizing,
    batches: list[list[int]],
    workers: int,
    pixel_format: PixelFormat | None = None,
) -> Iterator[WholeBatch]:
    """Return an iterator over these batches, each given by the places of its images among the pairs."""
    return in_workers(_Batches(images, sizing, batches, pixel_format), range(len(batches)), min(workers, len(batches)))
