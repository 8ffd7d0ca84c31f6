"""Turns labels as they are written into class numbers."""

import array
import copy
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from sslrun.data.source import NO_LABEL, Labelling, Source
from sslrun.errors import UserError

_LARGEST_KEPT = 100_000
"""Whole numbers beyond this are identifiers, and not positions in a list of classes."""
_MOST_SET_ENTRIES = 2**31
"""With several labels for an image, each pair of an image and a class takes a byte."""
_MISSING = {"", "n/a", "#n/a", "nan", "null"}
_MISSING_NUMBER = {"na", "none", "-", "?"}


class Labels:
    """Collects the labels of one image after another, as texts. The empty text is no label."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}
        self._new_texts: dict[str, str] = {}
        self._count = 0
        self._given = _Pairs()
        self._ignored = _Pairs()

    def add(self, text: str) -> None:
        """Add an image with one label."""
        self._given.add(self._count, self._code(text))
        self._count += 1

    def add_several(self, texts: Iterable[str], ignored: Iterable[str] = ()) -> None:
        """Add an image with any number of labels. Whether it has the `ignored` ones is left open."""
        for text in texts:
            self._given.add(self._count, self._code(text))
        for text in ignored:
            self._ignored.add(self._count, self._code(text))
        self._count += 1

    def merge(self, image_of_row: np.ndarray) -> None:
        """Take what has been added as rows, and give each image the labels of all its rows."""
        self._count = int(image_of_row.max(initial=-1)) + 1
        for pairs in (self._given, self._ignored):
            pairs.images[:] = image_of_row[pairs.images]

    def rename(self, new_texts: dict[str, str]) -> None:
        """Read each of these texts as its new one."""
        self._new_texts = new_texts

    def forget_ignored(self) -> None:
        self._ignored = _Pairs()

    def by_name(self, min_classes: int = 1) -> Labelling:
        """Number the classes in sorted order. Fewer than `min_classes` count as none."""
        texts = [canonical(text) for text in self._texts()]
        classes = sorted(set(texts) - {""})
        if len(classes) < min_classes:
            classes = []
        return self._numbered(texts, classes)

    def by_list(self, classes: list[str]) -> Labelling:
        """Number these classes in their order. Any other text is no label."""
        return self._numbered(self._texts(), classes)

    def by_value(self) -> Labelling:
        """Do as `by_name` does, except that whole numbers are sorted as numbers and negative ones mean no label."""
        texts = [canonical(text.strip()) for text in self._texts()]
        texts = ["" if is_missing(text) else text for text in texts]
        numbers = {text: whole_number(text) for text in texts if text and text.lower() not in _MISSING_NUMBER}
        if None in numbers.values():
            return self._numbered(texts, sorted(set(texts) - {""}))
        used = sorted({number for number in numbers.values() if number is not None and number >= 0})
        labelling = self._numbered([str(numbers.get(text)) for text in texts], list(map(str, used)))
        if used and len(used) <= used[-1] < _LARGEST_KEPT:
            return labelling._replace(label_values=np.array(used, np.int64))
        return labelling

    def _texts(self) -> list[str]:
        """Return the text of each code."""
        return [self._new_texts.get(text, text) for text in self._codes]

    def _code(self, text: str) -> int:
        return self._codes.setdefault(text, len(self._codes))

    def _numbered(self, texts: list[str], classes: list[str]) -> Labelling:
        positions = _positions(texts, classes)
        images, given = self._given.with_classes(positions)
        labels = np.full(self._count, NO_LABEL, np.int64)
        labels[images] = given
        ignored = self._ignored.with_classes(positions)
        if np.array_equal(labels[images], given) and not len(ignored[0]):
            return Labelling(labels, classes)
        if self._count * len(classes) > _MOST_SET_ENTRIES:
            raise UserError(
                f"{self._count:,} images with several labels out of {len(classes):,} classes are too many: the product "
                f"may be {_MOST_SET_ENTRIES:,}.\nAdd data.label_column=none to read no labels."
            )
        labels[:] = NO_LABEL
        label_sets = np.zeros((self._count, len(classes)), bool)
        label_sets[images, given] = True
        ignored_labels = None
        if len(ignored[0]):
            ignored_labels = np.zeros_like(label_sets)
            ignored_labels[ignored] = True
            ignored_labels &= ~label_sets
        return Labelling(labels, classes, label_sets, ignored_labels)


class _Pairs:
    """Holds pairs of an image and the code of a text, in eight bytes each."""

    def __init__(self) -> None:
        self._images = array.array("i")
        self._codes = array.array("i")

    def add(self, image: int, code: int) -> None:
        self._images.append(image)
        self._codes.append(code)

    @property
    def images(self) -> np.ndarray:
        return np.frombuffer(self._images, np.intc)

    def with_classes(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the image and the class of each pair whose text names a class. `positions` has each code's class."""
        classes = positions[np.frombuffer(self._codes, np.intc)]
        known = classes != NO_LABEL
        return self.images[known], classes[known]


