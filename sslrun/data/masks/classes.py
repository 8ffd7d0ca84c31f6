"""The classes of a segmentation, and the file that may list them."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sslrun.data.index import paths
from sslrun.data.masks.values import spelled, value_of_colour
from sslrun.errors import UserError

MOST_CLASSES = 1024
"""This is above the 847 of ADE20K's full vocabulary. Masks with more values were blurred or compressed."""

_LARGEST_FILE = 2**20
_LONGEST_LINE = 200
_IGNORED_NAME = "ignore"
_GAP = r"[\s,;:]+"
_COLOUR = rf"\(?(?P<red>\d+){_GAP}(?P<green>\d+){_GAP}(?P<blue>\d+)\)?"
_LINES = (
    rf"{_COLOUR}{_GAP}(?P<name>.+)",
    rf"(?P<name>.+?){_GAP}{_COLOUR}",
    rf"(?P<value>\d{{1,7}}){_GAP}(?P<name>.+)",
    r"(?P<name>.+)",
)


@dataclass(frozen=True)
class MaskClasses:
    values: list[int]
    """Each class has this value in the masks. A class's number is its place here."""
    names: list[str]
    ignored: list[int]
    """Pixels with these values do not count."""

    def __len__(self) -> int:
        return len(self.values)

    def numbers(self, mask: np.ndarray) -> np.ndarray:
        """Return each pixel's class number as int16. An ignored pixel has `len(self)`, and an unknown one -1."""
        known = np.array([*self.values, *self.ignored])
        order = known.argsort()
        places = order[np.searchsorted(known[order], mask).clip(max=len(known) - 1)]
        return np.where(known[places] == mask, places.clip(max=len(self)), -1).astype(np.int16)


def classes_of_values(values: set[int], ignore_index: int | None) -> MaskClasses:
    """Return a class for each value, named after it."""
    return _classes({value: spelled(value) for value in sorted(values)}, ignore_index)


def read_classes(path: str, ignore_index: int | None) -> MaskClasses:
    """Return the classes of a text file. A line is a name, a value and a name, or a colour and a name."""
    names: dict[int, str] = {}
    for number, line in enumerate(_lines_of_classes(_text_of(path))):
        value, name = _value_and_name(line, number)
        if value in names:
            raise UserError(
                f"data.mask_classes: {names[value]!r} and {name!r} both have the value {spelled(value)}.\n"
                "Give each value one line."
            )
        names[value] = name
    if len(names) > MOST_CLASSES:
        raise UserError(f"data.mask_classes lists {len(names):,} classes, above the limit of {MOST_CLASSES:,}.")
    return _classes(names, ignore_index)


def _lines_of_classes(text: str) -> list[str]:
    """Return the lines without what a spreadsheet adds: quotes, empty cells and rows, and a table's header."""
    lines = [line.replace('"', "").strip(",; \t") for line in text.splitlines()]
    lines = [line for line in lines if line]
    has_colour = [_matches(line, _LINES[:2]) for line in lines]
    if any(has_colour):
        first = has_colour.index(True)
        return [line for number, line in enumerate(lines) if number >= first or _matches(line, _LINES[:3])]
    has_value = [_matches(line, _LINES[:3]) for line in lines[:2]]
    if has_value == [False, True] and re.search(r"[,;\t]", lines[0]):
        return lines[1:]
    return lines


def _matches(line: str, patterns: tuple[str, ...]) -> bool:
    return any(re.fullmatch(pattern, line[:_LONGEST_LINE]) for pattern in patterns)


def _classes(names: dict[int, str], ignore_index: int | None) -> MaskClasses:
    ignored = {value for value, name in names.items() if name.lower() == _IGNORED_NAME}
    if ignore_index is not None:
        ignored.add(ignore_index)
    counted = [value for value in names if value not in ignored]
    return MaskClasses(counted, [names[value] for value in counted], sorted(ignored))


def _text_of(path: str) -> str:
    paths.require_file(path, "data.mask_classes", "Give a text file with one class a line.")
    try:
        with Path(path).open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UserError(f"data.mask_classes: cannot read {path!r}: {error.strerror}.") from None
    encoding = "utf-8-sig"
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    text = content.decode(encoding, errors="replace")  # A name is only shown, so one wrong letter does no harm.
    if len(content) > _LARGEST_FILE or "\0" in text:
        raise UserError(f"data.mask_classes: {path!r} is not a short text file.\nGive a file with one class a line.")
    return text


def _value_and_name(line: str, number: int) -> tuple[int, str]:
    """Return what a line says. Without a value of its own, it has its `number`."""
    if len(line) > _LONGEST_LINE:
        raise UserError(f"data.mask_classes: the line {line[:40]!r}... is too long.\nGive each class its own line.")
    matches = (re.fullmatch(pattern, line) for pattern in _LINES)
    parts = next(match for match in matches if match).groupdict()
    name = parts["name"]
    if "red" not in parts:
        return int(parts.get("value", number)), name
    colour = [int(parts[channel]) for channel in ("red", "green", "blue")]
    if max(colour) > 255:
        raise UserError(f"data.mask_classes: {line!r} has no colour.\nRed, green and blue go from 0 to 255.")
    return int(value_of_colour(*colour)), name
