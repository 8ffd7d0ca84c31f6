"""Finds the images in text, CSV or JSON: the delimiter, the header and the column of paths.

The layout is not guessed from the look of the text: it is the one under which the first lines name most files that
exist.
"""

import collections
import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from sslrun.data.index import paths
from sslrun.data.index.place import Place
from sslrun.data.sources import json_rows
from sslrun.data.sources.csv_rows import RowReader
from sslrun.data.sources.list_columns import (
    ALL_HEADERS,
    ID_HEADERS,
    LABEL_HEADERS,
    PATH_HEADERS,
    Columns,
    cell_of,
    headed,
    plain,
)
from sslrun.data.sources.list_paths import Finder
from sslrun.data.sources.text_file import Row, TextFile

SEARCHED_COLUMNS = 256
"""The paths are looked for in this many columns from the left."""
_ROWS_TRIED = 20
_CELLS_TRIED_AS_IDS = 200
_COMMENT = re.compile(r"(^|\s)#\s.*")


class _Layout(NamedTuple):
    delimiter: str | None
    """None stands for plain text: a path, and perhaps a label after a space."""
    column: int


class Table:
    def __init__(self, place: Place, finder: Finder) -> None:
        self._place = place
        self._finder = finder
        self._resolve = functools.lru_cache(2**16)(finder.resolve)
        self._file = TextFile(place.path, place.key, place.config.encoding)
        self._reader: RowReader | json_rows.JsonRows
        if json_rows.is_json(self._file):
            self._reader = json_rows.JsonRows(self._file)
        else:
            self._reader = RowReader(self._file, finder.resolve)
        self.warnings: list[str] = []
        self._find_body()
        if not any(map(self._resolve, self._first_paths())) and self._learn_extension(self._first_cells()):
            self._find_body()
        if not self._body and self._reader.failing_delimiters:
            # The very first row is at fault, and reading up to it gives the refusal with its line.
            collections.deque(self._reader.rows(self._reader.failing_delimiters[0]), maxlen=0)
        rows = self._reader.first_rows(self._delimiter)
        self._header = self._find_header(rows[: rows.index(self._body[0])] if self._body else [])
        width = self._settle_width()
        self.columns = Columns(self._file, self._header, width, self._body, self._column, self._delimiter is None)
        if place.config.image_column and self._body:
            self._take_named_column(place.config.image_column)
        else:
            self._prefer_headed_column()
        self.columns.image = self._column
        finder.settle(self._first_paths(), self._first_cells())

    def rows(self) -> Iterator[Row]:
        """Yield the rows that name an image."""
        # Where files have no extensions as a rule, looking into each would take too long.
        unnamed = 2 * sum(map(paths.named_as_image, self._first_paths())) < len(self._body)
        started = False
        strays = 0
        first_stray = ""
        for line, cells in self._reader.rows(self._delimiter):
            name = self._path_of(cells)
            if self._is_comment(cells):
                continue
            if self._header and cells == self._header:
                started = True
            elif (unnamed and started and name) or self._names_image(name):
                started = True
                yield line, self._checked(line, cells)
            elif any(cells) and not cells[0].startswith("#") and (started or self._names_other_format(name)):
                strays += 1
                if not first_stray:
                    text = name or " ".join(cells)
                    first_stray = f"line {line}: {text[:80]!r}"
        if strays:
            key = self._place.key
            self.warnings.append(f"{key}: passed over {strays:,} rows that name no image, such as {first_stray}.")

    def _first_paths(self) -> list[str]:
        return [self._path_of(cells) for cells in self._body]

    def _rows_by_delimiter(self) -> Iterator[tuple[str | None, list[list[str]]]]:
        """Yield each delimiter with the first rows, cut to the columns in which paths are looked for."""
        # Plain text has no columns that a key could count.
        has_columns = re.search(r"\.\.|,", self._place.config.label_column or "")
        for delimiter in self._reader.delimiters:
            if delimiter or not has_columns:
                yield delimiter, [cells[:SEARCHED_COLUMNS] for cells in self._reader.first_rows(delimiter)]

    def _first_cells(self) -> list[str]:
        """Return some cells of the first rows, which are the likelier to be ids the earlier they come."""
        found = [
            (column, cell)
            for _, rows in self._rows_by_delimiter()
            for cells in rows[:_ROWS_TRIED]
            for column, cell in enumerate(cells)
        ]
        # A cell with a delimiter in it is mostly a whole row, split in the wrong way.
        found.sort(key=lambda item: (bool(re.search(r"[\s,;|]", item[1])), item[0] > 1))
        return list(dict.fromkeys(cell for _, cell in found))[:_CELLS_TRIED_AS_IDS]

    def _learn_extension(self, cells: list[str]) -> bool:
        self._resolve.cache_clear()
        return self._finder.learn_extension(cells)

    def _find_body(self) -> None:
        self._delimiter, self._column = self._choose_layout()
        rows = self._reader.first_rows(self._delimiter)
        self._body = [
            cells for cells in rows if self._names_image(self._path_of(cells)) and not self._is_comment(cells)
        ]

    def _choose_layout(self) -> _Layout:
        """Return the delimiter and the column under which the first rows name most files that exist."""
        scores: dict[_Layout, tuple[int, int, int, bool]] = {}
        for delimiter, rows in self._rows_by_delimiter():  # The first wins a tie.
            columns = list(itertools.zip_longest(*rows, fillvalue=""))
            if delimiter and not any(len(cells) > 1 and any(map(self._names_image, cells)) for cells in rows):
                continue
            # Text has two columns at most, so a wider header speaks for spaces between columns.
            spaced = delimiter == " " and any(_is_wide_header(cells) for cells in rows[:5])
            if not delimiter:
                columns = columns[:1]
            for number, cells in enumerate(columns):
                # Beside a column of plain images, one of .npy or DICOM files holds their features or originals.
                ordinary = sum(map(paths.named_as_plain_image, cells))
                named = sum(map(paths.named_as_image, cells))
                found = list(filter(self._resolve, cells if ordinary else cells[:_ROWS_TRIED]))
                if self._finder.extension:  # The labels 0 and 1 may be the names of files too.
                    found = list(set(found))
                scores[_Layout(delimiter, number)] = (len(found), ordinary, named, spaced)
        return max(scores, key=scores.__getitem__, default=_Layout(None, 0))

    def _names_image(self, cell: str) -> bool:
        if paths.named_as_image(cell):
            return not cell.startswith("#") or self._resolve(cell) is not None
        path = self._resolve(cell)
        return path is not None and (paths.named_as_image(path) or paths.starts_as_image(path))

    def _names_other_format(self, cell: str) -> bool:
        """Return whether a cell that names no image names a file all the same. A title may name the list itself."""
        path = self._resolve(cell)
        return path is not None and not path.lower().endswith((".csv", ".tsv", ".txt"))

    def _is_comment(self, cells: list[str]) -> bool:
        is_marked = self._reader.has_comments and bool(cells) and cells[0].startswith("# ")
        return is_marked and self._resolve(cells[0]) is None

    def _path_of(self, cells: list[str]) -> str:
        return cell_of(cells, self._column)

    def _checked(self, line: int, cells: list[str]) -> list[str]:
        """Return a row without a comment after its label, or refuse it if its cells may have shifted."""
        if self._delimiter is None:
            return [cells[0], _COMMENT.sub("", cell_of(cells, 1))]
        if any(cells[self.columns.width :]):
            raise self._file.refusal(
                line,
                f"has {_used_width(cells)} columns where the list has {self.columns.width}",
                f"Put quotes around values that hold {self._delimiter!r}.",
            )
        return cells

    def _find_header(self, above: list[list[str]]) -> list[str]:
        """Return the last row above the first image that has a known heading, or else one as wide as the rest."""
        # NumPy writes its header as a comment.
        remarks = [cells for cells in above if self._is_comment(cells) and plain(cells[0]) in ALL_HEADERS]
        above = [cells for cells in above if not self._is_comment(cells)]
        above = [cells for cells in above if not self._names_other_format(self._path_of(cells))]
        known = [cells for cells in above if headed(cells, (*self._path_headers(), *LABEL_HEADERS))] or remarks
        if known:
            return known[-1]
        if self._delimiter and above:
            last = above[-1]
            # Every row may end in a delimiter, as in NIH's chest X-rays.
            filled = max(2, *map(_used_width, self._body))
            if self._path_of(last) and _used_width(last) >= min(self._usual_width(), filled):
                return last
        return []

    def _path_headers(self) -> tuple[str, ...]:
        if self._finder.extension:
            return (*PATH_HEADERS, *ID_HEADERS)
        return PATH_HEADERS

    def _settle_width(self) -> int:
        """Return the number of columns. A header with known names decides, so that wider rows cannot shift labels."""
        usual = self._usual_width()
        named = headed(self._header, self._path_headers())
        if not (self._delimiter and named and headed(self._header, LABEL_HEADERS)):
            return max(_used_width(self._header), usual)
        if usual == len(self._header) + 1 and self._column == named[0] + 1:  # R gives its row names no heading.
            self._header = ["", *self._header]
        return _used_width(self._header)

    def _usual_width(self) -> int:
        widths = collections.Counter(map(len, self._body))
        if not widths:
            return 0
        commonest, _ = widths.most_common(1)[0]
        # A label may be left off with its delimiter.
        return max(commonest, min(2, max(widths)))

    def _take_named_column(self, name: str) -> None:
        # With two lists, the key may be meant for the training list alone.
        if self._place.is_validation and self._place.config.name != "folder" and self.columns.find(name) is None:
            self._prefer_headed_column()
            return
        self._column = self.columns.named("data.image_column", name) if self._delimiter else 0
        if not any(map(self._resolve, self._first_paths())):
            self._learn_extension(self._first_paths())

    def _prefer_headed_column(self) -> None:
        """Take paths from the column that is headed so. Another column of images may hold masks or thumbnails."""
        if self._delimiter:
            for column in headed(self._header, self._path_headers()):
                if any(map(self._resolve, self.columns.first_values(column))):
                    self._column = column
                    return
        first = self._body[0][:SEARCHED_COLUMNS] if self._body else []
        if sum(paths.named_as_image(self._resolve(cell) or "") for cell in first) > 1:
            self.warnings.append(
                f"{self._place.key}: several columns name images. Taking column {self._column + 1}; "
                "data.image_column chooses."
            )


def _is_wide_header(cells: list[str]) -> bool:
    return len(cells) > 2 and set(map(plain, cells)) <= ALL_HEADERS and any(cells)


def _used_width(cells: list[str]) -> int:
    return max((column + 1 for column, cell in enumerate(cells) if cell), default=0)
