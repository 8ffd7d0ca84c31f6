"""Uncompressed tar files, as WebDataset or plain `tar` writes them."""

import contextlib
import glob
import json
import os
import posixpath
import re
import tarfile
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from sslrun.data import paths
from sslrun.data.folder import index_by_top_folder, walk
from sslrun.data.index import MEMBER, Index, Names
from sslrun.data.labels import Labels
from sslrun.data.packed import packed_split
from sslrun.data.stored import TAR_HEADER, header_stamp
from sslrun.errors import UserError

_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_LARGEST_MEMBER = 2**31 - 2**16
"""What one read can return."""
_LARGEST_LABEL_FILE = 2**20


def shards_root(pattern: str) -> str:
    """The folder at which the shards' names start."""
    if os.path.isdir(pattern):
        return pattern
    return os.path.dirname(pattern if os.path.exists(pattern) else re.split(r"[*?[{]", pattern)[0])


def find_shards(pattern: str, key: str) -> list[str]:
    """From a tar file, a folder of them, or a pattern with * or {000..123}. Relative to `shards_root`."""
    if os.path.isdir(pattern):
        if packed_split(pattern, "train"):
            raise UserError(
                f"{key}: {pattern!r} is a pack, whose validation images would be mixed in.\nUse data=packed."
            )
        names = [name for name in walk(pattern, []) if name.lower().endswith((".tar", *_COMPRESSED))]
        if not names:
            raise UserError(f"{key}: {pattern!r} holds no .tar files.\nFor loose images, use data=folder.")
        # An archive that was unpacked in place is there twice.
        return [name for name in names if name.lower().endswith(".tar")] or names
    found = []
    for part in [pattern] if os.path.exists(pattern) else _expanded(pattern):
        if not (matches := [part] if os.path.isfile(part) else sorted(filter(os.path.isfile, glob.glob(part)))):
            raise paths.missing(part, key, "the shard")
        found += matches
    root = shards_root(pattern)
    return [os.path.relpath(path, root) for path in found]


def _expanded(pattern: str) -> Iterator[str]:
    if not (match := _RANGE.search(pattern)):
        yield pattern
        return
    first, last = sorted(map(int, match.groups()))
    for number in range(first, last + 1):
        yield from _expanded(f"{pattern[: match.start()]}{number:0{len(match[1])}}{pattern[match.end() :]}")


def index_shards(root: str, shards: list[str], key: str, min_classes: int, watched: list[str]) -> Index:
    labels, members, unsupported = Labels(), [], paths.UnsupportedImages()
    warnings: dict[str, None] = {}

    def images() -> Iterator[str]:
        for number, name in enumerate(shards):
            watched.append(path := os.path.join(root, name))
            shard = _Shard(path, key, unsupported)
            members.append(np.array([(number, *place) for _, place in shard.images], MEMBER))
            warnings.update(dict.fromkeys(shard.warnings()))
            for member, _ in shard.images:
                labels.add(shard.label(member))
                yield f"{name}/{paths.for_the_system(member)}"

    index = Index(Names.of(images()), *labels.by_value(), [*warnings, *unsupported.warnings(key)], shards)
    if not len(index.labels):
        raise UserError("\n".join([f"{key}: the tar files, such as {shards[0]!r}, hold no images.", *index.warnings]))
    index.members = np.concatenate(members)
    if len({split for name in shards for split in _SPLIT.findall(name.lower())[-1:]}) > 1:
        index.warnings.append(f"{key}: the shards' names look like several splits, and all are used as one.")
    if not index.classes:
        by_folder = index_by_top_folder(_below_common_folder(index), min_classes)
        # A folder for each shard or for each sample is no class.
        if len(by_folder.classes) < len(index.labels) and not _one_folder_a_shard(by_folder.labels, index):
            index.labels, index.classes = by_folder.labels, by_folder.classes
    return index


def _one_folder_a_shard(labels: np.ndarray, index: Index) -> bool:
    """Such as 0001/ in part-0001.tar, unlike cat/ in cat.tar."""
    numbered = all(re.search(r"(^|[-_])\d+$", name.removesuffix(".tar")) for name in index.shards)
    changes = (np.diff(labels) != 0, np.diff(index.members["shard"]) != 0)
    return numbered and len(index.shards) > 1 and np.array_equal(*changes)


