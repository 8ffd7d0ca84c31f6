"""Indexes a split of zip archives, with the order and the classes that their unpacked folders would have."""

import itertools
import os
import re

import numpy as np

from sslrun.data.index.exclusion import Exclusion
from sslrun.data.index.index import Index, Names
from sslrun.data.index.labels import canonical
from sslrun.data.index.layout import index_by_folders
from sslrun.data.index.place import Place
from sslrun.data.index.sieve import Sieve
from sslrun.data.sources.archive_files import files_by_split, no_images, usual_name, usual_splits
from sslrun.data.sources.shards import shards_root
from sslrun.data.sources.zip.contents import ZipContents
from sslrun.data.sources.zip.split_folders import common_folder, folder_of_split
from sslrun.errors import UserError

_TABLES = (".csv", ".tsv", ".jsonl")


def index_zip(place: Place, archives: list[str], watched: list[str]) -> Index:
    """Return the index, which is empty if the wanted split is optional and absent."""
    root = shards_root(place.path)
    exclusion = Exclusion(place.config.exclude)
    archives = [name for name in archives if not (exclusion.matches(name) or exclusion.matches(_stem(name)))]
    if not archives:
        raise UserError(f"{place.key}: data.exclude={place.config.exclude} leaves out all archives.")
    of_the_split = _archives_of_split(archives, place)
    if of_the_split:  # All that they hold is wanted.
        archives = of_the_split
    watched += [os.path.join(root, archive) for archive in archives]
    contents = _contents(root, archives, place)
    folder: str | None = ""
    warnings: list[str] = []
    if not of_the_split:
        folder, warnings = folder_of_split(contents.names, place)
    if folder is None:
        return no_images()
    rows = _in_order(contents, folder)
    members = contents.members[rows]
    names = [contents.names[row] for row in rows]
    index = _with_classes(names, archives, members["shard"], folder, place)
    if place.reads_labels and _may_have_a_table(index, contents, folder):
        warnings.append(
            f"{place.key}: the images have no labels, since a table inside an archive is not read. "
            "To use its labels, unpack the archive. sslrun check on the folder then gives the keys to type."
        )
    index.names = Names.of(f"{archives[shard]}/{name}" for shard, name in zip(members["shard"], names, strict=True))
    index.container = "zip"
    index.shards = archives
    index.members = members
    index.warnings += warnings + contents.warnings()
    return index


def _may_have_a_table(index: Index, contents: ZipContents, folder: str) -> bool:
    """Return whether images without classes lie beside a table. Tiny ImageNet's is val/val_annotations.txt."""
    if len(index.classes) < 2 and folder in contents.folders_with_text:
        return True
    return not index.classes and any(contents.others[extension] for extension in _TABLES)


def _stem(archive: str) -> str:
    return os.path.splitext(archive)[0]


def _archives_of_split(archives: list[str], place: Place) -> list[str]:
    """Return the wanted archives among such as train.zip and val.zip, or none if the splits must be inside them."""
    groups = files_by_split(archives)
    if place.config.split is not None:
        named = [archive for archive in archives if _stem(archive) == place.config.split]
        return named or groups.get(usual_name(place.config.split), [])
    if len(groups.keys() - {None}) < 2:
        return []
    return next((groups[split] for split in usual_splits(place) if split in groups), [])


def _contents(root: str, archives: list[str], place: Place, arrays: bool = False) -> ZipContents:
    sieve = Sieve(arrays)
    contents = ZipContents(place, sieve)
    for number, archive in enumerate(archives):
        contents.add(os.path.join(root, archive), number)
    if sieve.has_missed_the_images:
        return _contents(root, archives, place, arrays=True)
    if not contents.names:
        lines = [f"{place.key}: {os.path.join(root, archives[0])!r} holds no images.", *contents.warnings()]
        if any(contents.others[extension] for extension in (".zip", ".tar", ".gz", ".parquet")):
            lines.append("It holds other archives. Unpack it, and give those.")
        raise UserError("\n".join(lines))
    return contents


def _in_order(contents: ZipContents, folder: str) -> np.ndarray:
    """Return the positions of the images below a folder, by archive and path."""
    names = contents.names
    order = sorted(
        (row for row, name in enumerate(names) if name.startswith(folder)), key=lambda row: canonical(names[row])
    )
    rows = np.array(order, np.int64)
    rows = rows[np.argsort(contents.members["shard"][rows], kind="stable")]
    # An appended file replaces an earlier one of its name.
    is_replaced = np.diff(contents.members["shard"][rows]) == 0
    is_replaced &= np.fromiter((names[row] == names[later] for row, later in itertools.pairwise(rows)), bool)
    return rows[~np.append(is_replaced, False)]


def _with_classes(names: list[str], archives: list[str], shards: np.ndarray, folder: str, place: Place) -> Index:
    """Return an index whose classes are the outermost folders in which the images differ, or else the archives."""
    common = common_folder(names)
    is_flat = not any("/" in name[len(common) :] for name in names)
    if is_flat and len(archives) > 1 and not any(re.search(r"(^|[-_ ])\d+\.zip$", name.lower()) for name in archives):
        stems = [os.path.basename(_stem(archive)) for archive in archives]
        in_stems = (f"{stems[shard]}/{name[len(common) :]}" for shard, name in zip(shards, names, strict=True))
        return index_by_folders(in_stems, place)
    if is_flat and common != folder:  # Validation images may all be of one class.
        common = common_folder([common.rstrip("/")])
    return index_by_folders((name[len(common) :] for name in names), place)
