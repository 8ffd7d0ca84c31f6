"""Reads the bytes of an image file, from memory or piece by piece from a disk."""

import errno
import io
import os
import time
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from sslrun.data.images.signatures import START_BYTES, format_of

LARGE_FILE = 2**22
"""A file above this size stays on the disk if its format lets a crop read only part of it."""
_VERY_LARGE_FILE = 2**26
"""A file above this size stays on the disk until its header has been judged."""

_RETRY_PAUSES_S = (0.1, 1, 5)
_LASTING_ERRORS = (
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EACCES,
    errno.EPERM,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.EMFILE,
)

_Result = TypeVar("_Result")


class InMemory:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self.size = len(content)

    def read(self, start: int, count: int) -> bytes:
        """Return `count` bytes from `start`, or fewer at the end of the file."""
        return self._content[start : start + count]

    def open(self) -> BinaryIO:
        return io.BytesIO(self._content)


class OnDisk:
    """This is a file, or a part of one such as a member of a tar file. It holds no descriptor between reads."""

    def __init__(self, path: str, offset: int, size: int) -> None:
        self._path = path
        self._offset = offset
        self.size = size

    def read(self, start: int, count: int) -> bytes:
        """Return `count` bytes from `start`, or fewer at the end of the file."""
        return retried(lambda: self._read(start, count))

    def _read(self, start: int, count: int) -> bytes:
        with open(self._path, "rb") as file:
            file.seek(self._offset + start)
            return file.read(max(0, min(count, self.size - start)))

    def open(self) -> BinaryIO:
        return io.BufferedReader(_Stream(self), 2**16)


Stored = InMemory | OnDisk


class _Stream(io.RawIOBase):
    def __init__(self, stored: OnDisk) -> None:
        self._stored = stored
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._stored.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._stored.size)

    def _take(self, count: int) -> bytes:
        data = self._stored.read(self._position, count)
        self._position += len(data)
        return data


def stored_file(path: str) -> Stored:
    """Return a small file's bytes, or a large one's place."""
    # Opening a pipe would wait for ever.
    with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        size = os.fstat(file.fileno()).st_size
        if size > LARGE_FILE:
            return large_file(path, 0, size)
        return InMemory(file.readall() or b"")


def large_file(path: str, offset: int, size: int) -> Stored:
    on_disk = OnDisk(path, offset, size)
    if size > _VERY_LARGE_FILE or format_of(on_disk.read(0, START_BYTES)) in ("TIFF", "NPY", "DICOM"):
        return on_disk
    return InMemory(whole(on_disk))


def whole(stored: Stored) -> bytes:
    return stored.read(0, stored.size)


def retried(read: Callable[[], _Result]) -> _Result:
    """Call `read` again after a passing error of the file system, since a replaced image would change the run."""
    for pause in _RETRY_PAUSES_S:
        try:
            return read()
        except OSError as error:
            if error.errno is None or error.errno in _LASTING_ERRORS:
                raise
            time.sleep(pause)
    return read()
