"""Finds and indexes a set of uncompressed tar files, as WebDataset or plain `tar` writes them."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator

import numpy as np

from sslrun.data.index import paths
from sslrun.data.index.index import MEMBER, Index, Names
from sslrun.data.index.labels import Labels
from sslrun.data.index.sieve import Sieve
from sslrun.data.sources.folder import index_by_top_folder, walk
from sslrun.data.sources.packed import packed_split
from sslrun.data.sources.tar_index import TarContents
from sslrun.errors import UserError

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
        return [name for name in names if name.lower().endswith(".tar")] or names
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


def index_shards(
    root: str, shards: list[str], key: str, min_classes: int, watched: list[str], arrays: bool = False
) -> Index:
    labels = Labels()
    members = []
    sieve = Sieve(arrays)
    warnings: dict[str, None] = {}

    def images() -> Iterator[str]:
        for number, name in enumerate(shards):
            path = os.path.join(root, name)
            watched.append(path)
            shard = TarContents(path, key, sieve)
            members.append(np.array([(number, *place) for _, place in shard.images], MEMBER))
            warnings.update(dict.fromkeys(shard.warnings()))
            for member, _ in shard.images:
                labels.add(shard.label(member))
                yield f"{name}/{paths.for_the_system(member)}"

    index = Index.of(Names.of(images()), labels.by_value())
    index.warnings = [*warnings, *sieve.warnings(key)]
    index.shards = shards
    if sieve.has_missed_the_images:
        return index_shards(root, shards, key, min_classes, watched, arrays=True)
    if not len(index.labels):
        raise UserError("\n".join([f"{key}: the tar files, such as {shards[0]!r}, hold no images.", *index.warnings]))
    index.members = np.concatenate(members)
    if len(set(filter(None, map(_split_of, shards)))) > 1:
        index.warnings.append(f"{key}: the shards' names look like several splits, and all are used as one.")
    if not index.classes:
        by_folder = index_by_top_folder(_below_common_folder(index), min_classes)
        # A folder for each shard or for each sample is no class.
        if len(by_folder.classes) < len(index.labels) and not _one_folder_a_shard(by_folder.labels, index):
            index.labels = by_folder.labels
            index.classes = by_folder.classes
    return index


def _split_of(name: str) -> str | None:
    """Return the last split that a shard's name mentions, or None."""
    words = reversed(re.findall("[a-z]+", name.lower()))
    return next(filter(None, map(paths.SPLIT_OF_WORD.get, words)), None)


def _one_folder_a_shard(labels: np.ndarray, index: Index) -> bool:
    """Return whether each numbered shard has one folder, such as 0001/ in part-0001.tar but not cat/ in cat.tar."""
    numbered = all(re.search(r"(^|[-_])\d+$", name.removesuffix(".tar")) for name in index.shards)
    changes = (np.diff(labels) != 0, np.diff(index.members["shard"]) != 0)
    return numbered and len(index.shards) > 1 and np.array_equal(*changes)


def _below_common_folder(index: Index) -> Iterator[str]:
    """Return the images' names inside their shards, without the folder that all of them share."""

    def members() -> Iterator[str]:
        lengths = np.array([len(shard) + 1 for shard in index.shards])[index.members["shard"]]
        return (name[length:] for name, length in zip(index.names, lengths, strict=True))

    common = posixpath.commonpath([posixpath.dirname(pick(members())) for pick in (min, max)])
    return (member.removeprefix(f"{common}/") for member in members())
