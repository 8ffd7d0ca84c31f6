"""Indexes a list of image files: text, a table, JSON, or VISSL's .npy pair."""

import os
from collections.abc import Iterator

import numpy as np

from sslrun.data.config import DataConfig
from sslrun.data.index import paths
from sslrun.data.index.exclusion import Exclusion
from sslrun.data.index.index import Index, Names
from sslrun.data.index.labels import doubts_about
from sslrun.data.index.layout import doubts_about_listed_names
from sslrun.data.index.place import Place
from sslrun.data.index.repeats import each_image_once, first_rows
from sslrun.data.sources.csv_list import Table
from sslrun.data.sources.list_labels import LabelColumns
from sslrun.data.sources.list_paths import LONGEST_PATH, Finder, is_path
from sslrun.data.sources.list_splits import SplitColumn
from sslrun.data.sources.npy_list import NpyPair
from sslrun.errors import UserError

_NOT_A_PATH = f"has a path that is empty, longer than {LONGEST_PATH:,} characters, or no valid text"


def list_root(path: str, config: DataConfig) -> str:
    return config.root or os.path.dirname(path)


def index_list(place: Place, labels_path: str | None, watched: list[str]) -> Index:
    """Return the index of a list. `watched` gains the paths whose change would outdate it."""
    path = place.path
    key = place.key
    paths.require_file(path, key, "Give a list of images, or use data=folder.")
    if place.config.root:
        paths.require_folder(place.config.root, place.key_for("root"))
    watched.append(path)
    finder = Finder(place)
    with open(path, "rb") as file:
        start = file.read(6)
    if start == b"\x93NUMPY":
        index = _index_npy(place, _labels_file(path, labels_path, watched), finder)
    elif start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")) or paths.starts_as_image(path):
        raise UserError(f"{key}: {path!r} is not a text file.\nSave the list as CSV, or as one path a line.")
    elif labels_path:
        raise UserError(f"{key}: a file of labels goes only with a .npy list.\nPut the labels in a column of {path!r}.")
    else:
        index = _index_table(place, finder)
    if not len(index.labels):
        raise UserError(f"{key}: no image of {path!r} remains.\ndata.exclude may leave out too much.")
    if finder.extension:  # The files, and not the list, have said which extension each has.
        watched += {os.path.dirname(os.path.join(finder.root, name)) or "." for name in index.names}
    index.warnings = finder.warnings + index.warnings + doubts_about_listed_names(index.names, place)
    if len(index.labels) > 20 and len(np.unique(index.labels)) == len(index.labels):
        index.warnings.append(
            f"{key}: no two images share a label, so these may be row numbers. data.label_column chooses, or is none."
        )
    return index


def _labels_file(path: str, named: str | None, watched: list[str]) -> str | None:
    if named:
        watched.append(named)
        return named
    if not path.endswith("_images.npy"):
        return None
    sibling = path.removesuffix("images.npy") + "labels.npy"  # As VISSL's scripts name a pair.
    watched.append(sibling)
    return sibling if os.path.exists(sibling) else None


def _index_npy(place: Place, labels_path: str | None, finder: Finder) -> Index:
    if place.config.split:
        raise UserError(f"{place.key_for('split')} has no meaning for a .npy list, which has no splits.\nLeave it out.")
    pair = NpyPair(place.path, labels_path, place.key)
    finder.settle(pair.first_paths())
    exclusion = Exclusion(place.config.exclude)

    def names() -> Iterator[str]:
        for row, written in pair.paths():
            if not is_path(written):
                raise UserError(f"{place.key}: row {row} of {place.path!r} {_NOT_A_PATH}.\nCorrect or remove it.")
            name = finder.name(written)
            if not exclusion.matches(name):
                pair.add_label(row)
                yield name

    rows = Names.of(names())
    listed, warnings = each_image_once(rows, first_rows(rows), pair.labels(), place)
    index = Index.of(listed, pair.labelling())
    index.warnings = warnings + doubts_about(index.classes, place.key)
    return index


def _index_table(place: Place, finder: Finder) -> Index:
    table = Table(place, finder)
    split = SplitColumn(table.columns, place)
    label_columns = LabelColumns(table.columns, split.column, place)
    exclusion = Exclusion(place.config.exclude)

    def names() -> Iterator[str]:
        for line, cells in table.rows():
            if not split.keeps(cells):
                continue
            written = cells[table.columns.image]
            if not is_path(written):
                raise table.columns.file.refusal(line, _NOT_A_PATH, "Correct or remove it.")
            name = finder.name(written)
            if not exclusion.matches(name):
                label_columns.add(line, cells)
                yield name

    rows = Names.of(names())
    warnings = table.warnings + split.verdict()
    listed, repeats = each_image_once(rows, first_rows(rows), label_columns.labels(), place)
    index = Index.of(listed, label_columns.labelling())
    index.warnings = warnings + repeats + label_columns.warnings
    return index
