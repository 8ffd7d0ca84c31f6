"""Indexes a split of zip archives, with the order and the classes that their unpacked folders would have."""

import itertools
import os
import re

import numpy as np

from sslrun.data.config import DataConfig
from sslrun.data.index.index import Index, Names
from sslrun.data.index.labels import canonical
from sslrun.data.index.layout import index_by_top_folder
from sslrun.data.index.sieve import Sieve
from sslrun.data.sources.archive_files import Wanted, files_by_split, no_images, usual_name
from sslrun.data.sources.zip.contents import ZipContents
from sslrun.data.sources.zip.split_folders import common_folder, folder_of_split
from sslrun.errors import UserError

_TABLES = (".csv", ".tsv", ".jsonl")


def index_zip(root: str, archives: list[str], wanted: Wanted, config: DataConfig, watched: list[str]) -> Index:
    """Return the index, which is empty if the wanted split is optional and absent."""
    of_the_split = _archives_of_split(archives, wanted)
    if of_the_split:  # All that they hold is wanted.
        archives = of_the_split
    watched += [os.path.join(root, archive) for archive in archives]
    contents = _contents(root, archives, wanted.key, config)
    folder: str | None = ""
    warnings: list[str] = []
    if not of_the_split:
        folder, warnings = folder_of_split(contents.names, wanted)
    if folder is None:
        return no_images()
    rows = _in_order(contents, folder)
    members = contents.members[rows]
    names = [contents.names[row] for row in rows]
    index = _with_classes(names, archives, members["shard"], folder, wanted)
    if (config.label_column or "").lower() == "none":
        index.labels = np.full(len(names), -1)
        index.classes = []
    elif not index.classes and any(contents.others[extension] for extension in _TABLES):
        warnings.append(
            f"{wanted.key}: the images have no labels, since a table inside an archive is not read. "
            "To use its labels, unpack the archive and use data=filelist."
        )
    index.names = Names.of(f"{archives[shard]}/{name}" for shard, name in zip(members["shard"], names, strict=True))
    index.container = "zip"
    index.shards = archives
    index.members = members
    index.warnings += warnings + contents.warnings()
    return index


def _archives_of_split(archives: list[str], wanted: Wanted) -> list[str]:
    """Return the wanted archives among such as train.zip and val.zip, or none if the splits must be inside them."""
    groups = files_by_split(archives)
    if wanted.split is not None:
        named = [archive for archive in archives if os.path.splitext(archive)[0] == wanted.split]
        return named or groups.get(usual_name(wanted.split), [])
    if len(groups.keys() - {None}) < 2:
        return []
    return next((groups[split] for split in wanted.usual_splits if split in groups), [])


def _contents(root: str, archives: list[str], key: str, config: DataConfig, arrays: bool = False) -> ZipContents:
    sieve = Sieve(arrays)
    contents = ZipContents(key, config.encoding, sieve, lambda name: False)
    for number, archive in enumerate(archives):
        contents.add(os.path.join(root, archive), number)
    if sieve.has_missed_the_images:
        return _contents(root, archives, key, config, arrays=True)
    if not contents.names:
        lines = [f"{key}: {os.path.join(root, archives[0])!r} holds no images.", *contents.warnings()]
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


def _with_classes(names: list[str], archives: list[str], shards: np.ndarray, folder: str, wanted: Wanted) -> Index:
    """Return an index whose classes are the outermost folders in which the images differ, or else the archives."""
    min_classes = 1 if wanted.for_validation else 2
    common = common_folder(names)
    is_flat = not any("/" in name[len(common) :] for name in names)
    if is_flat and len(archives) > 1 and not any(re.search(r"(^|[-_ ])\d+\.zip$", name.lower()) for name in archives):
        stems = [os.path.splitext(os.path.basename(archive))[0] for archive in archives]
        return index_by_top_folder((f"{stems[shard]}/" for shard in shards), min_classes)
    if is_flat and common != folder:  # Validation images may all be of one class.
        common = common_folder([common.rstrip("/")])
    return index_by_top_folder((name[len(common) :] for name in names), min_classes)
