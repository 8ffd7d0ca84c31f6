"""Names the columns of a file list."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from sslrun.data.sources.text_file import TextFile
from sslrun.errors import UserError, did_you_mean

PATH_HEADERS = (
    *("path", "filepath", "imagepath", "imgpath", "image", "img", "imagefile", "imgfile", "imagefilename"),
    *("imgfilename", "file", "filename", "imagename", "imgname", "name"),
)
"""Of two columns of images, the one with the earlier heading is read."""
ID_HEADERS = ("imageid", "imgid", "fileid", "idcode", "id")
"""These come after PATH_HEADERS where a list leaves off the files' extensions."""
BOXES_HEADER = "predictionstring"
LABEL_HEADERS = (
    *("label", "labels", "class", "target", "category", "classname", "labelname", "classid", "labelid"),
    BOXES_HEADER,
)
NEVER_LABELS = ("", "id", "index", "unnamed0", "split", "caption", "text", "width", "height", "size", "url", "date")
ALL_HEADERS = {*PATH_HEADERS, *LABEL_HEADERS, *NEVER_LABELS}

_SHOWN = 30


@dataclass
class Columns:
    file: TextFile
    header: list[str]
    """This is empty if the list has no header."""
    width: int
    first_rows: list[list[str]]
    """These are the first rows that name an image."""
    image: int
    is_plain: bool
    """Plain text has no delimiter: a row is a path, and perhaps a label after a space."""

    def headed(self, names: Iterable[str]) -> list[int]:
        return headed(self.header, names)

    def find(self, name: str) -> int | None:
        """Return the column with this heading or this number from 1, or None."""
        if name in self.header:
            return self.header.index(name)
        columns = self.headed([plain(name)])
        if columns:
            return columns[0]
        if name.isdecimal() and len(name) < 10 and 1 <= int(name) <= self.width:
            return int(name) - 1
        return None

    def named(self, key: str, name: str) -> int:
        """Return the column that a key names, or refuse the key."""
        column = self.find(name)
        if column is None:
            header = [heading[:80] for heading in self.header]
            columns = self.shown(range(len(header))) or f"1 to {self.width}"
            raise UserError(
                f"{key}={name} is not a column of {self.file.path!r}.{did_you_mean(name, header)}\n"
                f"The columns are {columns}."
            )
        return column

    def heading(self, column: int) -> str:
        return cell_of(self.header, column)

    def name_for_a_key(self, column: int) -> str:
        """Return the column's heading, or its number if a key could not name it so."""
        heading = self.heading(column)
        if re.fullmatch(r"\w[\w ]*(\.\w+)?", heading) and heading != "null" and self.find(heading) == column:
            return heading
        return str(column + 1)

    def shown(self, columns: Iterable[int]) -> str:
        """Return the columns' headings or numbers, for a message."""
        names = [repr(self.heading(column)[:80]) if self.header else str(column + 1) for column in columns]
        if len(names) > _SHOWN:
            names[_SHOWN:] = [f"and {len(names) - _SHOWN:,} more"]
        return ", ".join(names)

    def first_values(self, column: int) -> set[str]:
        return {cell_of(cells, column) for cells in self.first_rows}


def headed(header: list[str], names: Iterable[str]) -> list[int]:
    """Return the columns that have one of these headings, in the order of `names`."""
    headings = list(map(plain, header))
    return [headings.index(name) for name in names if name in headings]


def cell_of(cells: list[str], column: int) -> str:
    """Return a row's cell, which is empty if the row is shorter."""
    return cells[column] if column < len(cells) else ""


def plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())
