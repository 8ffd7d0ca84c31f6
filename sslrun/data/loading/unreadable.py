"""Lists unreadable images in skipped.tsv, and enforces the limit on them."""

import csv
import logging
from pathlib import Path
from typing import Literal

from sslrun.data.loading.loader import Loader
from sslrun.data.source import Source
from sslrun.errors import UserError
from sslrun.runtime import comm

log = logging.getLogger(__name__)

_WARNINGS = 5


def too_many_unreadable(source: Source, unreadable: dict[int, str], max_fraction: float) -> UserError | None:
    if len(unreadable) <= max_fraction * len(source):
        return None
    examples = "".join(f"\n  {source.name(index)!r}: {unreadable[index]}" for index in sorted(unreadable)[:3])
    return UserError(
        f"At least {len(unreadable)} of {len(source)} images are unreadable, more than "
        f"data.max_bad_fraction={max_fraction} allows:{examples}\nRepair or remove them, or raise the limit."
    )


def list_skipped(path: Path, name: str, reason: str) -> None:
    with open(path, "a", newline="", encoding="utf-8", errors="surrogateescape") as file:
        rows = [(name, reason)]
        if file.tell() == 0:
            rows.insert(0, ("path", "reason"))
        # A lone carriage return would otherwise go unquoted.
        quoting: Literal[0, 1] = csv.QUOTE_ALL if "\r" in name + reason else csv.QUOTE_MINIMAL
        csv.writer(file, "excel-tab", lineterminator="\n", quoting=quoting).writerows(rows)


class SkippedImages:
    """Collects the unreadable images of all ranks.

    Only those that this invocation meets count toward the limit, so repairing files is a cure.
    """

    def __init__(self, path: Path, loaders: list[Loader], max_fraction: float) -> None:
        self._path = path
        self._max_fraction = max_fraction
        self._met: dict[Loader, dict[int, str]] = {loader: {} for loader in loaders}
        self.listed: set[str] = set()
        if comm.rank() == 0 and path.exists():
            with open(path, newline="", encoding="utf-8", errors="surrogateescape") as file:
                self.listed = {row[0] for row in list(csv.reader(file, "excel-tab"))[1:] if row}

    @property
    def pending(self) -> bool:
        """Return whether this rank has met an unreadable image since the last `collect`."""
        return any(loader.skipped for loader in self._met)

    def collect(self) -> UserError | None:
        """List the images that all ranks have met, and past the limit return the error to end the run with.

        All ranks call this together.
        """
        error = None
        for loader, met in self._met.items():
            for index, reason in comm.gather_items(list(loader.skipped.items())):
                met[index] = reason
                self._list(loader.source.name(index), reason)
            loader.skipped.clear()
            error = error or too_many_unreadable(loader.source, met, self._max_fraction)
        return error

    def _list(self, name: str, reason: str) -> None:
        if comm.rank() or name in self.listed:
            return
        self.listed.add(name)
        list_skipped(self._path, name, reason)
        if len(self.listed) <= _WARNINGS:
            log.warning(f"Skipped {name!r}: {reason}. {self._path.name} lists all such images.")
