"""Finds the images in zip archives, and refuses archives whose images cannot or should not be unpacked."""

import contextlib
import functools
import os
import posixpath
import struct
from collections import Counter
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from sslrun.data.images.signatures import START_BYTES
from sslrun.data.index import paths
from sslrun.data.index.exclusion import Exclusion
from sslrun.data.index.place import Place
from sslrun.data.index.sieve import Sieve
from sslrun.data.sources.zip.directory import Entry, entries
from sslrun.data.sources.zip.source import DEFLATED, MEMBER, STORED, unpack
from sslrun.errors import UserError

LARGEST_DEFLATED = 2**29
"""A compressed image is unpacked whole, in the memory of each worker that reads it."""
MOST_GROWTH = 200
"""Images that unpack to more than `LARGEST_DEFLATED` together may be at most so many times their archive's size."""

_MEMBER_RECORD = struct.Struct("<IQQQIB")
"""This has the layout of `MEMBER`."""
_METHOD_NAMES = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "Zstandard", 95: "xz", 98: "PPMd"}
_ENOUGH_FOR_A_START = 2**14
_UNPACK = "Unpack it and use data=folder."


class ZipContents:
    """Collects the images of one archive after another, in the order of their directories."""

    def __init__(self, place: Place, sieve: Sieve) -> None:
        self._key = place.key
        self._encoding = place.config.encoding
        self._sieve = sieve
        self._exclusion = Exclusion(place.config.exclude)
        self._records = bytearray()
        self._links = 0
        self.names: list[str] = []
        """Each image's name is its path inside its archive."""
        self.others: Counter[str] = Counter()
        """This counts the files that are no images, by their extension."""
        self.folders_with_text: set[str] = set()
        """These folders hold a .txt file. Each ends in a slash."""

    @property
    def members(self) -> np.ndarray:
        return np.frombuffer(self._records, MEMBER)

    def add(self, path: str, number: int) -> None:
        where = f"{self._key}: {path!r}"
        stored = 0
        unpacked = 0
        with open(path, "rb") as file:
            try:
                for name, entry in self._images(file):
                    _require_readable(entry, where)
                    self.names.append(name)
                    self._records += _MEMBER_RECORD.pack(
                        number, entry.offset, entry.stored, entry.size, entry.checksum, entry.method
                    )
                    stored += entry.stored
                    unpacked += entry.size
            except ValueError as error:
                raise UserError(f"{where} cannot be read: {error}.\nCopy it again, or leave it out.") from None
            _require_no_bomb(stored, unpacked, os.fstat(file.fileno()).st_size, where)

    def warnings(self) -> list[str]:
        found = self._sieve.warnings(self._key)
        if self._links:
            found.append(f"{self._key}: passed over {self._links:,} symbolic links inside the archives.")
        return found

    def _images(self, file: BinaryIO) -> Iterator[tuple[str, Entry]]:
        for entry in entries(file, self._encoding):
            # Some programs on Windows write backslashes.
            name = entry.name.partition("\0")[0].replace("\\", "/")
            if not name or name.endswith("/"):
                continue
            name = paths.for_the_system(posixpath.normpath(f"/{name}").lstrip("/"))
            if any(map(paths.is_hidden, name.split("/"))) or self._exclusion.matches(name):
                continue
            if entry.is_link:
                self._links += 1
            elif self._sieve.admits(name, functools.partial(_start_of, file, entry)):
                yield name, entry
            else:
                extension = posixpath.splitext(name)[1].lower()
                self.others[extension] += 1
                if extension == ".txt":
                    self.folders_with_text.add(f"{posixpath.dirname(name)}/")


def _start_of(file: BinaryIO, entry: Entry) -> bytes:
    def read(offset: int, count: int) -> bytes:
        return os.pread(file.fileno(), count, offset)

    if entry.method in (STORED, DEFLATED) and not entry.is_encrypted:
        with contextlib.suppress(ValueError):
            return unpack(read, entry.offset, min(entry.stored, _ENOUGH_FOR_A_START), entry.method, START_BYTES)
    return b""


def _require_readable(entry: Entry, where: str) -> None:
    if entry.is_encrypted:
        raise UserError(f"{where} needs a password for {entry.name!r}.\n{_UNPACK}")
    if entry.method not in (STORED, DEFLATED):
        method = _METHOD_NAMES.get(entry.method, f"method {entry.method}")
        raise UserError(f"{where} compresses {entry.name!r} with {method}, and sslrun reads only Deflate.\n{_UNPACK}")
    if entry.method == DEFLATED and max(entry.size, entry.stored) > LARGEST_DEFLATED:
        raise UserError(
            f"{where} would unpack {entry.name!r} to {entry.size >> 20:,} MiB, and the limit for a compressed image is "
            f"{LARGEST_DEFLATED >> 20} MiB.\nIf you trust it, unpack it and use data=folder."
        )


def _require_no_bomb(stored: int, unpacked: int, archive_bytes: int, where: str) -> None:
    if stored > archive_bytes:
        raise UserError(f"{where} has members that share their bytes, as a zip bomb does.\nGet another copy.")
    if unpacked > max(LARGEST_DEFLATED, MOST_GROWTH * archive_bytes):
        raise UserError(
            f"{where} would unpack to {unpacked >> 20:,} MiB, {unpacked // archive_bytes:,} times its size, and the "
            f"limit is {MOST_GROWTH} times.\nIf you trust it, unpack it and use data=folder."
        )
