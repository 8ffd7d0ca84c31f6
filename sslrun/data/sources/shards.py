"""Finds and indexes a set of uncompressed tar files, as WebDataset or plain `tar` writes them."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator

import numpy as np

from sslrun.data.index import paths
from sslrun.data.index.exclusion import Exclusion
from sslrun.data.index.index import MEMBER, Index, Names
from sslrun.data.index.label_cells import CellReader
from sslrun.data.index.layout import doubts_about_names, index_by_top_folder, settle_classes
from sslrun.data.index.place import Place
from sslrun.data.index.sieve import Sieve
from sslrun.data.sources.folder import walk
from sslrun.data.sources.packed import packed_split
from sslrun.data.sources.tar_index import TarContents
from sslrun.errors import UserError

_TAR_ENDING = re.compile(r"\.(tar(\.\w+)?|tgz)$", re.IGNORECASE)
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


def shards_root(pattern: str) -> str:
    """Return the folder at which the shards' names start."""
    if os.path.isdir(pattern):
        return pattern
    if os.path.exists(pattern):
        return os.path.dirname(pattern)
    before_wildcards = re.split(r"[*?[{]", pattern)[0]
    return os.path.dirname(before_wildcards)


def find_shards(pattern: str, key: str) -> list[str]:
    """Return the shards' names relative to `shards_root`.

    `pattern` is a tar file, a folder of them, or a pattern with * or {000..123}.
    """
    if os.path.isdir(pattern):
        if packed_split(pattern, "train"):
            raise UserError(
                f"{key}: {pattern!r} is a pack, whose validation images would be mixed in.\nUse data=packed."
            )
        names = [name for name in walk(pattern, []) if paths.named_as_tar(name)]
        if not names:
            raise UserError(f"{key}: {pattern!r} holds no .tar files.\nFor loose images, use data=folder.")
        # An archive that was unpacked in place is there twice.
        unpacked = {name[:-4] for name in names if _is_plain(name)}
        return [name for name in names if _is_plain(name) or _TAR_ENDING.sub("", name) not in unpacked]
    found = []
    parts = [pattern] if os.path.exists(pattern) else _expanded(pattern)
    for part in parts:
        if os.path.isfile(part):
            found.append(part)
            continue
        matches = sorted(filter(os.path.isfile, glob.glob(part)))
        if not matches:
            raise paths.missing(part, key, "the shard")
        found += matches
    root = shards_root(pattern)
    return [os.path.relpath(path, root) for path in found]


def _expanded(pattern: str) -> Iterator[str]:
    """Yield the pattern with each number of its ranges, such as {000..123}, filled in."""
    match = _RANGE.search(pattern)
    if not match:
        yield pattern
        return
    first, last = sorted(map(int, match.groups()))
    for number in range(first, last + 1):
        yield from _expanded(f"{pattern[: match.start()]}{number:0{len(match[1])}}{pattern[match.end() :]}")


def index_shards(place: Place, shards: list[str], watched: list[str], arrays: bool = False) -> Index:
    """Return the index of what `find_shards` has found. With `arrays`, .npy files may be images."""
    key = place.key
    exclusion = Exclusion(place.config.exclude)
    used, warnings = _usable(place, [name for name in shards if not exclusion.matches(name)])
    reader = CellReader(place.config.label_separator)
    members = []
    sieve = Sieve(arrays)

    def images() -> Iterator[str]:
        for number, name in enumerate(used):
            path = os.path.join(shards_root(place.path), name)
            watched.append(path)
            shard = TarContents(path, key, sieve, exclusion)
            members.append(np.array([(number, *position) for _, position in shard.images], MEMBER))
            warnings.extend(warning for warning in shard.warnings() if warning not in warnings)
            for member, _ in shard.images:
                reader.add(shard.label(member).strip() if place.reads_labels else "")
                yield f"{name}/{paths.for_the_system(member)}"

    names = Names.of(images())
    if sieve.has_missed_the_images:
        return index_shards(place, shards, watched, arrays=True)
    index = Index.of(names, reader.labels().by_value())
    index.shards = used
    index.warnings = warnings + sieve.warnings(key) + reader.doubts(index.classes, key)
    if not len(index.labels):
        raise UserError("\n".join([f"{key}: the tar files, such as {shards[0]!r}, hold no images.", *index.warnings]))
    index.members = np.concatenate(members)
    index.warnings += _doubts_about_splits(place, used) or doubts_about_names(_members(index), place, is_folder=False)
    if not index.classes:
        _take_classes_from_folders(index, place)
    return index


def _is_plain(name: str) -> bool:
    return name.lower().endswith(".tar")


def _usable(place: Place, shards: list[str]) -> tuple[list[str], list[str]]:
    """Return the shards to read, and a warning of compressed ones that lie in a folder beside plain ones."""
    plain = list(filter(_is_plain, shards))
    if not os.path.isdir(place.path) or len(plain) in (0, len(shards)):
        return shards, []
    example = next(name for name in shards if not _is_plain(name))
    return plain, [
        f"{place.key}: passed over {len(shards) - len(plain):,} compressed tar files, such as {example!r}. "
        "Decompress them to plain .tar files."
    ]


def _doubts_about_splits(place: Place, shards: list[str]) -> list[str]:
    """Return a warning if the shards' names mention several splits."""
    by_split: dict[str, list[str]] = {}
    for name in shards:
        split = paths.split_of(name)
        if split:
            by_split.setdefault(split, []).append(name)
    if len(by_split) < 2:
        return []
    root = shards_root(place.path)
    train, val = (os.path.join(root, _pattern_of(by_split[split])) for split in paths.train_and_val(list(by_split)))
    keys = place.keys(path=val) if place.is_validation else place.keys(path=train, val_path=val)
    return [
        f"{place.key}: the shards' names look like several splits, and all are read as one set. "
        f"To keep them apart, type: {keys}"
    ]


def _pattern_of(shards: list[str]) -> str:
    """Return a pattern for shards whose names differ only in their numbers."""
    if len(shards) == 1:
        return shards[0]
    return re.sub(r"\d+", "*", shards[0])


def _take_classes_from_folders(index: Index, place: Place) -> None:
    by_folder = index_by_top_folder(_below_common_folder(index), place.min_classes)
    # A folder for each shard or for each sample is no class.
    if len(by_folder.classes) < len(index.labels) and not _one_folder_a_shard(by_folder.labels, index):
        index.labels = by_folder.labels
        index.classes = by_folder.classes
        index.warnings += settle_classes(index, _below_common_folder(index), place)


def _one_folder_a_shard(labels: np.ndarray, index: Index) -> bool:
    """Return whether each numbered shard has one folder, such as 0001/ in part-0001.tar but not cat/ in cat.tar."""
    numbered = all(re.search(r"(^|[-_])\d+$", name.removesuffix(".tar")) for name in index.shards)
    changes = (np.diff(labels) != 0, np.diff(index.members["shard"]) != 0)
    return numbered and len(index.shards) > 1 and np.array_equal(*changes)


def _members(index: Index) -> Iterator[str]:
    """Return the images' names inside their shards."""
    lengths = np.array([len(shard) + 1 for shard in index.shards])[index.members["shard"]]
    return (name[length:] for name, length in zip(index.names, lengths, strict=True))


def _below_common_folder(index: Index) -> Iterator[str]:
    """Return the images' names inside their shards, without the folder that all of them share."""
    common = posixpath.commonpath([posixpath.dirname(pick(_members(index))) for pick in (min, max)])
    return (member.removeprefix(f"{common}/") for member in _members(index))
