"""Folders for work in progress. Their owner removes them, or after a kill the next command that makes one."""

import contextlib
import glob
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sslrun.runtime.locks import NoLocks, Taken, open_locked

LOCK = ".lock"
"""The owner of a folder holds the lock on this file in it."""


@contextlib.contextmanager
def temporary_folder(parent: Path | None = None, name: str = "sslrun") -> Iterator[Path]:
    """Yield a new folder for this machine's work, by default among the system's temporary files."""
    # Where nodes share that place, they may not see each other's locks.
    with scratch_folder(parent or Path(tempfile.gettempdir()), f"{name}-on-{socket.gethostname()}-") as folder:
        yield folder


@contextlib.contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a new and empty folder below `parent`. Abandoned folders with the same prefix are removed first."""
    remove_abandoned(parent, prefix)
    with contextlib.ExitStack() as stack:
        folder = None
        while folder is None:
            # Until it is locked, another command may take it for abandoned.
            with contextlib.suppress(Taken, _Removed):
                folder = stack.enter_context(owned(Path(tempfile.mkdtemp(prefix=prefix, dir=parent))))
        (folder / "files").mkdir()
        yield folder / "files"


def remove_abandoned(parent: Path, prefix: str) -> None:
    """Remove this user's scratch folders whose owner has died. Without locks, nothing tells which those are."""
    for folder in list(parent.glob(f"{glob.escape(prefix)}*")):
        with contextlib.suppress(OSError, Taken, NoLocks):
            if _is_own_scratch_folder(folder):
                _remove(folder, open_locked(folder / LOCK, patience_s=0))


def _is_own_scratch_folder(folder: Path) -> bool:
    if folder.is_symlink() or folder.stat().st_uid != os.getuid():
        return False
    return set(os.listdir(folder)) <= {LOCK, "files"}


class _Removed(FileNotFoundError):
    """The folder has gone before it could be locked."""


@contextlib.contextmanager
def owned(folder: Path) -> Iterator[Path]:
    """Lock a folder for the block, or raise `Taken`. Remove it with all its content at the end."""
    try:
        descriptor = open_locked(folder / LOCK)
    except NoLocks:
        descriptor = os.open(folder / LOCK, os.O_WRONLY)
    except FileNotFoundError as error:
        raise _Removed(*error.args) from None
    except OSError:
        with contextlib.suppress(OSError):
            folder.rmdir()
        raise
    try:
        yield folder
    finally:
        _remove(folder, descriptor)


def _remove(folder: Path, descriptor: int) -> None:
    """Remove a folder, and close the descriptor of its lock."""
    try:
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(descriptor)
    with contextlib.suppress(OSError):  # NFS keeps an open file, and with it the folder.
        folder.rmdir()
