"""Where files can be written, and writes that survive a crash."""

import contextlib
import errno
import glob
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from sslrun.errors import UserError
from sslrun.runtime.locks import NoLocks, Taken, open_locked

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
    partial, descriptor = _open_partial(path)
    try:
        os.ftruncate(descriptor, 0)
        with open(descriptor, "wb", closefd=False) as file:
            yield file
        if flush:
            flush_to_disk(partial)
        partial.replace(path)
    except BaseException as error:
        # A signal may have come after the renaming, when the name is free for the next writer.
        with contextlib.suppress(OSError):
            if os.path.samestat(partial.stat(), os.fstat(descriptor)):
                partial.unlink()
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = str(path)
        raise
    finally:
        os.close(descriptor)


def partial_of(path: Path) -> Path:
    """Return where the new content of a file is prepared, and where a killed writer leaves it."""
    return path.with_name(f".{path.name}.new")


def _open_partial(path: Path) -> tuple[Path, int]:
    """Return the file in which the new content is prepared, and its descriptor.

    It has a fixed name, so the next write uses up what a killed one has left. Only a writer that cannot have that
    file to itself takes another.
    """
    partial = partial_of(path)
    try:
        return partial, open_locked(partial, patience_s=0)
    except NoLocks:
        partial.unlink(missing_ok=True)
    except (Taken, PermissionError):
        pass
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    return partial, os.open(partial, os.O_WRONLY | os.O_CREAT, 0o666)


def remove_partials(path: Path) -> None:
    """Remove what killed writers of this file have left. The caller knows that no other process is writing it."""
    for partial in list(path.parent.glob(f".{glob.escape(path.name)}.*")):
        if re.fullmatch(r"\.(new|\d+)", partial.suffix):
            with contextlib.suppress(OSError):
                partial.unlink()


def write_atomically(path: Path, content: str | bytes, flush: bool = True) -> None:
    if isinstance(content, str):
        content = content.encode()
    with open_atomically(path, flush) as file:
        file.write(content)
