"""Pairs the images of two sources by keys, so that each costlier test runs only on what passed the cheaper ones."""

import array
import contextlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from sslrun.data.source import UnreadableImage
from sslrun.runtime.progress_bar import progress_bar

Feature = Callable[[int], Hashable]
"""A feature gives what an image, named by its index, must have in common with its twin."""

_BAR_FROM = 5000


class Keyed(NamedTuple):
    """Some images of a source, each with a 64-bit hash. Hashes can be compared only within one process."""

    indices: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, indices: np.ndarray, feature: Feature) -> "Keyed":
        """Return the hash of this feature for each of these images that is readable."""
        readable = array.array("q")
        keys = array.array("q")
        with progress_bar(hidden=len(indices) < _BAR_FROM, desc="looking for overlap", total=len(indices)) as bar:
            for index in map(int, indices):
                bar.update()
                with contextlib.suppress(UnreadableImage):
                    keys.append(hash(feature(index)))
                    readable.append(index)
        return cls(np.array(readable, np.int64), np.array(keys, np.int64))

    @classmethod
    def of_all(cls, features: Iterable[Hashable]) -> "Keyed":
        """Return the hashes of one feature for each image of a source."""
        keys = np.fromiter(map(hash, features), np.int64)
        return cls(np.arange(len(keys)), keys)

    def where(self, chosen: np.ndarray) -> "Keyed":
        return Keyed(self.indices[chosen], self.keys[chosen])

    def among(self, indices: np.ndarray) -> "Keyed":
        return self.where(np.isin(self.indices, indices))


class Matches(NamedTuple):
    """Each key here belongs to at least one training image and one validation image, which are twins."""

    train: Keyed
    val: Keyed

    @classmethod
    def between(cls, train: Keyed, val: Keyed) -> "Matches":
        return cls(train.where(np.isin(train.keys, val.keys)), val.where(np.isin(val.keys, train.keys)))

    @classmethod
    def joined(cls, parts: Sequence["Matches"]) -> "Matches":
        """Return the twins of all parts. An image may then occur several times."""
        train = Keyed(*map(np.concatenate, zip(*(part.train for part in parts), strict=True)))
        val = Keyed(*map(np.concatenate, zip(*(part.val for part in parts), strict=True)))
        return cls(train, val)

    def narrowed(self, of_train: Feature, of_val: Feature) -> "Matches":
        """Return the twins by a stricter feature, among these images."""
        return Matches.between(Keyed.of(self.train.indices, of_train), Keyed.of(self.val.indices, of_val))

    def with_training_images(self, indices: np.ndarray) -> "Matches":
        return Matches.between(self.train.among(indices), self.val)

    def pair(self, position: int = 0) -> tuple[int, int]:
        """Return the index of the training image at this position, and that of its first twin."""
        twins = self.val.indices[self.val.keys == self.train.keys[position]]
        return int(self.train.indices[position]), int(twins[0])


_NOTHING = Keyed(np.empty(0, np.int64), np.empty(0, np.int64))
NO_MATCHES = Matches(_NOTHING, _NOTHING)