def match_classes(val: Source, classes: list[str], label_values: np.ndarray | None = None) -> list[str]:
    """Renumber the validation labels by class name, and say which images cannot be scored.

    `classes` and `label_values` are those of the training set.
    """
    positions = _positions(_spelt_as(classes, val.classes), classes)
    val.label_values = label_values
    if val.label_sets is not None and not classes:
        val.take_labels(Labelling(val.labels, classes))
        return ["Scores leave out the validation images: they have labels, but the training set has none."]
    if val.label_sets is not None:
        return _match_label_sets(val, classes, positions)
    # The extra entry is where NO_LABEL, as index -1, finds itself.
    renumbered = np.append(positions, NO_LABEL)
    used = [label for label in np.unique(val.labels) if label != NO_LABEL]
    unknown = [val.classes[label] for label in used if renumbered[label] == NO_LABEL]
    if classes and not used:
        val.classes = classes
        return [
            f"Scores leave out {len(val)} of {len(val)} validation images: they have no labels. Sort them into a "
            "folder for each class, or give data.val_path a list of their paths and labels."
        ]
    val.labels = renumbered[val.labels]
    val.classes = classes
    left_out = int((val.labels == NO_LABEL).sum())
    if not left_out or not (classes or len(unknown) > 1):
        return []
    examples = f" (such as {', '.join(map(repr, unknown[:3]))})" if unknown else ""
    warning = (
        f"Scores leave out {left_out} of {len(val)} validation images: they are not in a class "
        f"that the training set has{examples}."
    )
    if left_out == len(val) and all(_class_at(name, classes) is not None for name in unknown):
        warning += " If they count its sorted classes from 0, as in Caffe's val.txt, type: data.val_positions=true"
    return [warning]


def named_by_position(numbers: list[str], classes: list[str]) -> list[str]:
    """Return the names of the training classes that these validation labels count from 0."""
    names = []
    for number in numbers:
        name = _class_at(number, classes)
        if name is None:
            raise UserError(
                f"data.val_positions=true, but the validation label {number!r} is no position among the "
                f"{len(classes):,} training classes.\nCount them from 0, or leave out the key."
            )
        names.append(name)
    return names


def _class_at(number: str, classes: list[str]) -> str | None:
    position = whole_number(number)
    if position is None or not 0 <= position < len(classes):
        return None
    return classes[position]


def _match_label_sets(val: Source, classes: list[str], positions: np.ndarray) -> list[str]:
    assert val.label_sets is not None
    unknown = [val.classes[label] for label in np.flatnonzero(val.label_sets.any(axis=0) & (positions == NO_LABEL))]
    val.label_sets = _renumbered_columns(val.label_sets, positions, len(classes))
    if val.ignored_labels is not None:
        val.ignored_labels = _renumbered_columns(val.ignored_labels, positions, len(classes))
    val.classes = classes
    if not unknown:
        return []
    return [
        f"Scores leave out {len(unknown)} of the validation images' classes, which the training set lacks "
        f"(such as {', '.join(map(repr, unknown[:3]))})."
    ]


def _renumbered_columns(matrix: np.ndarray, positions: np.ndarray, classes: int) -> np.ndarray:
    images, columns = np.nonzero(matrix)
    known = positions[columns] != NO_LABEL
    renumbered = np.zeros((len(matrix), classes), bool)
    renumbered[images[known], positions[columns[known]]] = True
    return renumbered


def with_a_class_for_every_number(source: Source) -> Source:
    """Return a copy in which each whole number up to the largest label is a class, as the first releases had it."""
    if source.label_values is None:
        return source
    labels = np.append(source.label_values, NO_LABEL)[source.labels]
    classes = [str(number) for number in range(source.label_values[-1] + 1)]
    spread = copy.copy(source)
    spread.take_labels(Labelling(labels, classes))
    return spread


def _spelt_as(classes: list[str], names: list[str]) -> list[str]:
    """Return the names as `classes` spell them. A list reads the label 01 as 1, and a folder keeps its zero."""
    numbers = {whole_number(name): name for name in classes}
    if None in numbers or len(numbers) < len(classes):
        return names
    return [numbers.get(whole_number(name), name) for name in names]


def doubts_about(classes: list[str], key: str) -> list[str]:
    """Return warnings of typing slips that make one class two, or that turn numbers into names."""
    doubts = []
    spellings: dict[str, str] = {}
    for name in classes:
        other = spellings.setdefault(folded(name), name)
        if other != name:
            doubts.append(f"{key}: the labels {other!r} and {name!r} look alike, and count as two classes.")
    texts = [name for name in classes if whole_number(name) is None]
    if 0 < 2 * len(texts) <= len(classes):
        doubts.append(f"{key}: the label {texts[0]!r} is not a whole number, so all labels are read as names.")
    return doubts[:3]


def folded(name: str) -> str:
    """Return what is left of a name without the differences that are mostly slips of typing."""
    return unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".,;")


def is_missing(text: str) -> bool:
    return text.lower() in _MISSING


def canonical(name: str) -> str:
    # macOS may store an accent as a separate character.
    return unicodedata.normalize("NFC", name)


def _positions(texts: list[str], classes: list[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers.get(text, NO_LABEL) for text in texts], np.int64)


def whole_number(text: str) -> int | None:
    """Return the whole number that a label spells, or None.

    A column with gaps is often saved as 3.0 or 3,0, and NumPy writes 3.000e+00. But 3.000 may be 3,000.
    """
    match = re.fullmatch(r"([+-]?\d{1,18})([.,]00?|\.0{4,})?", text)
    if match:
        return int(match[1])
    if re.fullmatch(r"-?\d\.\d+[eE]\+0?\d", text) and float(text).is_integer():
        return int(float(text))
    return None
