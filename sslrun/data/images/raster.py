"""Defines what the reader of a format with deep or many bands gives, and what those readers share."""

import abc
import contextlib
import itertools
import logging
import math
import threading
from collections.abc import Iterator

import numpy as np

from sslrun.data.images.stored import LARGE_FILE, Stored
from sslrun.data.source import Bands, Region, Window

MAX_BANDS = 256
MAX_VALUES = 2**27
"""As floats, this many values take 512 MiB. One band of a whole Sentinel-2 scene is within the limit."""
_WORTH_SKIPPING = 2**16
"""Reading this many bytes takes about as long as starting another read."""


class Raster(abc.ABC):
    """A raster knows its size and bands from the file's header. It raises ValueError for what it cannot read."""

    size: tuple[int, int]
    """The size is the width and height as stored."""
    orientation = 1
    reads_boxes = False
    """If this is false, the whole image is decoded for any box."""
    suits_pillow = False
    """If this is true, Pillow makes the 8-bit picture, and `pixels` is not used."""

    @property
    @abc.abstractmethod
    def bands(self) -> Bands: ...

    @property
    def is_only_pixels(self) -> bool:
        """Return whether the 8-bit picture is all that the file has, so that `values` is not used."""
        return False

    @abc.abstractmethod
    def values(self, box: Region, window: Window) -> np.ndarray:
        """Return [height, width, bands] of a box, which like the result is not yet turned upright."""

    def pixels(self) -> np.ndarray:
        """Return 8-bit RGB, not yet turned upright."""
        bands = self.bands
        if bands.count not in (1, 3):
            raise ValueError(f"it has {bands.count} bands, where grey or RGB is expected")
        require_within_limit(*self.size[::-1], bands.count)
        return scaled(self.values(self.whole_box, None).astype(np.float32), bands.white)

    @property
    def whole_box(self) -> Region:
        return (0, 0, self.size[1], self.size[0])


@contextlib.contextmanager
def without_log(library: str) -> Iterator[None]:
    """Drop what a library logs from this thread. What matters is raised."""
    thread = threading.get_ident()

    def from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger = logging.getLogger(library)
    logger.addFilter(from_another_thread)
    try:
        yield
    finally:
        logger.removeFilter(from_another_thread)


def require_within_limit(height: int, width: int, count: int) -> None:
    """Raise ValueError if this much cannot be decoded at once."""
    if height * width * count > MAX_VALUES:
        raise ValueError(
            f"{width} x {height} x {count} values is above the limit of {MAX_VALUES:,} that are decoded at once; "
            "cut it into smaller images, for example with gdal_retile"
        )


def number_type(dtype: np.dtype | None) -> np.dtype:
    """Return the type in which values of a stored type are given: in this machine's byte order, and never bool."""
    if dtype is None or dtype.kind not in "buif":
        raise ValueError(f"its values are of type {dtype}, and not integers or floats")
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    return dtype.newbyteorder("=")


def scaled(values: np.ndarray, white: float) -> np.ndarray:
    """Scale [height, width, 1 or 3] to 8-bit RGB. Values beyond black or white, of unknown scale, are refused."""
    levels = np.rint(values * (255 / white))
    if not (levels.min() >= 0 and levels.max() <= 255):
        raise ValueError(f"its values are not all between 0 and {white}")
    return levels.astype(np.uint8).repeat(3 // values.shape[-1], axis=-1)


def bands_come_first(shape: tuple[int, ...]) -> bool:
    """Return whether an array of three unnamed axes is [bands, height, width], and not [height, width, bands]."""
    first, middle, last = shape
    if last <= 4 or first == middle:
        return False
    return middle == last or first < last


def read_planes(stored: Stored, offset: int, dtype: np.dtype, shape: tuple[int, ...], box: Region) -> np.ndarray:
    """Return a box of uncompressed values [planes, height, width, samples] as [height, width, bands].

    Only the rows of the box are read, and of long rows only its columns.
    """
    planes, all_rows, *row = shape
    top, left, height, width = box
    row_bytes = math.prod(row) * dtype.itemsize
    if offset + planes * all_rows * row_bytes > stored.size:
        raise ValueError("the file is cut short")
    values = np.empty((planes, height, width, row[1]), number_type(dtype))
    pixel_bytes = row[1] * dtype.itemsize
    rows_at_once = max(1, LARGE_FILE // row_bytes)
    if row_bytes - width * pixel_bytes > _WORTH_SKIPPING:
        rows_at_once = 1
    for plane, first in itertools.product(range(planes), range(0, height, rows_at_once)):
        rows = min(rows_at_once, height - first)
        start = offset + (plane * all_rows + top + first) * row_bytes + left * pixel_bytes
        data = stored.read(start, (rows - 1) * row_bytes + width * pixel_bytes)
        strides = (row_bytes, pixel_bytes, dtype.itemsize)
        values[plane, first : first + rows] = np.ndarray((rows, width, row[1]), dtype, data, strides=strides)
    return bands_last(values)


def bands_last(planes: np.ndarray) -> np.ndarray:
    """Return [planes, height, width, samples] as [height, width, bands]. With one plane or one sample it is a view."""
    return planes.transpose(1, 2, 0, 3).reshape(*planes.shape[1:3], -1)
