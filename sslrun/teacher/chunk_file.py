"""One file of the teacher's cache, which holds one view of consecutive images. docs/distilling.md has the format."""

import math
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sslrun.runtime.atomic_files import open_atomically
from sslrun.teacher.encoder import Encoded

_BOX_BYTES = 4 * 8
_CRC_BYTES = 4


@dataclass(frozen=True)
class ChunkFormat:
    """A file has each image's box, and then each image's row. The boxes and each row end in their CRC-32."""

    feature_dim: int
    map_shape: list[int] | None
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        values = self.feature_dim
        if self.map_shape:
            values += math.prod(self.map_shape)
        return values * self.dtype.itemsize

    def file_bytes(self, images: int) -> int:
        return self._row_start(images, images)

    def _row_start(self, images: int, row: int) -> int:
        return images * _BOX_BYTES + _CRC_BYTES + row * (self.row_bytes + _CRC_BYTES)

    def write(self, path: Path, indices: np.ndarray, encoded: Encoded) -> None:
        """Write the file of the images with these `indices`. One that is not in `encoded` gets a box of NaN."""
        places = np.searchsorted(indices, encoded.indices)
        boxes = np.full((len(indices), 4), np.nan)
        boxes[places] = encoded.boxes
        values = [encoded.features]
        if encoded.patches is not None:
            values.append(encoded.patches.flatten(1))
        rows = np.zeros((len(indices), self.row_bytes), np.uint8)
        rows[places] = torch.cat(values, dim=1).view(torch.uint8).numpy()
        with open_atomically(path) as file:
            for content in (boxes, *rows):
                file.write(content.data)
                file.write(_crc(content))

    def read_boxes(self, path: Path, images: int) -> np.ndarray | None:
        """Return the boxes [images, 4], or None if the file is missing or not whole."""
        boxes = np.empty((images, 4))
        try:
            is_whole = path.stat().st_size == self.file_bytes(images) and _read_checked(path, 0, boxes)
        except FileNotFoundError:
            return None
        return boxes if is_whole else None

    def read_row(self, path: Path, images: int, row: int, out: np.ndarray) -> bool:
        """Fill `out` with the bytes of a row, and return whether they are as they were written."""
        try:
            return _read_checked(path, self._row_start(images, row), out)
        except FileNotFoundError:
            return False

    def outputs(self, rows: np.ndarray) -> tuple[Tensor, Tensor | None]:
        """Return the features and the patches [n, rows, columns, width] in the bytes of these rows."""
        values = torch.from_numpy(rows).view(self.dtype)
        features = values[:, : self.feature_dim]
        if not self.map_shape:
            return features, None
        width, *grid = self.map_shape
        return features, values[:, self.feature_dim :].unflatten(1, (*grid, width))


def _read_checked(path: Path, start: int, out: np.ndarray) -> bool:
    crc = bytearray(_CRC_BYTES)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        length = os.preadv(descriptor, [out.data, crc], start)
    finally:
        os.close(descriptor)
    return length == out.nbytes + _CRC_BYTES and crc == _crc(out)


def _crc(content: np.ndarray) -> bytes:
    return zlib.crc32(content.data).to_bytes(_CRC_BYTES, "little")
