"""Where files can be written, and writes that survive a crash."""

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from sslrun.errors import UserError

_SHARED_FOLDER_PATIENCE_S = 70
"""NFS may remember for a minute that a name was missing."""


def shared_folder_deadline(timeout_s: float) -> float:
    """Return the `time.monotonic()` until which a rank waits to see a file, well within the collectives' timeout."""
    return time.monotonic() + min(_SHARED_FOLDER_PATIENCE_S, timeout_s / 2)


def user_cache_folder(name: str) -> Path:
    """Return sslrun's folder of this name in the user's cache. It need not exist."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "sslrun", name)


def free_bytes(folder: Path) -> int:
    """Return the room on the disk of a folder, which need not exist. A disk that tells no size has enough."""
    usage = shutil.disk_usage(nearest_existing(folder))
    if not usage.total:  # As on some network file systems.
        return 2**63
    return usage.free


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


def require_writable_folder(key: str, folder: Path) -> None:
    """Refuse a folder that cannot be written. It need not exist yet, and is not created."""
    existing = nearest_existing(folder)
    if not (os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK)):
        raise UserError(f"{key}: {str(existing)!r} is not a folder that you can write to.\nChoose another {key}.")


def flush_to_disk(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def open_atomically(path: Path, flush: bool = True) -> Iterator[BinaryIO]:
    """Open a file for writing, so that a reader finds the old content or the new, and never a part.

    Only with `flush` does that hold after a power cut too.
    """
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(partial, "wb") as file:
            yield file
        if flush:
            flush_to_disk(partial)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: str | bytes, flush: bool = True) -> None:
    if isinstance(content, str):
        content = content.encode()
    with open_atomically(path, flush) as file:
        file.write(content)
