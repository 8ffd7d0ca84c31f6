"""Finds the images that decode to the same values, in sources that are small or in memory."""

import contextlib
import functools
import math
import statistics
from collections.abc import Hashable

import numpy as np

from sslrun.data.overlap.matches import NO_MATCHES, Keyed, Matches
from sslrun.data.source import Source, UnreadableImage, bands_of, values_of

_MOST_VALUES = 2**31
"""So many values are decoded, which takes some seconds, where there are no files to compare."""
_MOST_VALUES_OF_FILES = 2**28
"""Between files, decoding only adds the copies that were saved in another format, so it may take about a second."""
_OPENING = 30_000
"""Opening an image takes about as long as decoding so many values."""
_LARGEST_IMAGE = 2**26
_SAMPLED = 16


def same_pixels(train: Source, val: Source, undecided: np.ndarray, both_are_files: bool) -> Matches:
    """Return the twins among the `undecided` training images, or none if decoding would take too long."""
    budget = _MOST_VALUES_OF_FILES if both_are_files else _MOST_VALUES
    sides = ((train, len(undecided)), (val, len(val)))
    decoded = [(source, count) for source, count in sides if not source.in_memory]
    budget -= _OPENING * sum(count for _, count in decoded)
    if budget < 0 or sum(count * _mean_values(source) for source, count in decoded) > budget:
        return NO_MATCHES
    alike = Matches.between(
        Keyed.of(undecided, functools.partial(_middle_row, train)),
        Keyed.of(np.arange(len(val)), functools.partial(_middle_row, val)),
    )
    return alike.narrowed(functools.partial(_all_values, train), functools.partial(_all_values, val))


def _mean_values(source: Source) -> float:
    counts = []
    for index in source.spread_indices(_SAMPLED):
        with contextlib.suppress(UnreadableImage):
            picture = source.open(index)
            counts.append(math.prod(picture.shape) * max(3, bands_of(picture).count))
    return statistics.fmean(counts or [0])


def _middle_row(source: Source, index: int) -> bytes:
    values = _values(source, index)
    return values[len(values) // 2].tobytes()


def _all_values(source: Source, index: int) -> Hashable:
    values = _values(source, index)
    return values.shape, values.dtype.str, values.tobytes()


def _values(source: Source, index: int) -> np.ndarray:
    """Return RGB where that loses nothing. Different deep images may look the same in 8 bits."""
    picture = source.open(index)
    bands = bands_of(picture)
    if math.prod(picture.shape) * bands.count > _LARGEST_IMAGE:
        raise UnreadableImage("it is too large to be decoded for a comparison")
    if bands.ordinary and bands.count in (1, 3) and not bands.in_pages:
        return picture.pixels()
    return values_of(picture)
