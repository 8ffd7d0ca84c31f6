"""Keeps a small source decoded in memory. The pixels are those that the files would give."""

import contextlib
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.images.raster import MAX_VALUES
from sslrun.data.source import Decoded, Picture, Region, Source, UnreadableImage, Window, bands_of, cut, values_of
from sslrun.runtime.progress_bar import progress_bar

_Measure = TypeVar("_Measure")

_OVERHEAD = 512
"""Each image takes this many bytes of Python objects, which outweigh the pixels of tiny ones."""


class _HeldValues:
    """A `Picture` that holds the values of a deep or multi-band file, in the file's own type."""

    reductions = (1,)

    def __init__(self, picture: Picture, pixel_format: PixelFormat) -> None:
        pixel_format.require_bands(picture)
        self.shape = picture.shape
        self.bands = bands_of(picture)
        self._values = np.ascontiguousarray(values_of(picture, None, pixel_format.window))
        self.nbytes = self._values.nbytes

    def pixels(self, reduction: int = 1) -> np.ndarray:
        raise UnreadableImage("it is held at full depth, and not as 8-bit RGB")

    def values(self, box: Region | None = None, window: Window = None) -> np.ndarray:
        """Return the values, to which the format's window has been applied already."""
        return cut(self._values, box)


class CachedSource(Source):
    in_memory = True

    def __init__(self, source: Source, pictures: dict[int, Picture], unreadable: dict[int, str]) -> None:
        super().__init__(source.labels, source.classes)
        self.take_labels(source)
        self._source = source
        self._pictures = pictures
        self.unreadable = unreadable
        self.digest = source.digest

    def name(self, index: int) -> str:
        return self._source.name(index)

    def content(self, index: int) -> bytes:
        return self._source.content(index)

    def open(self, index: int) -> Picture:
        if index in self.unreadable:
            raise UnreadableImage(self.unreadable[index])
        return self._pictures[index]


def sample_shapes(source: Source) -> list[tuple[int, int]]:
    """Return the height and width of a few readable images."""
    return _of_a_few(source, lambda picture: picture.shape)


def _of_a_few(source: Source, measure: Callable[[Picture], _Measure]) -> list[_Measure]:
    measures = []
    for index in source.spread_indices(32):
        with contextlib.suppress(UnreadableImage):
            measures.append(measure(source.open(index)))
    return measures


def cached_if_small(
    source: Source,
    limit_bytes: int,
    smallest_view: int,
    progress: bool = False,
    pixel_format: PixelFormat | None = None,
) -> Source:
    """Return the source decoded in memory if it fits in `limit_bytes`, and otherwise as it is."""
    if source.in_memory:
        return source
    sizes = _of_a_few(source, lambda picture: _decoded_bytes(picture, pixel_format) + _OVERHEAD)
    if sum(sizes) * len(source) >= limit_bytes * len(sizes):
        return source
    pictures = {}
    unreadable = {}
    held = 0
    with progress_bar(hidden=not progress, desc="decoding", total=len(source)) as bar:
        for index in range(len(source)):
            bar.update()
            try:
                picture = source.open(index)
                if pixel_format and math.prod(picture.shape) * pixel_format.band_count > MAX_VALUES:
                    return source  # A scene is only ever read in parts.
                pictures[index], size = _decoded(picture, smallest_view, pixel_format)
            except UnreadableImage as error:
                unreadable[index] = str(error)
                continue
            held += size + _OVERHEAD
            if held > limit_bytes:  # The sample missed the large images.
                return source
    return CachedSource(source, pictures, unreadable)


def _decoded_bytes(picture: Picture, pixel_format: PixelFormat | None) -> int:
    if pixel_format is None:
        return 3 * math.prod(picture.shape)
    bands = bands_of(picture)
    return bands.count * bands.dtype.itemsize * math.prod(picture.shape)


def _decoded(picture: Picture, smallest_view: int, pixel_format: PixelFormat | None) -> tuple[Picture, int]:
    """Return the picture in memory, and how many bytes it takes."""
    if pixel_format is not None:
        held = _HeldValues(picture, pixel_format)
        return held, held.nbytes
    usable = [r for r in picture.reductions if r == 1 or min(picture.shape) >= r * smallest_view]
    levels = {reduction: picture.pixels(reduction) for reduction in usable}
    return Decoded(levels), sum(pixels.nbytes for pixels in levels.values())
