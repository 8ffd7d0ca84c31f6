"""What decoding a sample of a source shows."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.in_memory import CachedSource
from sslrun.data.loading.map_images import map_images
from sslrun.data.source import Source, UnreadableImage
from sslrun.data.subset import sample_of
from sslrun.seeding import Stream

_DARK = 16
"""The brightest level of 12-bit values in a 16-bit file."""


@dataclass
class DecodedSample:
    decoded: int
    unreadable: dict[int, str]
    shorter_sides: np.ndarray
    dark: int

    def surely_exceeds(self, fraction: float) -> bool:
        """Return whether a source with this share of bad images would hardly ever give so many (Chernoff's bound)."""
        found = len(self.unreadable)
        expected = fraction * self.decoded
        return found > expected and (not expected or found * math.log(found / expected) - found + expected > 7)


def decode_sample(
    source: Source, images: int | None, workers: int | None, pixel_format: PixelFormat | None = None
) -> DecodedSample:
    """Decode a random sample of so many images, or all. A source that is held decoded is always taken whole."""
    count = len(source)
    if images is not None and not isinstance(source, CachedSource):
        count = min(images, count)
    indices = sample_of(len(source), count, Stream.SUBSET)
    unreadable = {}
    sides = np.zeros(count, np.int32)
    dark = 0
    if source.in_memory:
        workers = 0
    results = map_images(functools.partial(_look_at, pixel_format), source, indices, workers, "decoding")
    for row, (index, result) in enumerate(results):
        if isinstance(result, UnreadableImage):
            unreadable[index] = str(result)
        else:
            shorter_side, is_dark = result
            sides[row] = shorter_side
            dark += is_dark
    return DecodedSample(count, unreadable, sides[sides > 0], dark)


def _look_at(pixel_format: PixelFormat | None, source: Source, index: int) -> tuple[int, bool]:
    """Return the image's shorter side, and whether it is almost black."""
    picture = source.open(index)
    if pixel_format is not None:
        height, width = (min(side, pixel_format.region or side) for side in picture.shape)
        pixel_format.values(picture, (0, 0, height, width))
        return min(picture.shape), False
    # The coarsest decoding still reads the whole file.
    return min(picture.shape), bool(picture.pixels(picture.reductions[-1]).max() <= _DARK)
