"""Reads the one or several labels that a cell of a list, or a label file in a tar file, holds."""

import contextlib
import json
import re

from sslrun.data.index.labels import Labels, is_missing, whole_number

_MARK_OF_WORD = {**dict.fromkeys(("1", "true", "yes"), 1), **dict.fromkeys(("0", "false", "no", "", "nan"), 0)}
_NUMBERS = re.compile(r"-?\d+(?:\.0?)?(?:[ ;]+-?\d+(?:\.0?)?)+")
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s'"][^,]*)""")
_LIST = re.compile(r"""\[(?:[^\[\]]*|\s*["'].*)\]""", re.DOTALL)
"""Only items in quotes may hold brackets, so `[left] hand [raised]` is a name."""
_NAME_IN_BRACKETS = re.compile(r"""\[\s*(?!true\W|false\W|null\W)[^\W\d][^\[\],'"]*\]""")
"""A cell such as `[unknown]` is a name where the column has plain names and no lists. Elsewhere it is a list of one."""
_WORDS_IN_A_BOX = 5
_OTHER_SEPARATORS = {";": "';'", ",": "','", " ": "space"}
"""These are also common inside names, so they divide a cell only on request. The values are as they are typed."""


class CellReader:
    """Collects the labels of one image after another.

    Only a whole column tells whether [1, 1, 0] is one-hot or names the classes of three boxes. It is one-hot if every
    cell that is filled has the same number of marks. So both readings are kept until a cell rules that out.
    """

    def __init__(self, separator: str | None, divides_numbers: bool = True, has_boxes: bool = False) -> None:
        """`separator` is `data.label_separator`.

        Unless it is set, whole numbers between spaces are several labels only with `divides_numbers`. Where the cells
        have boxes, each label is followed by four numbers, as in ImageNet's files on Kaggle.
        """
        self._separator = separator
        self._divides_numbers = divides_numbers
        self._has_boxes = has_boxes
        self._as_names = Labels()
        self._as_marks = Labels()
        self._may_be_one_hot = not has_boxes
        self._marks_in_a_cell = 0
        self._has_zeros = False
        self._has_plain_cells = False
        self._has_lists = False
        self._without_brackets: dict[str, str] = {}

    def add(self, cell: str) -> None:
        """Add an image with the labels in this cell."""
        if cell.isalnum() or self._separator == "none":
            self._has_plain_cells = True
            self.add_list([cell])
            return
        cell = cell.strip()
        if _NAME_IN_BRACKETS.fullmatch(cell):
            self._without_brackets[cell] = cell[1:-1].strip()
            self.add_names([cell])
        elif _LIST.fullmatch(cell):
            self._has_lists = True
            self.add_list(_items(cell))
        else:
            self._has_plain_cells |= bool(cell)
            self.add_list(self._divided(cell))

    def add_list(self, texts: list[str]) -> None:
        """Add an image with these texts, which are labels or one-hot marks."""
        self._as_names.add_several(dict.fromkeys(texts))
        if not self._may_be_one_hot:
            return
        if len(texts) < 2:
            self._may_be_one_hot = all(map(is_missing, texts))
            self._as_marks.add_several(())
            return
        marks = [mark for mark in map(mark_of, filter(None, texts)) if mark is not None]
        self._may_be_one_hot = len(marks) == len(texts) == (self._marks_in_a_cell or len(texts))
        if self._may_be_one_hot:
            self.add_marks([(str(position), mark) for position, mark in enumerate(marks)])

    def add_names(self, names: list[str]) -> None:
        """Add an image with these labels, which are no marks whatever they look like."""
        self._may_be_one_hot = False
        self.add_list(names)

    def add_marks(self, marks: list[tuple[str, int]]) -> None:
        """Add an image with one-hot labels, given as each class with its mark. All others must then be so too."""
        classes: dict[int, list[str]] = {1: [], 0: [], -1: []}
        for name, mark in marks:
            classes[mark].append(name)
        self._marks_in_a_cell = len(marks)
        self._has_zeros |= bool(classes[0])
        self._as_marks.add_several(classes[1], ignored=classes[-1])

    def labels(self) -> Labels:
        """Return the labels after the last image. Where no mark is 0, as in CelebA, -1 takes its place."""
        if self._has_lists or not self._has_plain_cells:
            self._as_names.rename(self._without_brackets)
        if not (self._may_be_one_hot and self._marks_in_a_cell):
            return self._as_names
        if not self._has_zeros:
            self._as_marks.forget_ignored()
        return self._as_marks

    def doubts(self, classes: list[str], key: str) -> list[str]:
        """Return a warning if the classes look like marks, or like combinations of fewer labels."""
        if self._marks_in_a_cell and not self._may_be_one_hot and None not in map(mark_of, classes):
            return [
                f"{key}: the lists of labels differ in length, so {' and '.join(classes)} are read as classes. "
                "One-hot labels need the same number of marks in every cell."
            ]
        if self._separator is not None:
            return []
        alone = set(classes)
        for separator, typed in _OTHER_SEPARATORS.items():
            combined = {name: _parts(name, separator) for name in classes if separator in name}
            labels = {part for name in classes for part in combined.get(name, [name])}
            of_known_labels = sum(alone.issuperset(parts) for parts in combined.values())
            if combined and (2 * of_known_labels >= len(combined) or 2 * len(labels) <= len(classes)):
                return [
                    f"{key}: labels such as {next(iter(combined))[:80]!r} look like several in one cell, and each "
                    f"combination counts as a class. To divide them, type: data.label_separator={typed}"
                ]
        return []

    def _divided(self, cell: str) -> list[str]:
        if self._separator == "space":
            return cell.split()
        if self._separator:
            return _parts(cell, self._separator)
        if self._has_boxes:
            return cell.split()[::_WORDS_IN_A_BOX]
        if self._divides_numbers and _NUMBERS.fullmatch(cell):
            return cell.replace(";", " ").split()
        return _parts(cell, "|")


def mark_of(text: str) -> int | None:
    """Return a one-hot mark, or None if the text is none.

    1 says that an image has a class and 0 that it has not. -1 leaves that open.
    """
    mark = _MARK_OF_WORD.get(text.lower())
    if mark is None:
        mark = whole_number(text)
    return mark if mark in (1, 0, -1) else None


def _parts(cell: str, separator: str) -> list[str]:
    return [part.strip() for part in cell.split(separator)]


def _items(cell: str) -> list[str]:
    """Return the items of a list as JSON, Python or NumPy writes it."""
    with contextlib.suppress(ValueError, RecursionError):
        return [str(item) for item in json.loads(cell) if isinstance(item, str | int | float)]
    inside = cell[1:-1].strip()
    if _NUMBERS.fullmatch(" ".join(inside.split())):
        return [number.removesuffix(".") for number in inside.replace(";", " ").split()]
    return ["".join(groups).strip() for groups in _ITEM.findall(inside)]
