"""Finds the column or columns of a file list that hold the labels, and reads each row's."""

import re

from sslrun.data.index import paths
from sslrun.data.index.label_cells import CellReader, mark_of
from sslrun.data.index.labels import Labels, doubts_about, whole_number
from sslrun.data.index.place import Place
from sslrun.data.source import Labelling
from sslrun.data.sources.list_columns import BOXES_HEADER, LABEL_HEADERS, NEVER_LABELS, Columns, cell_of, plain
from sslrun.data.sources.list_splits import are_splits, keys_for_splits
from sslrun.errors import UserError


class LabelColumns:
    def __init__(self, columns: Columns, split_column: int | None, place: Place) -> None:
        self._columns = columns
        self._split_column = split_column
        self._place = place
        self._key = place.key_for("label_column")
        self._is_guessed = False
        self.warnings: list[str] = []
        self.suggestion: str | None = None
        """If no labels are read, this is the likeliest value of `data.label_column`."""
        self.chosen: list[int] = []
        """Several columns are one-hot: each says whether an image has its class."""
        if place.config.label_column is None:
            self.chosen = self._likely()
        elif place.reads_labels:
            self.chosen = self._named(place.config.label_column)
        self._class_of_column = {column: columns.heading(column) or str(n) for n, column in enumerate(self.chosen)}
        has_boxes = len(self.chosen) == 1 and plain(columns.heading(self.chosen[0])) == BOXES_HEADER
        self._reader = CellReader(place.config.label_separator, not self._is_guessed, has_boxes)

    def add(self, line: int, cells: list[str]) -> None:
        if len(self.chosen) > 1:
            self._add_one_hot(line, cells)
            return
        label = cell_of(cells, self.chosen[0]) if self.chosen else ""
        # Numbers after a path may as well be a box, or a size.
        if self._columns.is_plain and not self._place.config.label_separator and re.match(r"-?\d+\s+-?\d", label):
            raise self._columns.file.refusal(
                line,
                f"has several labels, {label[:40]!r}",
                f"If they are none, add {self._key}=none. To read them all, type: data.label_separator=space",
            )
        self._reader.add(label)

    def labels(self) -> Labels:
        """Return each row's labels, after the last row."""
        return self._reader.labels()

    def labelling(self) -> Labelling:
        """Return the labels after the last row, and add to the warnings what is doubtful about them."""
        if len(self.chosen) > 1:
            return self.labels().by_list(list(dict.fromkeys(self._class_of_column.values())))
        labelling = self.labels().by_value()
        self.warnings += doubts_about(labelling.classes, self._place.key)
        self.warnings += self._reader.doubts(labelling.classes, self._place.key)
        if len(labelling.classes) > 1 and are_splits(set(labelling.classes)):
            column = self._place.keys(split_column=self._columns.name_for_a_key(self.chosen[0]))
            self.warnings.append(
                f"{self._place.key}: the labels {', '.join(map(repr, labelling.classes[:5]))} look like splits. "
                f"To read them so, type: {column} {keys_for_splits(self._place, labelling.classes)}"
            )
        return labelling

    def _add_one_hot(self, line: int, cells: list[str]) -> None:
        marks = []
        for column, name in self._class_of_column.items():
            cell = cell_of(cells, column)
            mark = mark_of(cell)
            if mark is None:
                raise self._columns.file.refusal(
                    line,
                    f"has {cell[:40]!r} in the column {self._columns.shown([column])}, which is read as one-hot",
                    f"Give 1, 0 or -1 there, or choose other columns with {self._key}.",
                )
            marks.append((name, mark))
        self._reader.add_marks(marks)

    def _named(self, text: str) -> list[int]:
        """Return the columns of `NAME`, `FIRST..LAST`, or several of those between commas."""
        column = self._columns.find(text)
        if column is not None:
            return [column]
        chosen: list[int] = []
        for part in text.split(","):
            ends = [self._columns.named(self._key, name.strip()) for name in part.split("..", 1)]
            chosen += range(min(ends), max(ends) + 1)
        if self._columns.image in chosen:
            raise UserError(f"{self._key}={text} takes in the column of images.\nName only columns of labels.")
        return list(dict.fromkeys(chosen))

    def _likely(self) -> list[int]:
        columns = self._columns
        if columns.is_plain:
            return [] if self._split_column == 1 else [1]
        headed = [column for column in columns.headed(LABEL_HEADERS) if column != self._split_column]
        if headed:
            return headed[:1]
        self._is_guessed = True
        others = self._other_columns()
        one_hot = [column for column in others if None not in map(mark_of, columns.first_values(column))]
        key = self._place.key
        if len(others) == 1:
            if columns.header:
                shown = columns.shown(others)
                self.warnings.append(f"{key}: taking the column {shown} for labels. {self._key} chooses.")
            return others
        if columns.header and others and one_hot == others:
            shown = columns.shown(others)
            self.warnings.append(f"{key}: taking the columns {shown} for one-hot labels. {self._key} chooses.")
            return others
        if others:
            self._suggest(others, one_hot)
        return []

    def _other_columns(self) -> list[int]:
        """Return the columns that may hold labels."""
        columns = self._columns
        cells = [(column, cell) for row in columns.first_rows for column, cell in enumerate(row) if cell]
        taken = {column for column, cell in cells if paths.named_as_image(cell)} | {columns.image, self._split_column}
        if not columns.header:
            # The first rows of a second column may happen to have no labels.
            filled = {0, 1} if columns.width == 2 else {column for column, _ in cells}
            return sorted(filled - taken)
        named = {column for column, heading in enumerate(columns.header) if plain(heading) not in NEVER_LABELS}
        return sorted(named - taken)

    def _suggest(self, others: list[int], one_hot: list[int]) -> None:
        """Warn that no column is chosen, and suggest a run of one-hot ones, or the only one that holds words."""
        columns = self._columns
        run = _longest_run(one_hot)
        words = [column for column in others if any(map(_is_a_word, columns.first_values(column)))]
        if len(run) > 2:
            self.suggestion = f"{columns.name_for_a_key(run[0])}..{columns.name_for_a_key(run[-1])}"
        elif len(words) == 1:
            self.suggestion = columns.name_for_a_key(words[0])
        warning = f"{self._place.key}: no labels are read. Set {self._key} to one of {columns.shown(others)}."
        if self.suggestion:
            warning += f" For the likeliest, type: {self._place.keys(label_column=self.suggestion)}"
        self.warnings.append(warning)


def _is_a_word(cell: str) -> bool:
    return whole_number(cell) is None and re.search(r"[^\W\d]", cell) is not None


def _longest_run(columns: list[int]) -> list[int]:
    runs: list[list[int]] = [[]]
    for column in columns:
        if runs[-1] and runs[-1][-1] != column - 1:
            runs.append([])
        runs[-1].append(column)
    return max(runs, key=len)
