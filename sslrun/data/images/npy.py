"""Reads an image from NumPy's .npy format."""

from typing import BinaryIO, NamedTuple

import numpy as np

from sslrun.data.images.raster import Raster, bands_come_first, number_type, read_planes
from sslrun.data.images.stored import Stored
from sslrun.data.source import Bands, Region, Window


class ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype


def image_header(file: BinaryIO) -> ArrayHeader:
    """Read the header of a .npy file, and raise ValueError unless its array can be an image."""
    if np.lib.format.read_magic(file) == (1, 0):
        header = ArrayHeader(*np.lib.format.read_array_header_1_0(file))
    else:
        header = ArrayHeader(*np.lib.format.read_array_header_2_0(file))
    number_type(header.dtype)
    if len(header.shape) not in (2, 3) or min(header.shape) < 1:
        raise ValueError(f"it is an array of shape {list(header.shape)}, and an image has two or three axes")
    return header


class Npy(Raster):
    reads_boxes = True

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        file = stored.open()
        shape, self._fortran_order, self._dtype = image_header(file)
        self._offset = file.tell()
        self._layout: tuple[int, ...]
        """This is the shape as [planes, height, width, samples]."""
        if len(shape) == 2:
            self._layout = (1, *shape, 1)
        elif bands_come_first(shape):
            self._layout = (*shape, 1)
        else:
            self._layout = (1, *shape)
        self.size = (self._layout[2], self._layout[1])

    @property
    def bands(self) -> Bands:
        count = self._layout[0] * self._layout[3]
        bits = 1 if self._dtype.kind == "b" else None
        return Bands(count, number_type(self._dtype), self._dtype == np.uint8 and count in (1, 3), bits=bits)

    def values(self, box: Region, window: Window) -> np.ndarray:
        if not self._fortran_order:
            return read_planes(self._stored, self._offset, self._dtype, self._layout, box)
        # In Fortran's order, the same bytes are the transposed array.
        top, left, height, width = box
        values = read_planes(self._stored, self._offset, self._dtype, self._layout[::-1], (left, top, width, height))
        return values.transpose(1, 0, 2)
