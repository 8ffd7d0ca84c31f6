"""Finds the rows of a list that name the same file."""

import os
from collections.abc import Iterator

import numpy as np

from sslrun.data.index.index import Names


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


def _plain(names: Names) -> Iterator[str]:
    return map(os.path.normpath, names)
