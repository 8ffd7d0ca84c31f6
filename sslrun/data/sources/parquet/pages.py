"""Lists the pages of one column of a row group. pyarrow reads values, but does not tell where they lie.

Each page starts with a `PageHeader` of the format's parquet.thrift, in Thrift's compact protocol.
"""

import os
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

LARGEST_PAGE = 2**30

_DATA_PAGE = 0
_DICTIONARY_PAGE = 2
_DATA_PAGE_V2 = 3
_DICTIONARY_ENCODINGS = (2, 8)

_TRUE = 1
_FALSE = 2
_INTEGERS = (4, 5, 6)
_BINARY = 8
_STRUCT = 12
_DEEPEST_STRUCT = 8
_MOST_FIELDS = 64


class Page(NamedTuple):
    """This says where a page's values lie in the file."""

    offset: int
    stored: int
    unpacked: int
    is_compressed: bool
    is_dictionary: bool


def pages_with_values(file: BinaryIO, start: int, length: int) -> Iterator[Page]:
    """Yield the pages in these bytes of a file, but not those that only refer to the dictionary.

    Raise ValueError if they are damaged, or if one exceeds `LARGEST_PAGE`.
    """
    end = start + length
    if not 0 <= start <= end <= file.seek(0, os.SEEK_END):
        raise ValueError("a column lies outside the file")
    while start < end:
        file.seek(start)
        header = _struct(file)
        offset = file.tell()
        kind, unpacked, stored = (_count(header, number) for number in (1, 2, 3))
        start = offset + stored
        if start > end:
            raise ValueError("a page runs past the end of its column")
        if max(stored, unpacked) > LARGEST_PAGE:
            raise ValueError(f"a page has {unpacked >> 20:,} MiB, and the limit is {LARGEST_PAGE >> 20:,} MiB")
        if kind == _DICTIONARY_PAGE:
            yield Page(offset, stored, unpacked, is_compressed=True, is_dictionary=True)
        elif kind == _DATA_PAGE and _count(header.get(5), 2) not in _DICTIONARY_ENCODINGS:
            yield Page(offset, stored, unpacked, is_compressed=True, is_dictionary=False)
        elif kind == _DATA_PAGE_V2 and _count(header.get(8), 4) not in _DICTIONARY_ENCODINGS:
            # Its definition and repetition levels come first, and are never compressed.
            levels = _count(header[8], 5) + _count(header[8], 6)
            if levels > min(stored, unpacked):
                raise ValueError("a page's header is damaged")
            is_compressed = bool(header[8].get(7, True))
            yield Page(offset + levels, stored - levels, unpacked - levels, is_compressed, is_dictionary=False)


def _count(fields: Any, number: int) -> int:
    """Return a struct's field that must be a whole number from 0."""
    value = fields.get(number) if isinstance(fields, dict) else None
    if not isinstance(value, int) or value < 0:
        raise ValueError("a page's header is damaged")
    return value


def _struct(file: BinaryIO, depth: int = 0) -> dict[int, Any]:
    """Return a struct's fields by their numbers. Strings, which hold only statistics here, are passed over."""
    fields: dict[int, Any] = {}
    number = 0
    for _ in range(_MOST_FIELDS):
        step, kind = divmod(_byte(file), 16)
        if not kind:
            return fields
        number = number + step if step else _signed(file)
        if kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        elif kind in _INTEGERS:
            fields[number] = _signed(file)
        elif kind == _BINARY:
            file.seek(min(_unsigned(file), LARGEST_PAGE), os.SEEK_CUR)
        elif kind == _STRUCT and depth < _DEEPEST_STRUCT:
            fields[number] = _struct(file, depth + 1)
        else:
            break
    raise ValueError("a page's header is damaged")


def _signed(file: BinaryIO) -> int:
    half, is_negative = divmod(_unsigned(file), 2)
    return -half - 1 if is_negative else half


def _unsigned(file: BinaryIO) -> int:
    """Read seven bits from each byte, the lowest first, until a byte lacks its top bit."""
    value = 0
    for shift in range(0, 70, 7):
        continues, bits = divmod(_byte(file), 128)
        value |= bits << shift
        if not continues:
            return value
    raise ValueError("a page's header is damaged")


def _byte(file: BinaryIO) -> int:
    byte = file.read(1)
    if not byte:
        raise ValueError("it ends within a page's header")
    return byte[0]
