"""Reads the central directory of a zip archive entry by entry, as PKWARE's APPNOTE lays it out.

The module zipfile would hold an object for each entry, which for ImageNet is about a gigabyte.
"""

import contextlib
import os
import stat
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

_END = struct.Struct("<4s H 6x I I 2x")
_END_OF_ZIP64 = struct.Struct("<4s 12x I 20x Q Q")
_LOCATOR_OF_ZIP64 = struct.Struct("<4s 16x")
_ENTRY = struct.Struct("<4s x B 2x H H 4x I I I H H H 4x I I")
_LONGEST_COMMENT = 2**16
_IN_ZIP64 = 2**32 - 1

_ENCRYPTED_FLAG = 1
_UTF8_FLAG = 2**11
_UNIX = 3
_ZIP64_FIELD = 0x0001
_UNICODE_PATH_FIELD = 0x7075


class Entry(NamedTuple):
    name: str
    offset: int
    """The member's own header starts here, and its `stored` bytes follow that."""
    stored: int
    size: int
    checksum: int
    method: int
    is_encrypted: bool
    is_link: bool


def entries(file: BinaryIO, encoding: str | None = None) -> Iterator[Entry]:
    """Yield an archive's entries, or raise ValueError. `encoding` is that of names that are not marked as UTF-8."""
    start, end, shift = _place_of_directory(file)
    file.seek(start)
    position = start
    while position < end:
        fields = _ENTRY.unpack(_exactly(file, _ENTRY.size))
        signature, system, flags, method, checksum, stored, size, *lengths, attributes, offset = fields
        position += _ENTRY.size + sum(lengths)
        if signature != b"PK\1\2" or position > end:
            raise ValueError("its list of members is damaged")
        raw_name, extra, _ = (_exactly(file, length) for length in lengths)
        extras = dict(_extra_fields(extra))
        size, stored, offset = _widened([size, stored, offset], extras.get(_ZIP64_FIELD, b""))
        offset += shift
        if offset + stored > start or size >= 2**63:
            raise ValueError("its list of members is damaged")
        name = _name(raw_name, flags, extras.get(_UNICODE_PATH_FIELD, b""), encoding)
        is_link = system == _UNIX and stat.S_ISLNK(attributes >> 16)
        yield Entry(name, offset, stored, size, checksum, method, bool(flags & _ENCRYPTED_FLAG), is_link)


def _place_of_directory(file: BinaryIO) -> tuple[int, int, int]:
    """Return where the directory starts and ends, and how many bytes, such as a program, precede the archive."""
    file_size = file.seek(0, os.SEEK_END)
    tail_start = file.seek(max(0, file_size - _LONGEST_COMMENT - _END.size))
    tail = file.read()
    found = tail.rfind(b"PK\5\6", 0, max(0, len(tail) - _END.size + 4))
    if found < 0:
        raise ValueError("it is cut short, or no zip archive")
    _, volume, length, start = _END.unpack_from(tail, found)
    end = tail_start + found
    zip64_bytes = _END_OF_ZIP64.size + _LOCATOR_OF_ZIP64.size
    if end >= zip64_bytes:
        file.seek(end - zip64_bytes)
        records = _exactly(file, zip64_bytes)
        if records.startswith(b"PK\6\6") and records.startswith(b"PK\6\7", _END_OF_ZIP64.size):
            _, volume, length, start = _END_OF_ZIP64.unpack_from(records)
            end -= zip64_bytes
    if volume:
        raise ValueError("it is the last of several volumes, which `zip -s 0` joins")
    if start + length > end:
        raise ValueError("its list of members is damaged")
    return end - length, end, end - length - start


def _exactly(file: BinaryIO, count: int) -> bytes:
    content = file.read(count)
    if len(content) < count:
        raise ValueError("it is cut short")
    return content


def _extra_fields(extra: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position + 4 <= len(extra):
        kind, length = struct.unpack_from("<HH", extra, position)
        yield kind, extra[position + 4 : position + 4 + length]
        position += 4 + length


def _widened(numbers: list[int], field: bytes) -> list[int]:
    """Return the numbers, of which those too large for 32 bits are taken in turn from zip64's field."""
    for position, number in enumerate(numbers):
        if number == _IN_ZIP64 and len(field) >= 8:
            numbers[position] = int.from_bytes(field[:8], "little")
            field = field[8:]
    return numbers


def _name(raw: bytes, flags: int, unicode_field: bytes, encoding: str | None) -> str:
    """Return a member's name. The format says cp437 unless a flag is set, but macOS and Linux write UTF-8 anyway."""
    if flags & _UTF8_FLAG:
        return raw.decode(errors="replace")
    # Info-ZIP's field holds a version, the checksum of the name that it stands for, and that name in UTF-8.
    if unicode_field[:5] == struct.pack("<BI", 1, zlib.crc32(raw)):
        return unicode_field[5:].decode(errors="replace")
    if encoding:
        return raw.decode(encoding, errors="replace")
    with contextlib.suppress(UnicodeDecodeError):
        return raw.decode()
    return raw.decode("cp437")
