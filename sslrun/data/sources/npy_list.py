"""Reads VISSL's pair of .npy files: the images' paths, and their labels."""

import os
import tokenize
from collections.abc import Iterator

import numpy as np

from sslrun.data.index import paths
from sslrun.data.index.label_cells import CellReader
from sslrun.data.index.labels import Labels
from sslrun.data.source import Labelling
from sslrun.errors import UserError, brief

_CHUNK = 2**16


class NpyPair:
    """The labels are one for each image, or a matrix [images, classes] of 1, 0 and -1, as for VOC07."""

    def __init__(self, path: str, labels_path: str | None, key: str) -> None:
        self._reader = CellReader(separator="none")
        self._names = _column(_array(path, key), path, key)
        if self._names.dtype.kind not in "US":
            raise UserError(f"{key}: {path!r} holds {self._names.dtype} numbers, and not paths.")
        self._given = np.broadcast_to("", len(self._names))
        if labels_path is not None:
            self._given = _labels(labels_path, f"the labels of {key}")
        if len(self._given) != len(self._names):
            raise UserError(
                f"{key}: {path!r} has {len(self._names):,} paths, and {labels_path!r} has {len(self._given):,} labels."
            )

    def first_paths(self) -> list[str]:
        return list(_texts(self._names[:100]))

    def paths(self) -> Iterator[tuple[int, str]]:
        """Yield each row's number and path."""
        return enumerate(_texts(self._names))

    def add_label(self, row: int) -> None:
        """Add an image with the labels of this row."""
        given = self._given[row].tolist()
        if self._given.ndim == 2:
            self._reader.add_marks([(str(column), int(mark)) for column, mark in enumerate(given)])
        else:
            self._reader.add(os.fsdecode(given) if isinstance(given, bytes) else str(given))

    def labels(self) -> Labels:
        """Return each row's labels, after the last row."""
        return self._reader.labels()

    def labelling(self) -> Labelling:
        if self._given.ndim == 2:
            return self.labels().by_list([str(column) for column in range(self._given.shape[1])])
        return self.labels().by_value()


def _labels(path: str, key: str) -> np.ndarray:
    paths.require_file(path, key, "Give a .npy file.")
    array = _array(path, key)
    is_matrix = array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind in "biuf"
    if is_matrix and np.isin(array, (1, 0, -1)).all():
        return array
    return _column(array, path, key, ", or a row of 1, 0 and -1 with a column for each class")


def _array(path: str, key: str) -> np.ndarray:
    try:
        array = np.asarray(np.lib.format.open_memmap(path, mode="r"))
        # Items without bytes would let a tiny file claim any length.
        if array.dtype.kind not in "biufUS" or not array.itemsize:
            raise ValueError(f"it holds {array.dtype}")
        if array.dtype.kind == "U" and array.size and _largest_character(array) > 0x10FFFF:
            raise ValueError("its text is damaged")
    except (ValueError, EOFError, SyntaxError, TypeError, OverflowError, tokenize.TokenError) as error:
        raise UserError(
            f"{key}: {path!r} is not a plain .npy array: {brief(error).rstrip('.')}.\n"
            "Save it with np.save(path, np.array(values, dtype=str))."
        ) from None
    return array


def _largest_character(array: np.ndarray) -> int:
    return int(array.ravel("K").view(f"{array.dtype.byteorder}u4").max())


def _column(array: np.ndarray, path: str, key: str, other_form: str = "") -> np.ndarray:
    if array.ndim == 0 or array.size != len(array):
        raise UserError(f"{key}: {path!r} has the shape {array.shape}.\nGive one value for each image{other_form}.")
    return array.reshape(-1)


def _texts(array: np.ndarray) -> Iterator[str]:
    for start in range(0, len(array), _CHUNK):
        yield from map(os.fsdecode, array[start : start + _CHUNK].tolist())
