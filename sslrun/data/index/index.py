"""Holds the list of a source's images in a few arrays.

Python objects for millions of images would take gigabytes, and each worker would come to copy them as it changed
their reference counts.
"""

import io
import itertools
import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sslrun.data.source import NO_LABEL, Labelling

FORMAT = 1

MEMBER = np.dtype([("shard", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("stamp", "<u4")])
"""A member says where an image's bytes lie in a tar file. Its stamp is a checksum of its header there."""

_BLOCK = 128


class DamagedIndex(Exception):
    """An index cannot be read. The message gives the reason."""


class Names:
    """Holds file names, compressed in blocks. Neighbours have so much in common that a name takes a few bytes."""

    def __init__(self, blocks: np.ndarray, starts: np.ndarray) -> None:
        self.blocks = blocks
        self.starts = starts
        self._latest: tuple[int, list[bytes]] = (-1, [])

    @classmethod
    def of(cls, names: Iterable[str]) -> "Names":
        names = iter(names)
        blocks = bytearray()
        starts = [0]
        while True:
            block = list(itertools.islice(names, _BLOCK))
            if not block:
                break
            blocks += zlib.compress(os.fsencode("\0".join(block)))
            starts.append(len(blocks))
        return cls(np.frombuffer(blocks, np.uint8), np.array(starts, np.int64))

    def __getitem__(self, index: int) -> str:
        number, position = divmod(index, _BLOCK)
        latest_number, block = self._latest
        if latest_number != number:
            block = self._block(number)
            self._latest = (number, block)
        return os.fsdecode(block[position])

    def __iter__(self) -> Iterator[str]:
        for number in range(len(self.starts) - 1):
            yield from map(os.fsdecode, self._block(number))

    def _block(self, number: int) -> list[bytes]:
        return zlib.decompress(self.blocks[self.starts[number] : self.starts[number + 1]].data).split(b"\0")


@dataclass
class Index:
    names: Names
    """Names are relative to the source's root where they can be, so that the data may move."""
    labels: np.ndarray
    classes: list[str]
    warnings: list[str] = field(default_factory=list)
    shards: list[str] = field(default_factory=list)
    members: np.ndarray = field(default_factory=lambda: np.empty(0, MEMBER))
    label_sets: np.ndarray | None = None
    ignored_labels: np.ndarray | None = None
    label_values: np.ndarray | None = None
    container: str = "tar"
    """The shards, if there are any, are files of this kind: tar, zip or parquet."""

    @classmethod
    def of(cls, names: Names, labelling: Labelling) -> "Index":
        return cls(names, **labelling._asdict())

    @property
    def labelling(self) -> Labelling:
        return Labelling(self.labels, self.classes, self.label_sets, self.ignored_labels, self.label_values)

    def same_images(self, other: "Index") -> bool:
        """Return whether both list the same images with the same labels. Classes without an image do not count."""
        return (
            self.shards == other.shards
            and _same_labels(self, other)
            and np.array_equal(self.members, other.members)
            # Equal names may be compressed differently by another zlib.
            and (np.array_equal(self.names.blocks, other.names.blocks) or all(map(str.__eq__, self.names, other.names)))
        )

    def to_bytes(self) -> bytes:
        header: dict[str, Any] = {
            "format": FORMAT,
            "classes": self.classes,
            "warnings": self.warnings,
            "shards": self.shards,
        }
        if self.container != "tar":
            header["container"] = self.container
        optional: dict[str, Any] = {}
        if self.label_values is not None:
            optional["label_values"] = self.label_values
        for name, matrix in (("label_sets", self.label_sets), ("ignored_labels", self.ignored_labels)):
            if matrix is not None:
                optional[name] = np.packbits(matrix, axis=1)
        file = io.BytesIO()
        np.savez(
            file,
            header=np.frombuffer(json.dumps(header).encode(), np.uint8),
            blocks=self.names.blocks,
            starts=self.names.starts,
            labels=self.labels.astype(np.min_scalar_type(-1 - len(self.classes))),
            members=self.members,
            **optional,
        )
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Index":
        if not is_index(content):
            raise DamagedIndex("it is not an index")
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                header = json.loads(arrays["header"].tobytes())
                if header["format"] != FORMAT:
                    raise DamagedIndex(f"it has format {header['format']}, which needs a newer sslrun")
                names = Names(arrays["blocks"], arrays["starts"])
                labels = arrays["labels"].astype(np.int64)
                index = cls(names, labels, header["classes"], header["warnings"], header["shards"], arrays["members"])
                index.container = header.get("container", "tar")
                index.label_values = arrays.get("label_values")
                index.label_sets = _unpacked(arrays.get("label_sets"), len(index.classes))
                index.ignored_labels = _unpacked(arrays.get("ignored_labels"), len(index.classes))
                return index
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
            raise DamagedIndex(f"it is damaged ({error})") from None


def _unpacked(bits: np.ndarray | None, classes: int) -> np.ndarray | None:
    if bits is None:
        return None
    return np.unpackbits(bits, axis=1, count=classes).view(bool)


def _same_labels(one: Index, other: Index) -> bool:
    if one.label_sets is not None or other.label_sets is not None:
        return one.classes == other.classes and np.array_equal(np.asarray(one.label_sets), np.asarray(other.label_sets))
    positions = {name: position for position, name in enumerate(other.classes)}
    lacking = len(other.classes)
    # The last entry is where NO_LABEL, as index -1, finds itself.
    in_other = np.array([*(positions.get(name, lacking) for name in one.classes), NO_LABEL])
    return np.array_equal(in_other[one.labels], other.labels)


def is_index(content: bytes) -> bool:
    return content.startswith(b"PK\3\4")
