"""Finds for each image the span of a Parquet file that must be read, and unpacks such a span."""

import contextlib
import enum
import os
import zlib
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from sslrun.data.sources.parquet import snappy_blocks
from sslrun.data.sources.parquet.library import pyarrow
from sslrun.data.sources.parquet.pages import Page, pages_with_values
from sslrun.data.sources.parquet.snappy_blocks import BLOCK

_LENGTH_BYTES = 4
"""In the plain encoding, each value follows its length."""


class Codec(enum.IntEnum):
    """Indexes hold these numbers. The names are pyarrow's, but for the first two."""

    UNCOMPRESSED = 0
    SNAPPY_BLOCKS = 1
    SNAPPY = 2
    GZIP = 3
    BROTLI = 4
    ZSTD = 5
    LZ4_RAW = 6


class Span(NamedTuple):
    """The `stored` bytes at `offset` become `unpacked` bytes, in which an image begins at `start`."""

    codec: int
    offset: int
    stored: int
    unpacked: int
    start: int


MEMBER = np.dtype(
    [
        *(("shard", "<u4"), ("size", "<u4"), ("checksum", "<u4")),
        *(("codec", "u1"), ("offset", "<u8"), ("stored", "<u4"), ("unpacked", "<u4"), ("start", "<u4")),
    ]
)
"""A member has an image's file, the size and CRC-32 of its bytes, and its span."""


def unpack(codec: int, stored: bytes, unpacked: int) -> bytes:
    """Return what a span holds. Damage raises OSError or ValueError, or else gives bytes with a wrong checksum."""
    if codec == Codec.UNCOMPRESSED:
        return stored
    if codec == Codec.SNAPPY_BLOCKS:
        codec = Codec.SNAPPY
        stored = snappy_blocks.as_stream(stored, unpacked)
    return pyarrow().decompress(stored, unpacked, Codec(codec).name.lower(), asbytes=True)


class _OpenPage:
    def __init__(self, file: BinaryIO, page: Page, codec: Codec) -> None:
        self._page = page
        self._codec = codec if page.is_compressed and page.unpacked else Codec.UNCOMPRESSED
        # The dictionary of a column without values is empty, and still takes a few bytes when it is compressed.
        stored = os.pread(file.fileno(), page.stored if page.unpacked else 0, page.offset)
        self.content = unpack(self._codec, stored, page.unpacked)
        self._blocks = self._independent_blocks(stored) if self._codec == Codec.SNAPPY else None

    def span(self, start: int, size: int) -> Span:
        """Return the shortest span that gives these bytes of the content."""
        page = self._page
        if self._codec == Codec.UNCOMPRESSED:
            return Span(self._codec, page.offset + start, size, size, 0)
        if self._blocks is None:
            return Span(self._codec, page.offset, page.stored, page.unpacked, start)
        first = start // BLOCK
        end = (start + size - 1) // BLOCK + 1
        stored = self._blocks[end] - self._blocks[first]
        unpacked = min(end * BLOCK, page.unpacked) - first * BLOCK
        return Span(Codec.SNAPPY_BLOCKS, page.offset + self._blocks[first], stored, unpacked, start - first * BLOCK)

    def _independent_blocks(self, stored: bytes) -> list[int] | None:
        starts = snappy_blocks.block_starts(stored)
        if starts is None or len(starts) - 1 != len(range(0, len(self.content), BLOCK)):
            return None
        with contextlib.suppress(OSError, ValueError):  # A block refers to one before it.
            for number in range(len(starts) - 1):
                size = min(BLOCK, len(self.content) - number * BLOCK)
                unpack(Codec.SNAPPY_BLOCKS, stored[starts[number] : starts[number + 1]], size)
            return starts
        return None


class ColumnChunk:
    """Finds the values that pyarrow has read from one column of a row group, in their order, among its pages.

    It holds one page at a time, and the dictionary. Damage raises ValueError or OSError.
    """

    def __init__(self, file: BinaryIO, metadata: Any) -> None:
        self._file = file
        name = "LZ4_RAW" if metadata.compression == "LZ4" else metadata.compression
        if name not in Codec.__members__:
            raise ValueError(f"its compression ({name}) is not supported")
        self._codec = Codec[name]
        start = metadata.data_page_offset
        if metadata.has_dictionary_page and metadata.dictionary_page_offset:
            start = min(start, metadata.dictionary_page_offset)
        pages = list(pages_with_values(file, start, metadata.total_compressed_size))
        self._dictionary: dict[bytes, Span] = {}
        if pages and pages[0].is_dictionary:
            self._read_dictionary(_OpenPage(file, pages.pop(0), self._codec))
        self._pages = iter(pages)
        self._page: _OpenPage | None = None
        self._position = 0
        mean = metadata.total_uncompressed_size // max(1, metadata.num_values)
        self.bytes_a_row = max([1, mean, *map(len, self._dictionary)])
        """A row takes about this much memory. A value of the dictionary may be repeated in every row."""

    def member(self, shard: int, value: bytes) -> tuple[int, ...]:
        """Return the next value's `MEMBER`."""
        return (shard, len(value), zlib.crc32(value), *self._span(value))

    def _span(self, value: bytes) -> Span:
        if self._dictionary and value in self._dictionary:
            return self._dictionary[value]
        while True:
            if self._page is not None:
                start = self._position + _LENGTH_BYTES
                if not self._page.content.startswith(value, start):
                    start = self._page.content.find(value, self._position)
                if start >= 0:
                    self._position = start + len(value)
                    return self._page.span(start, len(value))
            page = next(self._pages, None)
            if page is None:
                raise ValueError("its images are not stored whole, as happens with the encoding DELTA_BYTE_ARRAY")
            self._page = None  # Or two would be in memory at once.
            self._page = _OpenPage(self._file, page, self._codec)
            self._position = 0

    def _read_dictionary(self, page: _OpenPage) -> None:
        position = 0
        while position < len(page.content):
            start = position + _LENGTH_BYTES
            position = start + int.from_bytes(page.content[position:start], "little")
            if position > len(page.content):
                raise ValueError("a dictionary page is damaged")
            if position > start:
                self._dictionary[page.content[start:position]] = page.span(start, position - start)
