"""A share of a source's images."""

import numpy as np

from sslrun.data.source import Picture, Source
from sslrun.seeding import Stream, derive


class Subset(Source):
    def __init__(self, source: Source, indices: np.ndarray) -> None:
        super().__init__(source.labels[indices], source.classes)
        self._source, self._indices = source, indices
        self.in_memory = source.in_memory

    def name(self, index: int) -> str:
        return self._source.name(int(self._indices[index]))

    def open(self, index: int) -> Picture:
        return self._source.open(int(self._indices[index]))

    def content(self, index: int) -> bytes:
        return self._source.content(int(self._indices[index]))


def stratified(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """The rising indices of this share of each class, and of the unlabelled images; at least one of each.

    With one seed, a smaller share is part of a larger one.
    """
    by_class = np.lexsort((derive(seed, Stream.SUBSET, np.arange(len(labels))), labels))
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    ends = starts + np.maximum(1, np.floor(fraction * counts + 0.5))
    return np.sort(by_class[np.arange(len(labels)) < np.repeat(ends, counts)])
