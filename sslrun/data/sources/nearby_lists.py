"""Looks near a folder without classes for a list of its images' labels, in order to suggest the keys that read it."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from sslrun.data.index import paths
from sslrun.data.index.index import Index
from sslrun.data.index.place import Place
from sslrun.data.sources.csv_list import Table
from sslrun.data.sources.list_labels import LabelColumns
from sslrun.data.sources.list_paths import Finder, first_entries, is_path, names_an_image_in
from sslrun.data.sources.list_splits import SplitColumn
from sslrun.errors import UserError
from sslrun.settings import frozen_copy

_ENDINGS = (".csv", ".tsv", ".txt", ".jsonl")
_USUAL_NAMES = ("metadata.jsonl", "metadata.csv", "labels.csv", "_annotations.csv", "_classes.csv")
"""These are asked for by name, since a folder of images is too large to search."""
_LEVELS_ABOVE = 4
_MOST_LISTS = 20
_WORDS_A_LINE = 12


def advice_on_labels(place: Place, index: Index) -> list[str]:
    """Return a warning with the keys to type, if a folder gives no classes and a list nearby does."""
    if len(index.classes) > 1 or not place.reads_labels or not place.key.startswith("data."):
        return []
    keys = _keys_for_coco(place) or next(_keys_for_lists(place, index.names[0]), None)
    if keys is None:
        return []
    source = "" if place.is_validation else "data=filelist "
    return [
        f"{place.key} has no folder for each class, but {os.path.basename(keys['path'])!r} seems to hold its labels. "
        f"To read them, type: {source}{place.keys(**keys)}"
    ]


def _keys_for_coco(place: Place) -> dict[str, str] | None:
    folder = Path(os.path.abspath(place.path))
    instances = f"annotations/instances_{folder.name}.json"
    for path in (folder / "_annotations.coco.json", folder.parent / instances, folder.parent.parent / instances):
        if os.path.isfile(path):
            return {"path": str(path), "root": str(folder)}
    return None


def _keys_for_lists(place: Place, first_image: str) -> Iterator[dict[str, str]]:
    folder = os.path.abspath(place.path)
    images = os.path.dirname(os.path.join(folder, first_image))
    for path in _lists_near(folder)[:_MOST_LISTS]:
        words = _first_words(path)
        if _may_list_the_training_images(folder, path, words):
            continue
        is_usual = os.path.dirname(path) == folder and os.path.basename(path) in _USUAL_NAMES
        for root in dict.fromkeys((os.path.dirname(path), folder, images)):
            if is_usual or any(names_an_image_in(root, word) for word in words):
                with contextlib.suppress(UserError, OSError):
                    yield from _keys_if_it_has_labels(place, path, root)


def _may_list_the_training_images(folder: str, path: str, words: list[str]) -> bool:
    """Return whether a list fits the training folder beside this one. Kaggle numbers the images of both alike."""
    split = paths.split_of(os.path.basename(folder))
    if split in (None, "train") or Path(path).is_relative_to(folder) or paths.split_of(os.path.basename(path)) == split:
        return False
    beside = [entry.path for entry in first_entries(os.path.dirname(folder)) if paths.split_of(entry.name) == "train"]
    return any(names_an_image_in(other, word) for other in beside for word in words)


def _lists_near(folder: str) -> list[str]:
    """Return the lists in and beside the folder, and those further up that are named after its split."""
    split = paths.split_of(os.path.basename(folder))
    found = [os.path.join(folder, name) for name in _USUAL_NAMES]
    for level, above in enumerate([Path(folder), *Path(folder).parents][: _LEVELS_ABOVE + 1]):
        lists = [entry for entry in first_entries(str(above)) if entry.name.lower().endswith(_ENDINGS)]
        if len(lists) > _MOST_LISTS:  # These are captions or boxes, one file for each image.
            continue
        for entry in lists:
            own_split = paths.split_of(entry.name)
            is_named_after_it = split is not None and own_split == split
            may_be_its_own = level < 2 and (split is None or own_split is None)
            if (is_named_after_it or may_be_its_own) and "submission" not in entry.name.lower():
                found.append(entry.path)
    return [path for path in dict.fromkeys(found) if os.path.isfile(path)]


def _first_words(path: str) -> list[str]:
    """Return words of the first lines. If none names an image, the file is not worth parsing."""
    words = []
    for line in paths.start_of(path).decode(errors="replace").splitlines()[:4]:
        words += re.findall(r'[^\s,;|"]+', line)[:_WORDS_A_LINE]
    return list(filter(is_path, words))


def _keys_if_it_has_labels(place: Place, path: str, root: str) -> Iterator[dict[str, str]]:
    listed = place._replace(path=path, config=frozen_copy(place.config, root=root, split=None))
    finder = Finder(listed)
    columns = Table(listed, finder).columns
    files = [finder.resolve(cell) for cell in columns.first_values(columns.image)]
    folder = os.path.join(os.path.abspath(place.path), "")
    if not all(file and os.path.abspath(file).startswith(folder) for file in files):
        return
    labels = LabelColumns(columns, SplitColumn(columns, listed).column, listed)
    keys = {"path": path, "root": root}
    if labels.suggestion:
        yield keys | {"label_column": labels.suggestion}
    elif any(any(columns.first_values(column)) for column in labels.chosen):
        yield keys
