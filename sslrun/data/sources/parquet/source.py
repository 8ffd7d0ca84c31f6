"""Serves the images of indexed Parquet files."""

import os
import zlib

from sslrun.data.images.decode import EncodedImage, blaming_the_file
from sslrun.data.index.index import Index
from sslrun.data.index.indexed_source import ArchiveSource
from sslrun.data.sources.parquet.library import pyarrow
from sslrun.data.sources.parquet.spans import unpack


class ParquetSource(ArchiveSource):
    """An image is one read of its span, however large its row group is."""

    def __init__(self, root: str, index: Index) -> None:
        super().__init__(root, index, names_root=root)
        pyarrow()  # The index may come from a cache, and a worker would blame the images for a missing library.
        self.checksums = index.members["checksum"]
        self._latest = _LatestSpan()

    def open(self, index: int) -> EncodedImage:
        return EncodedImage(self.content(index))

    def content(self, index: int) -> bytes:
        shard, size, checksum, codec, offset, stored, unpacked, start = self._members[index].item()
        place = (shard, offset, stored)
        latest_place, span = self._latest.entry
        with blaming_the_file():
            if place != latest_place:
                span = unpack(codec, self._bytes_at(shard, offset, stored), unpacked)
            content = span[start : start + size]
            if len(content) != size or zlib.crc32(content) != checksum:
                self._latest = _LatestSpan()
                raise ValueError(f"{os.path.basename(self._shards[shard])} has changed since it was indexed")
        self._latest.entry = (place, span)
        return content


class _LatestSpan:
    """Keeps one span, so that reading the images in order unpacks each page only once."""

    def __init__(self) -> None:
        self.entry: tuple[tuple[int, ...], bytes] = ((), b"")

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # A spawned process does without it.
