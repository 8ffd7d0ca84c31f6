"""The folder that a pack goes to. A pack stays hidden until it is whole, and what a killed one has left gives way."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from sslrun.errors import UserError
from sslrun.runtime.locks import Taken
from sslrun.runtime.scratch import LOCK, owned

_UNFINISHED = ".unfinished"
_MOVING = "moving"
"""This file in the hidden folder says that its entries are being moved out."""
_ENTRIES = ("skipped.tsv", "val", "train")
"""They are moved in this order, since `train` is what makes a folder a pack."""


def require_empty(out: Path) -> None:
    """Refuse a place that holds anything but the remains of a killed pack."""
    if os.path.lexists(out) and not os.path.isdir(out):
        raise UserError(f"out: {str(out)!r} is not a folder.\nChoose a new or empty one.")
    if not os.access(out, os.R_OK):
        return
    entries = sorted(set(os.listdir(out)) - {"lost+found", ".DS_Store", _UNFINISHED, *_moved_out(out)})
    if not entries:
        return
    content = repr(entries[0])
    if (out / "train" / "index.npz").exists():
        content = "a finished pack"
        # A kill in its last moment has left the hidden folder.
        with contextlib.suppress(OSError):
            (out / _UNFINISHED / LOCK).unlink(missing_ok=True)
            (out / _UNFINISHED).rmdir()
    raise UserError(f"out: {str(out)!r} is not empty: it holds {content}.\nChoose a new or empty folder.")


@contextlib.contextmanager
def unfinished_pack(out: Path) -> Iterator[Path]:
    """Yield the hidden folder to write to, and move its entries into `out` if the block succeeds."""
    unfinished = out / _UNFINISHED
    with contextlib.ExitStack() as stack:
        if not out.exists():
            stack.callback(_remove_if_empty, out)
        try:
            unfinished.mkdir(parents=True, exist_ok=True)
            stack.enter_context(owned(unfinished))
        except Taken:
            raise UserError(f"Another pack is being written to out={str(out)!r}.\nChoose another folder.") from None
        except OSError as error:
            raise UserError(f"out: cannot write to {str(out)!r}: {error.strerror}.") from None
        stack.callback(_take_back, out)
        _take_back(out)
        for name in set(os.listdir(unfinished)) - {LOCK}:
            _remove(unfinished / name)
        require_empty(out)  # Another pack may have finished while the images were listed.
        yield unfinished
        (unfinished / _MOVING).touch()
        for name in _ENTRIES:
            if (unfinished / name).exists():
                (unfinished / name).rename(out / name)
        (unfinished / _MOVING).unlink()


def _moved_out(out: Path) -> list[str]:
    """Return the entries of `out` that a pack has moved there without getting to its end."""
    if not (out / _UNFINISHED / _MOVING).exists():
        return []
    return [name for name in _ENTRIES if (out / name).exists() and not (out / _UNFINISHED / name).exists()]


def _take_back(out: Path) -> None:
    for name in reversed(_moved_out(out)):
        (out / name).rename(out / _UNFINISHED / name)
    (out / _UNFINISHED / _MOVING).unlink(missing_ok=True)


def _remove(entry: Path) -> None:
    if entry.is_dir():
        shutil.rmtree(entry)
    else:
        entry.unlink()


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
