"""Reads and writes packs: WebDataset shards with a ready index, in `train/` and perhaps `val/`."""

import json
import os
import tarfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sslrun.data.index import paths
from sslrun.data.index.index import MEMBER, DamagedIndex, Index, Names
from sslrun.data.index.indexed_source import TAR_HEADER, header_stamp
from sslrun.data.index.own_output import PACK_INDEX
from sslrun.data.source import NO_LABEL, Source, labels_of
from sslrun.errors import UserError
from sslrun.runtime.atomic_files import flush_to_disk, write_atomically

INDEX_FILE = PACK_INDEX


def packed_split(path: str, split: str) -> str | None:
    """Return the folder of this split inside a pack, or None if there is none."""
    folder = os.path.join(path, split)
    if not os.path.isfile(os.path.join(folder, INDEX_FILE)):
        return None
    return folder


def read_pack_index(folder: str, key: str) -> bytes:
    paths.require_folder(folder, key, "Give the folder that `sslrun pack` wrote, or use data=shards.")
    path = Path(folder, INDEX_FILE)
    if not path.exists():
        raise UserError(
            f"{key}: {folder!r} is not a finished pack.\n"
            "Make one with `sslrun pack`, or use data=shards for other tar files and data=folder for images."
        )
    content = path.read_bytes()
    try:
        index = Index.from_bytes(content)
    except DamagedIndex as error:
        raise UserError(f"{key}: cannot use {str(path)!r}: {error}.\nCopy it again, or pack again.") from None
    ends = np.zeros(len(index.shards), np.uint64)
    np.maximum.at(ends, index.members["shard"], index.members["offset"] + index.members["size"])
    for shard, end in zip(index.shards, ends, strict=True):
        if not path.with_name(shard).is_file() or path.with_name(shard).stat().st_size < end:
            raise UserError(f"{key}: {str(path.with_name(shard))!r} is missing or cut short.\nCopy it again.")
    if _drop_unused_numbers(index):
        return index.to_bytes()
    return content


def _drop_unused_numbers(index: Index) -> bool:
    """Keep only the classes that occur, where an earlier release made one of each number up to the largest label.

    Return whether that has changed the index. A run that began on the pack keeps its own copy.
    """
    used = np.setdiff1d(index.labels, NO_LABEL)
    if not 0 < len(used) < len(index.classes) or index.classes != list(map(str, range(len(index.classes)))):
        return False
    index.labels = np.where(index.labels == NO_LABEL, NO_LABEL, np.searchsorted(used, index.labels))
    index.classes = list(map(str, used))
    index.label_values = used
    return True


class PackWriter:
    """Writes one split. Its index keeps the source's names and classes."""

    def __init__(self, folder: Path, source: Source, shard_bytes: int) -> None:
        self._folder = folder
        self._source = source
        self._numbers = np.arange(len(source.classes)) if source.label_values is None else source.label_values
        self._shard_bytes = shard_bytes
        self._members = np.zeros(len(source), MEMBER)
        self._file: BinaryIO | None = None
        self.shards: list[str] = []
        folder.mkdir()

    def add(self, index: int, content: bytes, extension: str) -> None:
        """Append an image and its label. Calls must come in ascending order of `index`."""
        if self._file is None or self._file.tell() + len(content) > self._shard_bytes:
            self.close_shard()
            self.shards.append(f"{len(self.shards):06}.tar")
            self._file = open(self._folder / self.shards[-1], "wb")  # noqa: SIM115
        offset = self._file.tell() + TAR_HEADER
        stamp = _append(self._file, f"{index:09}.{extension}", content)
        self._members[index] = (len(self.shards) - 1, offset, len(content), stamp)
        # These are for other programs. sslrun reads the index.
        label = self._source.labels[index]
        if label != NO_LABEL:
            _append(self._file, f"{index:09}.cls", str(self._numbers[label]).encode())
        elif self._source.label_sets is not None:
            numbers = self._numbers[self._source.label_sets[index]].tolist()
            _append(self._file, f"{index:09}.json", json.dumps({"label": numbers}).encode())

    def close_shard(self) -> None:
        if self._file is not None:
            with self._file as file:
                self._file = None
                file.write(bytes(2 * TAR_HEADER))
            flush_to_disk(self._folder / self.shards[-1])

    def finish(self) -> None:
        self.close_shard()
        source = self._source
        kept = np.flatnonzero(self._members["offset"])
        names = Names.of(source.name(int(index)) for index in kept)
        index = Index.of(names, labels_of(source, kept))
        index.shards = self.shards
        index.members = self._members[kept]
        write_atomically(self._folder / INDEX_FILE, index.to_bytes())


def _append(file: BinaryIO, name: str, content: bytes) -> int:
    """Write one member of a tar file, and return its header's stamp. A TarFile would keep an object for each."""
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    header = entry.tobuf(tarfile.USTAR_FORMAT)
    file.writelines((header, content, bytes(-len(content) % TAR_HEADER)))
    return header_stamp(header)
