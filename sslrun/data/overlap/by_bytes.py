"""Finds the files that two sources hold copies of: by their sizes, then by a piece of each, then by all bytes."""

import os

import numpy as np

from sslrun.data.images.decode import ImageFile, blaming_the_file
from sslrun.data.images.stored import OnDisk, retried
from sslrun.data.index.indexed_source import ArchiveSource
from sslrun.data.overlap.by_origin import MOST_FILES_VISITED, Paths
from sslrun.data.overlap.matches import Keyed, Matches
from sslrun.data.source import UnreadableImage

_PIECE = 4096


def same_bytes(train: Paths, val: Paths, undecided: np.ndarray, namesakes: Matches) -> Matches:
    """Return the copies among the `undecided` training images. Where those are too many, only `namesakes` are read."""
    ours = _Files(train, namesakes.train.indices)
    theirs = _Files(val, namesakes.val.indices)
    by_checksum = ours.checksums is not None and theirs.checksums is not None
    equals = Matches.between(ours.sizes(undecided, by_checksum), theirs.sizes(np.arange(len(val.source)), by_checksum))
    equals = Matches.between(equals.train.among(ours.affordable(equals.train.indices)), equals.val)
    equals = Matches.between(equals.train, equals.val.among(theirs.affordable(equals.val.indices)))
    if not by_checksum:
        equals = equals.narrowed(ours.middle, theirs.middle)
    return equals.narrowed(ours.content, theirs.content)


class _Files:
    """Reads a source's images as files, whether they are loose or in archives."""

    def __init__(self, paths: Paths, namesakes: np.ndarray) -> None:
        self._paths = paths
        self._namesakes = namesakes
        self._archive = paths.source if isinstance(paths.source, ArchiveSource) else None
        self.checksums = None if self._archive is None else self._archive.checksums

    def affordable(self, indices: np.ndarray) -> np.ndarray:
        """Return these images, or if they are too many those whose name the other source has too, as most copies do."""
        if len(indices) <= MOST_FILES_VISITED:
            return indices
        return np.intersect1d(indices, self._namesakes)

    def sizes(self, indices: np.ndarray, with_checksums: bool) -> Keyed:
        if self._archive is None:
            # The hash of a size is that size, so these keys can be compared with an archive's.
            return Keyed.of(self.affordable(indices), self._size)
        keys = self._archive.sizes[indices].astype(np.int64)
        if with_checksums:
            assert self.checksums is not None
            keys = keys << 32 | self.checksums[indices].astype(np.int64)
        return Keyed(indices, keys)

    def middle(self, index: int) -> tuple[int, bytes]:
        """Return the file's size and a piece from its middle. Files of one origin often start and end alike."""
        if self._archive is not None:
            size = int(self._archive.sizes[index])
            return size, self._archive.piece(index, size // 2, min(_PIECE, size - size // 2))
        size = self._size(index)
        with blaming_the_file():
            return size, OnDisk(self._paths.listed(index), 0, size).read(size // 2, _PIECE)

    def content(self, index: int) -> bytes:
        if self._archive is not None:
            return self._archive.content(index)
        return ImageFile(self._paths.listed(index)).identity()

    def _size(self, index: int) -> int:
        with blaming_the_file():
            size = retried(lambda: os.path.getsize(self._paths.listed(index)))
        if not size:  # That is also the size of a pipe, whose reading would never end.
            raise UnreadableImage("the file is empty")
        return size
