"""Lists unreadable images in skipped.tsv, and enforces the limit on them."""

import contextlib
import csv
import errno
import io
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from sslrun.data.loading.loader import Loader
from sslrun.data.source import Source
from sslrun.errors import UserError
from sslrun.runtime import comm
from sslrun.runtime.atomic_files import write_atomically

log = logging.getLogger(__name__)

_WARNINGS = 5
_HEADER = ("path", "reason")
_SYSTEM_ERRORS = frozenset(map(os.strerror, errno.errorcode))


def too_many_unreadable(source: Source, unreadable: dict[int, str], max_fraction: float) -> UserError | None:
    if len(unreadable) <= max_fraction * len(source):
        return None
    examples = "".join(f"\n  {source.name(index)!r}: {unreadable[index]}" for index in sorted(unreadable)[:3])
    cure = "Repair or remove them, or raise the limit."
    if all(map(is_of_the_file_system, unreadable.values())):
        cure += " If their storage is away, run the same command when it is back."
    return UserError(
        f"At least {len(unreadable)} of {len(source)} images are unreadable, more than "
        f"data.max_bad_fraction={max_fraction} allows:{examples}\n{cure}"
    )


def is_of_the_file_system(reason: str) -> bool:
    """Return whether the reason is an error of the system, in its own words or as a user's Dataset has raised it."""
    return reason in _SYSTEM_ERRORS or reason.startswith("[Errno ")


def list_skipped(path: Path, name: str, reason: str) -> None:
    with open(path, "a", newline="", encoding="utf-8", errors="surrogateescape") as file:
        if file.tell() == 0:
            file.write(_line(*_HEADER))
        file.write(_line(name, reason))


def _line(name: str, reason: str) -> str:
    text = io.StringIO()
    # A lone carriage return would otherwise go unquoted.
    quoting: Literal[0, 1] = csv.QUOTE_ALL if "\r" in name + reason else csv.QUOTE_MINIMAL
    csv.writer(text, "excel-tab", lineterminator="\n", quoting=quoting).writerow((name, reason))
    return text.getvalue()


def _read_listed(path: Path) -> list[list[str]]:
    """Return the name and the reason of each listed image, up to any damage in the file."""
    rows = []
    with (
        contextlib.suppress(FileNotFoundError, csv.Error),
        open(path, newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        reader = csv.reader(file, "excel-tab", strict=True)
        if next(reader, None) == list(_HEADER):
            for row in reader:
                if len(row) == 2:
                    rows.append(row)
    return rows


def keep_listed(path: Path, count: int | None = None) -> list[str]:
    """Write the file anew with its first `count` whole rows, or with all, and return their images' names."""
    rows = _read_listed(path)[:count]
    if rows:
        text = "".join(_line(*row) for row in [_HEADER, *rows])
        write_atomically(path, text.encode(errors="surrogateescape"))
    else:
        path.unlink(missing_ok=True)
    return [name for name, _ in rows]


class Skip(NamedTuple):
    """An unreadable image that an invocation meets for the first time."""

    source: int
    """This is the place of its loader among those of `SkippedImages`."""
    image: int
    is_missing: bool
    """The file system gave an error in place of the file, as it does during an outage."""
    mask: str = ""
    """If the image was read with a mask, this is its path, and either file may be the unreadable one."""


class SkippedImages:
    """Collects the unreadable images of all ranks.

    Only those that this invocation meets count toward the limit, so repairing files is a cure.
    """

    def __init__(self, path: Path, loaders: list[Loader], max_fraction: float) -> None:
        self._path = path
        self._max_fraction = max_fraction
        self._met: dict[Loader, dict[int, str]] = {loader: {} for loader in loaders}
        self.listed: set[str] = set()
        if comm.rank() == 0:
            self.listed = set(keep_listed(path))

    @property
    def pending(self) -> bool:
        """Return whether this rank has met an unreadable image since the last `collect`."""
        return any(loader.skipped for loader in self._met)

    def collect(self, note: Callable[[list[Skip]], None]) -> UserError | None:
        """List the images that all ranks have met, and past the limit return the error to end the run with.

        All ranks call this together. `note` gets the new images of each loader before they are listed.
        """
        error = None
        for place, (loader, met) in enumerate(self._met.items()):
            gathered = comm.gather_items(list(loader.skipped.items()))
            loader.skipped.clear()
            new = {index: reason for index, reason in gathered if index not in met}
            note([Skip(place, index, is_of_the_file_system(reason)) for index, reason in new.items()])
            met.update(new)
            for index, reason in new.items():
                self._list(loader.source.name(index), reason)
            error = error or too_many_unreadable(loader.source, met, self._max_fraction)
        return error

    def _list(self, name: str, reason: str) -> None:
        if comm.rank() or name in self.listed:
            return
        self.listed.add(name)
        list_skipped(self._path, name, reason)
        if len(self.listed) <= _WARNINGS:
            log.warning(f"Skipped {name!r}: {reason}. {self._path.name} lists all such images.")
