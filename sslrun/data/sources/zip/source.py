"""Serves the images of indexed zip archives."""

import os
import struct
import zlib
from collections.abc import Callable

import numpy as np

from sslrun.data.images.decode import EncodedImage, blaming_the_file
from sslrun.data.images.stored import LARGE_FILE, large_file
from sslrun.data.index.index import Index
from sslrun.data.index.indexed_source import ArchiveSource

STORED = 0
DEFLATED = 8

MEMBER = np.dtype(
    [("shard", "<u4"), ("offset", "<u8"), ("stored", "<u8"), ("size", "<u8"), ("checksum", "<u4"), ("method", "u1")]
)
"""A member has the fields of its entry in an archive's directory."""

Reader = Callable[[int, int], bytes]
"""A reader gives bytes of an archive, from an offset and up to a count."""

_LOCAL_HEADER = struct.Struct("<4s 22x H H")
_USUAL_HEADER_BYTES = 512
"""Reading so many bytes more than a member's own mostly takes in its header, whose length only the header tells."""


class ZipSource(ArchiveSource):
    """An image is mostly one read, and is checked against the archive's checksum."""

    def __init__(self, root: str, index: Index) -> None:
        super().__init__(root, index, names_root=root)
        self.checksums = index.members["checksum"]

    def open(self, index: int) -> EncodedImage:
        shard, offset, stored, *_ = self._members[index].item()
        if not self._stays_on_disk(index):
            return EncodedImage(self.content(index))
        with blaming_the_file():
            start = offset + _header_bytes(self._bytes_at(shard, offset, _LOCAL_HEADER.size))
            return EncodedImage(large_file(self._shards[shard], start, stored))

    def content(self, index: int) -> bytes:
        if self._stays_on_disk(index):
            return self.open(index).identity()
        shard, offset, stored, size, checksum, method = self._members[index].item()
        with blaming_the_file():
            # One byte more than is declared shows a bomb, without unpacking it.
            content = unpack(lambda *part: self._bytes_at(shard, *part), offset, stored, method, most=size + 1)
            if len(content) != size or zlib.crc32(content) != checksum:
                archive = os.path.basename(self._shards[shard])
                raise ValueError(f"its checksum is wrong, so {archive} is damaged or has changed since it was indexed")
        return content

    def _stays_on_disk(self, index: int) -> bool:
        """A large scene that is not compressed is read in parts, as a loose file would be."""
        return bool(self.sizes[index] > LARGE_FILE and self._members["method"][index] == STORED)


def unpack(read: Reader, offset: int, stored: int, method: int, most: int) -> bytes:
    """Return at most `most` bytes from the start of the member at `offset`, or raise ValueError."""
    record = read(offset, stored + _USUAL_HEADER_BYTES)
    start = _header_bytes(record)
    content = record[start : start + stored]
    if len(content) < stored:
        content = read(offset + start, stored)
    if method == STORED:
        return content[:most]
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, most)
    except zlib.error as error:
        raise ValueError(f"it is damaged in its archive ({error})") from None


def _header_bytes(record: bytes) -> int:
    if len(record) < _LOCAL_HEADER.size or not record.startswith(b"PK\3\4"):
        raise ValueError("its archive is damaged, or has changed since it was indexed")
    _, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(record)
    return _LOCAL_HEADER.size + name_bytes + extra_bytes
