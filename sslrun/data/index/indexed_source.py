"""Reads the images that an index lists, from files of their own or from inside archives."""

import os
import resource
import zlib
from collections.abc import Iterator

import numpy as np

from sslrun.data.images.decode import EncodedImage, ImageFile, blaming_the_file
from sslrun.data.images.stored import LARGE_FILE, large_file, retried
from sslrun.data.index.index import Index
from sslrun.data.source import Picture, Source

TAR_HEADER = 512
_OPEN_SHARDS = 256
_SHARE_OF_THE_LIMIT = 8
"""A source takes at most this part of the open-file limit. The rest is for other sources, workers and ranks."""


class FileSource(Source):
    def __init__(self, root: str, index: Index) -> None:
        super().__init__(index.labels, index.classes)
        self.take_labels(index.labelling)
        self.root = root
        self.index = index

    def name(self, index: int) -> str:
        return os.path.join(self.root, self.index.names[index])

    def names(self) -> Iterator[str]:
        """Yield every image's name, faster than `name` gives them one by one."""
        start = os.path.join(self.root, "")
        return (name if name.startswith("/") else start + name for name in self.index.names)

    def open(self, index: int) -> Picture:
        return ImageFile(self.name(index))

    def content(self, index: int) -> bytes:
        return ImageFile(self.name(index)).identity()


class ArchiveSource(FileSource):
    """Each image is read at a known place in a large file. Those stay open, which spares a network's file server."""

    checksums: np.ndarray | None = None
    """This holds the CRC-32 of each image's bytes, where the index has it."""

    def __init__(self, root: str, index: Index, names_root: str) -> None:
        super().__init__(names_root, index)
        self.is_pack = names_root != root
        self.sizes: np.ndarray = index.members["size"]
        self._shards = [os.path.join(root, shard) for shard in index.shards]
        self._members = index.members
        self._descriptors = _Descriptors()

    def piece(self, index: int, start: int, count: int) -> bytes:
        """Return `count` of an image's bytes from `start`, or raise UnreadableImage."""
        return self.content(index)[start : start + count]

    def _bytes_at(self, shard: int, offset: int, size: int) -> bytes:
        return retried(lambda: self._descriptors.read(self._shards[shard], offset, size))


class ShardSource(ArchiveSource):
    """Reads the members of tar files."""

    def piece(self, index: int, start: int, count: int) -> bytes:
        shard, offset, _, _ = self._members[index].item()
        with blaming_the_file():
            return self._bytes_at(shard, offset + start, count)

    def open(self, index: int) -> EncodedImage:
        shard, offset, size, stamp = self._members[index].item()
        if size <= LARGE_FILE:
            return EncodedImage(self._read(shard, offset, size, stamp))
        self._read(shard, offset, 0, stamp)
        with blaming_the_file():
            return EncodedImage(large_file(self._shards[shard], offset, size))

    def content(self, index: int) -> bytes:
        shard, offset, size, stamp = self._members[index].item()
        if size > LARGE_FILE:
            return self.open(index).identity()
        return self._read(shard, offset, size, stamp)

    def _read(self, shard: int, offset: int, size: int, stamp: int) -> bytes:
        """Return the first `size` bytes of a member, if its header still has this stamp."""
        with blaming_the_file():
            entry = self._bytes_at(shard, offset - TAR_HEADER, TAR_HEADER + size)
            if len(entry) < TAR_HEADER + size or header_stamp(entry) != stamp:
                raise ValueError(f"{os.path.basename(self._shards[shard])} has changed since it was indexed")
        return entry[TAR_HEADER:]


def header_stamp(header: bytes) -> int:
    """Return a checksum of a tar header's name and size, which shows whether a shard was written again."""
    return zlib.crc32(header[:100] + header[124:136])


def _most_open_shards() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return _OPEN_SHARDS
    return max(1, min(_OPEN_SHARDS, limit // _SHARE_OF_THE_LIMIT))


class _Descriptors:
    """Keeps shards open. `pread` has no position, so forked workers can share the descriptors."""

    def __init__(self) -> None:
        self._open: dict[str, int] = {}

    def read(self, path: str, offset: int, size: int) -> bytes:
        if path not in self._open:
            if len(self._open) >= _most_open_shards():
                os.close(self._open.popitem()[1])
            self._open[path] = os.open(path, os.O_RDONLY)
        try:
            return os.pread(self._open[path], size, offset)
        except OSError:  # Such as a stale handle, which only opening again cures.
            os.close(self._open.pop(path))
            raise

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # A spawned process opens its own.

    def __del__(self) -> None:
        for descriptor in self._open.values():
            os.close(descriptor)
