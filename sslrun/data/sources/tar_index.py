"""Finds the images and labels in one tar file."""

import contextlib
import functools
import json
import os
import posixpath
import re
import tarfile
from collections.abc import Iterator
from typing import BinaryIO

from sslrun.data.images.signatures import START_BYTES
from sslrun.data.index import paths
from sslrun.data.index.exclusion import Exclusion
from sslrun.data.index.indexed_source import TAR_HEADER, header_stamp
from sslrun.data.index.sieve import Sieve
from sslrun.errors import UserError, brief

_LARGEST_MEMBER = 2**31 - 2**16
"""One read can return at most this many bytes."""
_LARGEST_LABEL_FILE = 2**20
_DAMAGE = (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError, MemoryError)
"""tarfile raises all of these for headers with senseless numbers or names."""


class TarContents:
    def __init__(self, path: str, key: str, sieve: Sieve, exclusion: Exclusion) -> None:
        self._exclusion = exclusion
        self._key = key
        self.images: list[tuple[str, tuple[int, int, int]]] = []
        """Each entry is an image's name with its offset, size and stamp."""
        self._labels: dict[str, str] = {}
        self._broken_links = False
        with open(path, "rb") as file:
            try:
                with tarfile.open(fileobj=file, mode="r:") as tar:
                    self._scan(tar, file, sieve)
                    _require_end(file, tar.offset)
            except _DAMAGE as error:
                file.seek(0)
                if re.match(rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|PK\x03", file.read(5)):
                    raise UserError(
                        f"{key}: {path!r} is compressed, so it cannot be read at random.\n"
                        "Decompress it to a plain .tar, or unpack it and use data=folder."
                    ) from None
                raise UserError(
                    f"{key}: {path!r} is not a whole tar file: {brief(error)}.\nCopy it again, or leave it out."
                ) from None

    def _scan(self, tar: tarfile.TarFile, file: BinaryIO, sieve: Sieve) -> None:
        entries = [(posixpath.normpath(entry.name).lstrip("/"), entry) for entry in _entries(tar)]
        # An appended file replaces an earlier one of its name.
        files = {name: entry for name, entry in entries if not entry.isdir()}
        for name, entry in files.items():
            if any(paths.is_hidden(part) and part != ".." for part in name.split("/")):
                continue
            is_label_file = name.lower().endswith((".cls", ".json"))
            if not is_label_file and self._exclusion.matches(name):
                continue
            if entry.islnk() or entry.issym():
                start = posixpath.dirname(name) if entry.issym() else ""
                entry = files.get(posixpath.normpath(posixpath.join(start, entry.linkname)), entry)
            if not entry.isreg() or entry.issparse() or entry.size > _LARGEST_MEMBER:
                self._broken_links |= paths.named_as_image(name)
            elif is_label_file and entry.size <= _LARGEST_LABEL_FILE:
                self._read_label(name, os.pread(file.fileno(), entry.size, entry.offset_data))
            elif sieve.admits(name, functools.partial(_start_of, file, entry)):
                header = os.pread(file.fileno(), TAR_HEADER, entry.offset_data - TAR_HEADER)
                self.images.append((name, (entry.offset_data, entry.size, header_stamp(header))))

    def _read_label(self, name: str, content: bytes) -> None:
        stem, _, extension = name.rpartition(".")
        if extension.lower() == "cls":
            self._labels[stem] = content.decode("utf-8-sig", "replace")
        elif b'"label"' in content:
            with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
                label = json.loads(content)["label"]
                if isinstance(label, int | str):
                    self._labels.setdefault(stem, str(label))
                elif isinstance(label, list):
                    self._labels.setdefault(stem, json.dumps(label))

    def label(self, name: str) -> str:
        return self._labels.get(name.rpartition(".")[0]) or self._labels.get(_sample(name), "")

    def warnings(self) -> Iterator[str]:
        # Numbered names such as 7.0.jpg and 7.1.jpg show to be one sample only by their label. `layout` finds others.
        samples = (_sample(name) for name, _ in self.images if re.search(r"\.[^/]*\d[^/]*\.[^/.]+$", name[-255:]))
        labelled = [sample for sample in samples if sample in self._labels]
        if len(set(labelled)) < len(labelled):
            yield f"{self._key}: some samples have several images, such as a mask. Each counts as an image."
        if self._broken_links:
            yield f"{self._key}: passed over images that are sparse, over 2 GB, or links to outside their tar file."


def _entries(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    previous = -1
    for entry in tar:
        # A negative size would send tarfile back to an earlier header, for ever.
        if entry.size < 0 or entry.offset <= previous or "\0" in entry.name:
            raise tarfile.ReadError(f"the header at byte {entry.offset:,} is damaged")
        previous = entry.offset
        yield entry


def _start_of(file: BinaryIO, entry: tarfile.TarInfo) -> bytes:
    return os.pread(file.fileno(), min(entry.size, START_BYTES), entry.offset_data)


def _sample(name: str) -> str:
    """Return WebDataset's key, which is the path up to the first dot of the file's name."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _require_end(file: BinaryIO, offset: int) -> None:
    """Raise unless only zeros follow. tarfile stops in silence at a damaged header, or a cut between two files."""
    file.seek(offset)
    block = file.read(TAR_HEADER)
    if len(block) < TAR_HEADER:
        raise tarfile.ReadError("it is cut short")
    while block:
        if block.strip(b"\0"):
            raise tarfile.ReadError(f"it is damaged, or joined to another, after byte {offset:,}")
        block = file.read(2**20)
