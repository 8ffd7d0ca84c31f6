"""Draws subsets of a source's images. A `key` is the integers that decide a draw."""

import numpy as np
from numpy.typing import ArrayLike

from sslrun.data.source import NO_LABEL, Labelling, Picture, Source
from sslrun.seeding import Stream, derive, shuffled


class Subset(Source):
    def __init__(self, source: Source, indices: np.ndarray) -> None:
        super().__init__(source.labels[indices], source.classes)
        self.take_labels(source, indices)
        self._source = source
        self._indices = indices
        self.in_memory = source.in_memory
        self.digest = source.digest

    def name(self, index: int) -> str:
        return self._source.name(int(self._indices[index]))

    def open(self, index: int) -> Picture:
        return self._source.open(int(self._indices[index]))

    def content(self, index: int) -> bytes:
        return self._source.content(int(self._indices[index]))


def class_sizes(images: Source | Labelling) -> np.ndarray:
    """Return how many images each class has, whether an image has one label or several."""
    if images.label_sets is not None:
        return images.label_sets.sum(axis=0)
    return np.bincount(images.labels[images.labels != NO_LABEL], minlength=len(images.classes))


def stratified(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return the sorted indices of this share of each class and of the unlabelled images, at least one of each.

    With one seed, a smaller share is part of a larger one.
    """
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    quotas = np.maximum(1, np.floor(fraction * counts + 0.5))
    return np.flatnonzero(places_in_class(labels, seed, Stream.SUBSET) < quotas[classes])


def places_in_class(labels: np.ndarray, *key: ArrayLike) -> np.ndarray:
    """Return each image's place, from 0, in a random order of its class."""
    order = np.lexsort((derive(*key, np.arange(len(labels))), labels))
    places = np.empty(len(labels), np.int64)
    places[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return places


def sample_of(count: int, most: int, *key: ArrayLike) -> np.ndarray:
    """Return at most `most` random numbers of range(count), sorted."""
    return np.sort(shuffled(np.arange(min(most, count)), count, derive(*key)))
