"""Finds the images that two sources take from the same file, or from the same item of one Python Dataset."""

import bisect
import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from sslrun.data.index.indexed_source import ArchiveSource, FileSource
from sslrun.data.overlap.matches import NO_MATCHES, Keyed, Matches
from sslrun.data.source import Source, UnreadableImage
from sslrun.data.sources.dataset import DatasetSource

MOST_FILES_VISITED = 150_000
"""Beyond this many images, a request to the file system for each one would delay the start too much."""

_MOST_LINKS = 40
_PAIRS_VIEWED = 8
_THUMBNAIL = (4, 4)
_ALIKE = 6
"""The thumbnails of an image and of its shrunk copy differ by fewer levels than this, on average."""


class Paths:
    """Gives the paths of a source's images, with symbolic links followed."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._real_folder = functools.lru_cache(2**16)(_real_folder)
        self._has_links = functools.lru_cache(2**16)(_has_links)
        self._is_loose = not isinstance(source, ArchiveSource)
        self._is_large = len(source) > MOST_FILES_VISITED

    @classmethod
    def of(cls, source: Source) -> "Paths | None":
        """Return None for a source whose images are no files."""
        if isinstance(source, FileSource):
            return cls(source)
        if isinstance(source, DatasetSource) and (source.gives_paths or _file_of_item(source.dataset, 0)):
            return cls(source)
        return None

    def listed(self, index: int) -> str:
        if isinstance(self.source, DatasetSource):
            return _file_of_item(self.source.dataset, index) or self.source.name(index)
        return self.source.name(index)

    def real(self, index: int) -> str:
        folder, name = self._followed(self.listed(index))
        return f"{self._real_folder(folder)}/{name}"

    def file_names(self) -> Iterator[str]:
        """Yield each image's name without its folder, which is far cheaper than its real path."""
        paths = map(self.listed, range(len(self.source)))
        for path in self.source.names() if isinstance(self.source, FileSource) else paths:
            yield self._followed(path)[1]

    def _followed(self, path: str) -> tuple[str, str]:
        """Return the folder and the name of the file that a path leads to. The folder may still hold links."""
        folder, slash, name = path.rpartition("/")
        folder += slash
        if not self._is_loose or (self._is_large and not self._has_links(folder)):
            return folder, name
        with contextlib.suppress(OSError, ValueError):  # It is no link, or it is reported when it is read.
            for _ in range(_MOST_LINKS):
                path = os.path.join(folder, os.readlink(path))
                folder, name = os.path.split(path)
        return folder, name


def same_names(train: Paths, val: Paths) -> Matches:
    """Return the images whose files have the same name, in whatever folder."""
    return Matches.between(Keyed.of_all(train.file_names()), Keyed.of_all(val.file_names()))


def same_paths(train: Paths, val: Paths, namesakes: Matches) -> Matches:
    matches = namesakes.narrowed(train.real, val.real)
    has_pack = any(isinstance(paths.source, ArchiveSource) and paths.source.is_pack for paths in (train, val))
    # A pack keeps the paths that its images once had. Other images may lie there since, or on another machine.
    if has_pack and not _look_alike(train.source, val.source, matches):
        return NO_MATCHES
    return matches


def same_items(train: Source, val: Source) -> Matches:
    """Return the items that two Datasets share, as two Subsets of one Dataset may."""
    if not (isinstance(train, DatasetSource) and isinstance(val, DatasetSource)):
        return NO_MATCHES
    if train.digest == val.digest and not (train.gives_paths or val.gives_paths):  # One Dataset was made twice.
        everything = Keyed.of_all(range(len(train)))
        return Matches(everything, everything)
    return Matches.between(Keyed.of_all(_items(train)), Keyed.of_all(_items(val)))


def _items(source: DatasetSource) -> Iterator[tuple[int, int]]:
    for index in range(len(source)):
        dataset, position = _innermost(source.dataset, index)
        yield id(dataset), position


def _innermost(dataset: Any, index: int) -> tuple[Any, int]:
    """Return the Dataset that really holds an item, and the item's index there."""
    kind = type(dataset)  # A subclass may give other items.
    if kind is Subset:
        return _innermost(dataset.dataset, int(dataset.indices[index]) % len(dataset.dataset))
    if kind is ConcatDataset:
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part] - len(dataset.datasets[part])
        return _innermost(dataset.datasets[part], index - start)
    return dataset, index


def _file_of_item(dataset: Any, index: int) -> str | None:
    """Return the file from which an ImageFolder makes an item, whatever its transform is."""
    from torchvision.datasets import ImageFolder  # Slow to import, and only Datasets need it.

    dataset, index = _innermost(dataset, index)
    if type(dataset) is ImageFolder:
        return os.fspath(dataset.samples[index][0])
    return None


def _real_folder(folder: str) -> str:
    try:
        return os.path.realpath(folder)
    except (OSError, ValueError):
        return folder


def _has_links(folder: str) -> bool:
    try:
        with os.scandir(folder or ".") as entries:
            return any(entry.is_symlink() for entry in entries)
    except (OSError, ValueError):
        return False


def _look_alike(train: Source, val: Source, matches: Matches) -> bool:
    """Return whether most of a few twins show the same picture, perhaps at another size."""
    count = len(matches.train.indices)
    votes = []
    for position in np.linspace(0, count - 1, min(count, _PAIRS_VIEWED)).astype(int):
        in_train, in_val = matches.pair(position)
        with contextlib.suppress(UnreadableImage):
            votes.append(np.abs(_thumbnail(train, in_train) - _thumbnail(val, in_val)).mean() < _ALIKE)
    return 2 * sum(votes) >= len(votes)


def _thumbnail(source: Source, index: int) -> np.ndarray:
    image = Image.fromarray(np.ascontiguousarray(source.open(index).pixels()))
    return np.asarray(image.resize(_THUMBNAIL, Image.Resampling.BILINEAR), np.float32)
