"""Finds the rows of a list that name the same file, and merges them."""

import itertools
import os
from collections.abc import Iterator

import numpy as np

from sslrun.data.index.index import Names
from sslrun.data.index.labels import Labels
from sslrun.data.index.place import Place


def first_rows(names: Names) -> np.ndarray:
    """Return for each row the first row that names its file.

    Only names with equal hashes are held in memory, so a list without repeats takes a few numbers a row.
    """
    hashes = np.fromiter(map(hash, _plain(names)), np.int64)
    first = np.arange(len(hashes))
    ordered = np.sort(hashes)
    repeated_hashes = ordered[1:][ordered[1:] == ordered[:-1]]
    if not len(repeated_hashes):
        return first
    may_repeat = np.isin(hashes, repeated_hashes)
    seen: dict[str, int] = {}
    for row, name in enumerate(_plain(names)):
        if may_repeat[row]:
            first[row] = seen.setdefault(name, row)
    return first


def each_image_once(rows: Names, first: np.ndarray, labels: Labels, place: Place) -> tuple[Names, list[str]]:
    """Return the names without repeats, and a warning if there were any.

    `first` is what `first_rows` gives. `labels` is changed to match.
    """
    is_first = first == np.arange(len(first))
    if is_first.all():
        return rows, []
    found = (
        f"{place.key}: {len(first):,} rows name {is_first.sum():,} images, "
        f"and {rows[int(np.argmin(is_first))]!r} is the first to repeat."
    )
    if place.config.repeated_rows == "keep":
        return rows, [f"{found} Each row counts as an image, as data.repeated_rows=keep says."]
    labels.merge(np.cumsum(is_first)[first] - 1)
    names = Names.of(itertools.compress(rows, is_first))
    return names, [f"{found} Each image counts once. One whose rows differ has several labels."]


def _plain(names: Names) -> Iterator[str]:
    return map(os.path.normpath, names)
