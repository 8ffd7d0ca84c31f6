"""Keeps the rows of one split, where a column of a file list names each row's."""

from collections import Counter

from sslrun.data.index import paths
from sslrun.data.index.label_cells import mark_of
from sslrun.data.index.labels import folded
from sslrun.data.index.place import Place
from sslrun.data.sources.list_columns import LABEL_HEADERS, Columns, cell_of, plain
from sslrun.errors import UserError, not_an_option

_TRAINING_MARK_OF_HEADER = {
    **dict.fromkeys(("isvalid", "isval", "istest"), 0),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), 1),
}
"""Under these headings, this mark means a training image."""
_HEADERS = ("split", "splits", "partition", *_TRAINING_MARK_OF_HEADER)
_MOST_SPLITS = 100
"""Values beyond this many are not counted, since they only serve messages."""


class SplitColumn:
    def __init__(self, columns: Columns, place: Place) -> None:
        self._columns = columns
        self._place = place
        self._counts: Counter[str] = Counter()
        self._wanted = None
        self.column = self._find()
        split = place.config.split
        if split:
            if self.column is None:
                raise UserError(
                    f"{place.key_for('split')}={split} needs a column of splits, and none is found in {place.path!r}.\n"
                    "Name it with data.split_column, or leave out the key."
                )
            self._wanted = {folded(name) for name in (split, *split.split("+"))}

    def keeps(self, cells: list[str]) -> bool:
        if self.column is None:
            return True
        value = cell_of(cells, self.column)
        is_wanted = self._wanted is None or folded(value) in self._wanted
        if value in self._counts or len(self._counts) < _MOST_SPLITS or (is_wanted and self._wanted):
            self._counts[value] += 1
        return is_wanted

    def verdict(self) -> list[str]:
        """After the last row, refuse a split that no row has, or warn of rows without one and of mixed splits."""
        values = [value for value, _ in self._counts.most_common() if value]
        split = self._place.config.split
        if split:
            if not values:
                raise UserError(f"{self._place.key}: the column of splits is empty.\nName another: data.split_column.")
            present = set(map(folded, values))
            parts = [split] if folded(split) in present else split.split("+")
            for part in parts:
                if folded(part) not in present:
                    raise not_an_option(self._place.key_for("split"), part, [value[:80] for value in values])
            if self._counts[""] and not self._place.is_validation:
                return [f"{self._place.key}: passed over {self._counts['']:,} rows whose split is empty."]
            return []
        if self.column is None or len(values) < 2:
            return []
        counts = ", ".join(f"{self._counts[value]:,} {value[:80]!r}" for value in values[:5])
        training_mark = _TRAINING_MARK_OF_HEADER.get(plain(self._columns.heading(self.column)))
        if training_mark is not None:
            values.sort(key=lambda value: mark_of(value) != training_mark)
        return [
            f"{self._place.key}: the column {self._columns.shown([self.column])} names several splits ({counts}), "
            f"and all are read as one set. To keep them apart, type: {keys_for_splits(self._place, values)}"
        ]

    def _find(self) -> int | None:
        """Return the column that is named or headed so, or else a headed one that holds only the names of splits."""
        columns = self._columns
        if self._place.config.split_column:
            # The key may be meant for the other list alone.
            if self._place.config.split:
                return columns.named("data.split_column", self._place.config.split_column)
            return columns.find(self._place.config.split_column)
        by_heading = columns.headed(_HEADERS)
        if by_heading:
            return by_heading[0]
        for column, heading in enumerate(columns.header):
            is_free = column != columns.image and plain(heading) not in LABEL_HEADERS
            if is_free and are_splits(columns.first_values(column)):
                return column
        return None


def are_splits(values: set[str]) -> bool:
    words = [paths.words_in(value) for value in values if value]
    return bool(words) and all(len(found) == 1 and found[0] in paths.SPLIT_OF_WORD for found in words)


def keys_for_splits(place: Place, values: list[str]) -> str:
    """Return the keys that choose among these splits, of which the likeliest for training comes first."""
    train, val = paths.train_and_val(values)
    if place.is_validation:
        return place.keys(split=val)
    return place.keys(split=train, val_split=val)
