"""Locks on files. The kernel frees them when their holder dies, so they tell live work from what a kill has left."""

import fcntl
import os
import time
from pathlib import Path

_PATIENCE_S = 2
"""The children of a killed process share its locks, and take a moment to die."""


class Taken(Exception):
    """A live process holds the lock."""


class NoLocks(Exception):
    """The file system has no locks. The message is its answer."""


def lock(descriptor: int, patience_s: float = _PATIENCE_S) -> None:
    """Lock an open file until it is closed, or raise `Taken` or `NoLocks`."""
    deadline = time.monotonic() + patience_s
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except (BlockingIOError, PermissionError):
            if time.monotonic() >= deadline:
                raise Taken from None
        except OSError as error:
            raise NoLocks(str(error)) from None
        time.sleep(0.1)


def open_locked(path: Path, patience_s: float = _PATIENCE_S) -> int:
    """Return a locked descriptor for writing a file, which is created if need be, or raise `Taken` or `NoLocks`.

    The holder may rename or remove the file before it lets go.
    """
    while True:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            lock(descriptor, patience_s)
            if _still_names(path, descriptor):
                return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _still_names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    except FileNotFoundError:
        return False
