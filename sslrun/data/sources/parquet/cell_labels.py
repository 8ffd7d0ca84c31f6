"""Turns the cells of a Parquet column into labels."""

from typing import Any

from sslrun.data.index.label_cells import CellReader
from sslrun.data.index.labels import Labels, doubts_about
from sslrun.data.source import Labelling


class CellLabels:
    """A cell is empty, a number, a text, a list of those, or a list with a 0 or a 1 for each class."""

    def __init__(self, separator: str | None) -> None:
        """`separator` is `data.label_separator`, which divides a text into several labels."""
        self._reader = CellReader(separator)
        self._classes: dict[str, None] = {}
        self._names: list[str] | None = None

    def expect(self, names: list[str] | None) -> None:
        """Prepare for the cells of a row group. A file that names no classes has those of the file before it."""
        self._names = names or self._names
        self._classes.update(dict.fromkeys(self._names or ()))

    def add(self, cell: Any) -> None:
        """Add an image's labels, or raise ValueError for a number that has no name."""
        if isinstance(cell, str):
            self._reader.add(cell)
            return
        texts = [self._text(value) for value in (cell if isinstance(cell, list) else [cell])]
        if self._names is None:
            self._reader.add_list(texts)
        else:
            self._reader.add_names(texts)

    def labels(self) -> Labels:
        """Return each row's labels, after the last row."""
        return self._reader.labels()

    def labelling(self) -> Labelling:
        if self._classes:
            return self.labels().by_list(list(self._classes))
        return self.labels().by_value()

    def doubts(self, classes: list[str], key: str) -> list[str]:
        """Return warnings about classes that the cells spell out, and that may be meant otherwise."""
        if self._classes:
            return []
        return doubts_about(classes, key) + self._reader.doubts(classes, key)

    def _text(self, value: Any) -> str:
        if value is None:
            return ""
        if self._names is None or not isinstance(value, int):
            return str(value)
        if value >= len(self._names):
            raise ValueError(f"it has the label {value}, but names only {len(self._names)} classes")
        # The hub's test splits hide their labels behind -1.
        return self._names[value] if value >= 0 else ""
