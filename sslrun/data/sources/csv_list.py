"""Finds the paths and labels in text or CSV: its delimiter, its header and its columns.

The layout is not guessed from the look of the text: it is the one under which the first lines name most files that
exist.
"""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from sslrun.data.index import paths
from sslrun.data.sources.csv_rows import RowReader
from sslrun.errors import UserError, did_you_mean

_PATH_HEADERS = (
    *("path", "filepath", "imagepath", "imgpath", "image", "img", "imagefile", "imgfile", "imagefilename"),
    *("imgfilename", "file", "filename", "imagename", "imgname", "name"),
)
"""Of two columns of images, the one with the earlier heading is read."""
_LABEL_HEADERS = ("label", "labels", "class", "target", "category", "classname", "labelname", "classid", "labelid")
_NEVER_LABELS = ("", "id", "index", "unnamed0", "split", "caption", "text", "width", "height", "size", "url", "date")
_ALL_HEADERS = {*_PATH_HEADERS, *_LABEL_HEADERS, *_NEVER_LABELS}
_COMMENT = re.compile(r"(^|\s)#\s.*")


class _Layout(NamedTuple):
    delimiter: str | None
    """None stands for plain text: a path, and perhaps a label after a space."""
    column: int


class Table:
    def __init__(
        self, path: str, key: str, encoding: str | None, label_column: str | None, resolve: Callable[[str], str | None]
    ) -> None:
        """`resolve` gives the file that a cell names, if it exists."""
        self._path = path
        self._key = key
        self._resolve = resolve
        self._reader = RowReader(path, key, encoding, resolve)
        self.warnings: list[str] = []
        self._delimiter, self._column = self._choose_layout()
        rows = self._reader.first_rows(self._delimiter)
        self._body = [
            cells for cells in rows if self._names_image(self._path_of(cells)) and not self._is_comment(cells)
        ]
        above_body = []
        if self._body:
            above_body = rows[: rows.index(self._body[0])]
        self._header = self._find_header(above_body)
        self._width = self._settle_width()
        self._prefer_named_path_column()
        if label_column:
            self._label_column = self._named_column(label_column)
        else:
            self._label_column = self._likely_label_column()

    def first_paths(self) -> list[str]:
        return [self._path_of(cells) for cells in self._body]

    def rows(self) -> Iterator[tuple[str, str]]:
        """Yield each image's path and label."""
        # Where files have no extensions as a rule, looking into each would take too long.
        unnamed = 2 * sum(map(paths.named_as_image, self.first_paths())) < len(self._body)
        started = False
        strays = 0
        first_stray = ""
        for line, cells in self._reader.rows(self._delimiter):
            name = self._path_of(cells)
            if self._is_comment(cells):
                continue
            if self._names_image(name) or (unnamed and started and name and cells != self._header):
                started = True
                yield name, self._label_of(line, cells)
            elif started and any(cells) and cells != self._header and not cells[0].startswith("#"):
                strays += 1
                if not first_stray:
                    text = name or " ".join(cells)
                    first_stray = f"line {line}: {text[:80]!r}"
        if strays:
            self.warnings.append(f"{self._key}: passed over {strays:,} rows that name no image, such as {first_stray}.")

    def _choose_layout(self) -> _Layout:
        """Return the delimiter and the column under which the first rows name most files that exist."""
        scores: dict[_Layout, tuple[int, int, int, bool]] = {}
        for delimiter in ("\t", ",", ";", "|", None, " "):  # The first wins a tie.
            try:
                rows = self._reader.first_rows(delimiter)
            except csv.Error:
                continue
            columns = list(itertools.zip_longest(*rows, fillvalue=""))
            if delimiter and not any(len(cells) > 1 and any(map(self._names_image, cells)) for cells in rows):
                continue
            # Text has two columns at most, so a wider header speaks for spaces between columns.
            spaced = delimiter == " " and any(_is_wide_header(cells) for cells in rows[:5])
            if not delimiter:
                columns = columns[:1]
            for number, cells in enumerate(columns):
                # Beside a column of plain images, one of .npy or DICOM files holds their features or originals.
                plain = sum(map(paths.named_as_plain_image, cells))
                named = sum(map(paths.named_as_image, cells))
                tried = cells if plain else cells[:20]
                found = sum(bool(cell and self._resolve(cell)) for cell in tried)
                scores[_Layout(delimiter, number)] = (found, plain, named, spaced)
        return max(scores, key=scores.__getitem__, default=_Layout(None, 0))

    def _names_image(self, cell: str) -> bool:
        if paths.named_as_image(cell):
            return not cell.startswith("#") or self._resolve(cell) is not None
        if not cell:
            return False
        path = self._resolve(cell)
        return path is not None and paths.starts_as_image(path)

    def _is_comment(self, cells: list[str]) -> bool:
        return bool(cells) and cells[0].startswith("# ") and self._resolve(cells[0]) is None

    def _path_of(self, cells: list[str]) -> str:
        return cells[self._column] if self._column < len(cells) else ""

    def _label_of(self, line: int, cells: list[str]) -> str:
        if any(cells[self._width :]) and self._delimiter:
            raise self._reader.refusal(
                line,
                f"has {_used_width(cells)} columns where the list has {self._width}",
                f"Put quotes around values that hold {self._delimiter!r}.",
            )
        label = ""
        if self._label_column is not None and self._label_column < len(cells):
            label = cells[self._label_column]
        if not self._delimiter and not label.isdigit() and re.match(r"-?\d+\s+-?\d", label):
            raise self._reader.refusal(
                line, f"has several labels, {label[:40]!r}", "Keep one, or add data.label_column=none for no labels."
            )
        if self._delimiter or label.isdigit():
            return label
        return _COMMENT.sub("", label)

    def _find_header(self, above: list[list[str]]) -> list[str]:
        """Return the last row above the first image that has a known heading, or else one as wide as the rest."""
        # NumPy writes its header as a comment.
        remarks = [cells for cells in above if self._is_comment(cells) and _plain(cells[0]) in _ALL_HEADERS]
        above = [cells for cells in above if not self._is_comment(cells)]
        known = [cells for cells in above if {*map(_plain, cells)} & {*_PATH_HEADERS, *_LABEL_HEADERS}] or remarks
        if known:
            return known[-1]
        if self._delimiter and above:
            last = above[-1]
            if self._path_of(last) and _used_width(last) >= self._usual_width():
                return last
        return []

    def _settle_width(self) -> int:
        """Return the number of columns. A header with known names decides, so that wider rows cannot shift labels."""
        usual = self._usual_width()
        named = self._headed(_PATH_HEADERS)
        if not (self._delimiter and named and self._headed(_LABEL_HEADERS)):
            return max(_used_width(self._header), usual)
        if usual == len(self._header) + 1 and self._column == named[0] + 1:  # R gives its row names no heading.
            self._header = ["", *self._header]
        return _used_width(self._header)

    def _usual_width(self) -> int:
        widths = Counter(map(len, self._body))
        if not widths:
            return 0
        commonest, _ = widths.most_common(1)[0]
        # A label may be left off with its delimiter.
        return max(commonest, min(2, max(widths)))

    def _prefer_named_path_column(self) -> None:
        """Take paths from the column that is headed so. Another column of images may hold masks or thumbnails."""
        if self._delimiter:
            for column in self._headed(_PATH_HEADERS):
                if any(self._resolve(cells[column]) for cells in self._body if column < len(cells)):
                    self._column = column
                    return
        first = self._body[0] if self._body else []
        if sum(paths.named_as_image(cell) and self._resolve(cell) is not None for cell in first) > 1:
            self.warnings.append(
                f"{self._key}: several columns name images. Taking column {self._column + 1}; head yours `path`."
            )

    def _headed(self, names: Iterable[str]) -> list[int]:
        """Return the columns that have one of these headings, in the order of `names`."""
        header = list(map(_plain, self._header))
        return [header.index(name) for name in names if name in header]

    def _named_column(self, name: str) -> int | None:
        if name.lower() == "none":
            return None
        columns = self._headed([_plain(name)])
        if columns:
            return columns[0]
        if name.isdecimal() and 1 <= int(name) <= self._width:
            return int(name) - 1
        columns_text = ", ".join(map(repr, self._header)) or f"1 to {self._width}"
        raise UserError(
            f"data.label_column={name} is not a column of {self._path!r}.{did_you_mean(name, self._header)}\n"
            f"The columns are {columns_text}."
        )

    def _likely_label_column(self) -> int | None:
        if self._delimiter is None:
            return 1
        columns = self._headed(_LABEL_HEADERS)
        if columns:
            return columns[0]
        header = dict(enumerate(self._header))
        filled = {column for cells in self._body for column, cell in enumerate(cells) if cell}
        images = {column for cells in self._body for column, cell in enumerate(cells) if paths.named_as_image(cell)}
        others = sorted((filled | {column for column in header if header[column]}) - images - {self._column})
        others = [column for column in others if not header or _plain(header.get(column, "")) not in _NEVER_LABELS]
        if not header and self._width == 2 and not images - {self._column}:
            return 1 - self._column
        if header:
            names = ", ".join(repr(header[column]) for column in others)
        else:
            names = ", ".join(str(column + 1) for column in others)
        if len(others) == 1:
            if header:
                self.warnings.append(f"{self._key}: taking the column {names} for labels. data.label_column chooses.")
            return others[0]
        if others:
            self.warnings.append(f"{self._key}: no labels are read. Set data.label_column to one of {names}.")
        return None


def _is_wide_header(cells: list[str]) -> bool:
    return len(cells) > 2 and set(map(_plain, cells)) <= _ALL_HEADERS and any(cells)


def _used_width(cells: list[str]) -> int:
    return max((column + 1 for column, cell in enumerate(cells) if cell), default=0)


def _plain(header: str) -> str:
    return re.sub(r"[\W_]", "", header.casefold())
