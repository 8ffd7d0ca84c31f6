"""Writes and reads metrics.jsonl, which has a JSON object on each line."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from sslrun.runtime.atomic_files import write_atomically


def read_rows(path: Path) -> Iterator[dict[str, float]]:
    """Yield each whole row of the file, if there is one."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        yield from _parse(file)


def _parse(lines: Iterable[bytes]) -> Iterator[dict[str, float]]:
    for line in lines:
        with contextlib.suppress(ValueError, RecursionError):  # A kill can cut the last line.
            row = json.loads(line)
            is_row = isinstance(row, dict) and isinstance(row.get("step"), int)
            if is_row and all(isinstance(value, int | float) for value in row.values()):
                yield row


def write_rows(path: Path, rows: Iterable[dict[str, float]]) -> None:
    write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows))


def last_values(path: Path) -> dict[str, float]:
    """Return the last value of each metric in the file."""
    values: dict[str, float] = {}
    for row in read_rows(path):
        values |= row
    values.pop("step", None)
    return values


class RowFollower:
    """It reads the file while a run writes it. A later invocation writes a new file, which it does not see."""

    def __init__(self, path: Path) -> None:
        self._file = open(path, "rb")  # noqa: SIM115
        self._unfinished_line = b""

    def new_rows(self) -> list[dict[str, float]]:
        """Return the rows that have been completed since the last call."""
        lines = (self._unfinished_line + self._file.read()).split(b"\n")
        self._unfinished_line = lines.pop()
        return list(_parse(lines))


class History:
    def __init__(self, path: Path, first_new_step: int) -> None:
        """Open the file, and drop the rows from `first_new_step` on, since those steps will run again."""
        self.rows = [row for row in read_rows(path) if row["step"] < first_new_step]
        write_rows(path, self.rows)
        self._file = open(path, "a", buffering=1)  # noqa: SIM115

    def append(self, step: int, values: dict[str, float]) -> None:
        row = {"step": step, **values}
        self.rows.append(row)
        self._file.write(json.dumps(row) + "\n")

    def series(self, key: str) -> dict[int, float]:
        """Return a metric's values by step."""
        return {int(row["step"]): row[key] for row in self.rows if key in row}

    def flush(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
