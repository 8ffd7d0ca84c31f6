"""Mends files whose pixels are all there, but which the decoders would refuse for something else."""

import io
import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from PIL import PngImagePlugin

_END_OF_IMAGE = b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")
"""In a scan, 0xff is followed by 0 if it is data, or by the number of a restart."""
_START_OF_SCAN = 0xDA
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_PROGRESSIVE_FRAME = 0xC2

_COMPRESSED_CHUNKS = {b"zTXt": rb"[^\0]*\0.", b"iCCP": rb"[^\0]*\0.", b"iTXt": rb"[^\0]*\0\x01.[^\0]*\0[^\0]*\0"}
"""These chunks of a PNG may hold compressed data, after fields of this pattern."""


def with_end_marker(jpeg: bytes) -> bytes | None:
    """Return a JPEG that has lost its end marker with that marker, or None if it lacks a scan too.

    Whether the last scan is whole is left to the decoder.
    """
    # Zeros would decode as pixels, and so hide that a file of the full length was only partly written.
    data = jpeg.rstrip(b"\0")
    if data.endswith(b"\xff") and data != jpeg:
        data += b"\0"
    if not _has_every_scan(data):
        return None
    return data + _END_OF_IMAGE


def _has_every_scan(jpeg: bytes) -> bool:
    """Return whether the scans give the last bit of all 64 coefficients of each component."""
    lacking: set[tuple[int, int]] | None = None
    is_progressive = False
    for marker, fields in _segments(jpeg):
        if marker in (*_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME):
            is_progressive = marker == _PROGRESSIVE_FRAME
            lacking = {(component, coefficient) for component in fields[6::3] for coefficient in range(64)}
        if marker == _START_OF_SCAN and lacking and len(fields) >= 6:
            first, last, bits = fields[-3:] if is_progressive else (0, 63, 0)
            if bits & 0x0F == 0:
                components = fields[1:-3:2]
                lacking -= {(component, number) for component in components for number in range(first, last + 1)}
    return lacking == set()


def _segments(jpeg: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the marker and the fields of each segment after the start of the image."""
    found = _MARKER.search(jpeg, 2)
    while found:
        start = found.end()
        end = start + int.from_bytes(jpeg[start : start + 2], "big")
        yield found[0][1], jpeg[start + 2 : end]
        found = _MARKER.search(jpeg, end)


def without_huge_metadata(png: BinaryIO) -> BinaryIO:
    """Return a PNG without the texts and profiles that Pillow refuses to unpack, such as Photoshop's long histories."""
    kept = []
    start_of_kept = 0
    for kind, start, length in png_chunks(png):
        if kind in _COMPRESSED_CHUNKS and _unpacks_beyond_the_limit(kind, png.read(length)):
            png.seek(start_of_kept)
            kept.append(png.read(start - 8 - start_of_kept))
            start_of_kept = start + length + 4
    if not kept:
        return png
    png.seek(start_of_kept)
    return io.BytesIO(b"".join([*kept, png.read()]))


def png_chunks(png: BinaryIO) -> Iterator[tuple[bytes, int, int]]:
    """Yield each chunk's kind, and the start and length of its data, at which the file then stands."""
    position = 8
    while True:
        png.seek(position)
        head = png.read(8)
        if len(head) < 8 or not head[4:].isalpha() or head[4:] == b"IEND":
            return
        length = int.from_bytes(head[:4], "big")
        yield head[4:], position + 8, length
        position += length + 12


def _unpacks_beyond_the_limit(kind: bytes, data: bytes) -> bool:
    fields = re.match(_COMPRESSED_CHUNKS[kind], data, re.DOTALL)
    if fields is None:
        return False
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    try:
        return len(zlib.decompressobj().decompress(data[fields.end() :], limit)) >= limit
    except zlib.error:  # Pillow passes over such a chunk.
        return False
