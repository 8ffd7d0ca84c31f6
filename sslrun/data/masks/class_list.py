"""Reads the file of `data.mask_classes`: a table with a header, or one class a line."""

import csv
import json
import re
from pathlib import Path
from typing import NamedTuple

from PIL import ImageColor

from sslrun.data.index import paths
from sslrun.data.masks.values import value_of_colour
from sslrun.errors import UserError

_LARGEST_FILE = 2**20
_LONGEST_LINE = 1000
_LINES_ABOVE_A_HEADER = 3

_NUMBER = r"-?\d{1,7}"
_LEVEL = r"\d+(?:\.\d+)?"
_GAP = r"[\s,;:]+"
_NAME = r"[^\s,;:](?:.*?[^\s,;:])?"
_COLOUR = rf"(?P<colour>[(\[]?{_LEVEL}{_GAP}{_LEVEL}{_GAP}{_LEVEL}[)\]]?|#[0-9a-fA-F]{{6}})"
_COMMENT = r"\s*#(?![0-9a-fA-F]{6}\b)"
_LINES_WITH_A_COLOUR = (
    rf"(?P<number>{_NUMBER}){_GAP}(?P<name>(?=\D){_NAME}){_GAP}{_COLOUR}",
    rf"{_COLOUR}{_GAP}(?P<name>.+)",
    rf"(?P<name>{_NAME}){_GAP}{_COLOUR}",
)
_LINES_WITH_A_VALUE = (
    *_LINES_WITH_A_COLOUR,
    rf"(?P<number>{_NUMBER}){_GAP}(?P<name>.+)",
    rf"(?P<name>.+?)[,;:\t] *(?P<number>{_NUMBER})",  # After a mere space, a number is part of the name.
)

_HEADINGS = {
    "name": ("name", "classname", "labelname", "class", "label", "category"),
    "number": ("pixelvalue", "value", "id", "index", "idx", "classid", "labelid", "classindex", "label", "class"),
    "colour": ("colour", "color", "rgb", "hex"),
    "red": ("r", "red"),
    "green": ("g", "green"),
    "blue": ("b", "blue"),
}
"""These name each kind of column, in lower case and without gaps. The first that a table has is taken."""
_TITLES = ("names", "classnames", "classes", "labels", "categories")


class ListedClass(NamedTuple):
    name: str
    number: int | None
    """This is the class's value in index masks."""
    colour: int | None
    """This is its value in colour masks."""


def read_class_list(path: str) -> list[ListedClass]:
    """Return the file's classes. If it gives neither numbers nor colours, they are numbered from 0."""
    lines = [line for line in _text_of(path).splitlines() if line.strip(',;" \t')]
    for line in lines:
        if len(line) > _LONGEST_LINE:
            raise UserError(f"data.mask_classes: the line {line[:40]!r}... is too long.\nGive each class its own line.")
    rows = _rows_of_table(lines) or _rows_of_lines(lines)
    return [_listed(row, place) for place, row in enumerate(rows)]


def _text_of(path: str) -> str:
    paths.require_file(path, "data.mask_classes", "Give a text file with one class a line.")
    try:
        with Path(path).open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UserError(f"data.mask_classes: cannot read {path!r}: {error.strerror}.") from None
    # A name is only shown, so one wrong letter does no harm.
    text = content.decode(json.detect_encoding(content), errors="replace")
    if len(content) > _LARGEST_FILE or "\0" in text:
        raise UserError(f"data.mask_classes: {path!r} is not a short text file.\nGive a file with one class a line.")
    return text


def _rows_of_table(lines: list[str]) -> list[dict[str, str]]:
    """Return the name, number and colour of each row below a header, or nothing if there is no header."""
    for place, line in enumerate(lines[:_LINES_ABOVE_A_HEADER]):
        delimiter = max(",;\t", key=line.count)
        header, *rows = csv.reader(lines[place:], delimiter=delimiter, skipinitialspace=True)
        headings = [_heading(cell) for cell in header]
        if not rows or sum(map(bool, headings)) < 2:
            continue
        cells = [dict(zip(headings, map(str.strip, row + [""] * len(header)), strict=False)) for row in rows]
        columns = _columns(cells)
        if "name" in columns:
            return [_row_of(row, columns) for row in cells]
    return []


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _columns(rows: list[dict[str, str]]) -> dict[str, str]:
    """Return the heading of each kind of column. A column called `label` may hold names or numbers."""
    first = rows[0]
    numeric = [heading for heading, cell in first.items() if re.fullmatch(_NUMBER, cell)]
    columns = {}
    for kind, headings in _HEADINGS.items():
        present = [heading for heading in headings if heading in first]
        if kind in ("name", "number"):
            present = [heading for heading in present if (heading in numeric) == (kind == "number")]
        if present:
            columns[kind] = present[0]
    if "name" in columns and numeric and columns.keys().isdisjoint(("number", "colour", "red")):
        raise UserError(
            f"data.mask_classes: it is unclear whether the column {numeric[0]!r} has the values of the masks.\n"
            "If so, call it `value`, and else remove it."
        )
    return columns


def _row_of(cells: dict[str, str], columns: dict[str, str]) -> dict[str, str]:
    row = {kind: cells[heading] for kind, heading in columns.items()}
    if "red" in row:
        row["colour"] = ", ".join(row.get(channel, "") for channel in ("red", "green", "blue"))
    return row


def _rows_of_lines(lines: list[str]) -> list[dict[str, str]]:
    """Return what each line says, without comments, a heading, and the titles above a list of values."""
    lines = [line.replace('"', "").strip(",;: \t") for line in lines if not re.match(_COMMENT, line)]
    if lines and _heading(lines[0]) in (*_HEADINGS["name"], *_TITLES):
        lines = lines[1:]
    rows = [_row_of_line(line) for line in lines]
    if any("colour" in row for row in rows):
        first = next(place for place, row in enumerate(rows) if "colour" in row)
        return [row for place, row in enumerate(rows) if place >= first or "number" in row]
    has_number = ["number" in row for row in rows[:2]]
    if has_number == [False, True] and re.search(r"[,;\t]", lines[0]):
        return rows[1:]
    return rows


def _row_of_line(line: str) -> dict[str, str]:
    for pattern in _LINES_WITH_A_VALUE:
        match = re.fullmatch(pattern, line)
        if match:
            return match.groupdict()
    return {"name": line}


def _listed(row: dict[str, str], place: int) -> ListedClass:
    name = row["name"]
    colour = None
    if "colour" in row:
        colour = _value_of_colour(row["colour"], name)
    if "number" not in row:
        return ListedClass(name, place if colour is None else None, colour)
    if not re.fullmatch(_NUMBER, row["number"]):
        raise UserError(f"data.mask_classes: {name!r} has the value {row['number']!r}.\nGive a whole number.")
    return ListedClass(name, int(row["number"]), colour)


def _value_of_colour(text: str, name: str) -> int:
    if re.fullmatch("#[0-9a-fA-F]{6}", text):
        return int(value_of_colour(*ImageColor.getrgb(text)))
    levels = [float(level) for level in re.findall(rf"-?{_LEVEL}", text)]
    if len(levels) != 3 or not all(level.is_integer() and 0 <= level <= 255 for level in levels):
        raise UserError(
            f"data.mask_classes: {name!r} has {text!r}, which is no colour.\n"
            "Give red, green and blue as whole numbers from 0 to 255, or as in #804080."
        )
    return int(value_of_colour(*map(int, levels)))