def _below_common_folder(index: Index) -> Iterator[str]:
    def members() -> Iterator[str]:
        lengths = np.array([len(shard) + 1 for shard in index.shards])[index.members["shard"]]
        return (name[length:] for name, length in zip(index.names, lengths, strict=True))

    common = posixpath.commonpath([posixpath.dirname(pick(members())) for pick in (min, max)])
    return (member.removeprefix(f"{common}/") for member in members())


class _Shard:
    def __init__(self, path: str, key: str, unsupported: paths.UnsupportedImages) -> None:
        self._key = key
        self.images: list[tuple[str, tuple[int, int, int]]] = []
        """Each name with its offset, size and stamp."""
        self._labels: dict[str, str] = {}
        self._broken_links = False
        with open(path, "rb") as file:
            try:
                with tarfile.open(fileobj=file, mode="r:") as tar:
                    self._scan(tar, file, unsupported)
                    _require_end(file, tar.offset)
            except tarfile.TarError as error:
                file.seek(0)
                if re.match(rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|PK\x03", file.read(5)):
                    raise UserError(
                        f"{key}: {path!r} is compressed, so it cannot be read at random.\n"
                        "Decompress it to a plain .tar, or unpack it and use data=folder."
                    ) from None
                raise UserError(
                    f"{key}: {path!r} is not a whole tar file: {error}.\nCopy it again, or leave it out."
                ) from None

    def _scan(self, tar: tarfile.TarFile, file: BinaryIO, unsupported: paths.UnsupportedImages) -> None:
        entries = [(posixpath.normpath(entry.name).lstrip("/"), entry) for entry in tar]
        # An appended file replaces an earlier one of its name.
        files = {name: entry for name, entry in entries if not entry.isdir()}
        for name, entry in files.items():
            if any(paths.is_hidden(part) and part != ".." for part in name.split("/")):
                continue
            if entry.islnk() or entry.issym():
                start = posixpath.dirname(name) if entry.issym() else ""
                entry = files.get(posixpath.normpath(posixpath.join(start, entry.linkname)), entry)
            if not entry.isreg() or entry.issparse() or entry.size > _LARGEST_MEMBER:
                self._broken_links |= paths.named_as_image(name)
            elif paths.named_as_image(name) or (
                paths.lacks_extension(name)
                and paths.has_signature(os.pread(file.fileno(), min(entry.size, 12), entry.offset_data))
            ):
                header = os.pread(file.fileno(), TAR_HEADER, entry.offset_data - TAR_HEADER)
                self.images.append((name, (entry.offset_data, entry.size, header_stamp(header))))
            elif name.lower().endswith((".cls", ".json")) and entry.size <= _LARGEST_LABEL_FILE:
                self._read_label(name, os.pread(file.fileno(), entry.size, entry.offset_data))
            else:
                unsupported.note(name)

    def _read_label(self, name: str, content: bytes) -> None:
        stem, _, extension = name.rpartition(".")
        if extension.lower() == "cls":
            self._labels[stem] = content.decode("utf-8-sig", "replace")
        elif b'"label"' in content:
            with contextlib.suppress(ValueError, TypeError, KeyError):
                if isinstance(label := json.loads(content)["label"], int | str):
                    self._labels.setdefault(stem, str(label))

    def label(self, name: str) -> str:
        return self._labels.get(name.rpartition(".")[0]) or self._labels.get(_sample(name), "")

    def warnings(self) -> Iterator[str]:
        samples = [sample for name, _ in self.images if (sample := _sample(name)) in self._labels]
        if len(set(samples)) < len(samples):
            yield f"{self._key}: some samples have several images, such as a mask. Each counts as an image."
        if self._broken_links:
            yield f"{self._key}: passed over images that are sparse, over 2 GB, or links to outside their tar file."


def _sample(name: str) -> str:
    """WebDataset's key: the path up to the first dot of the file's name."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _require_end(file: BinaryIO, offset: int) -> None:
    """tarfile stops in silence at a damaged header, and at a cut between two files."""
    file.seek(offset)
    if len(block := file.read(TAR_HEADER)) < TAR_HEADER:
        raise tarfile.ReadError("it is cut short")
    while block:
        if block.strip(b"\0"):
            raise tarfile.ReadError(f"it is damaged, or joined to another, after byte {offset:,}")
        block = file.read(2**20)
