"""The classes of a segmentation, found in its masks or listed in a file."""

from dataclasses import dataclass

import numpy as np

from sslrun.data.masks.class_list import ListedClass
from sslrun.data.masks.values import spelled
from sslrun.errors import UserError

MOST_CLASSES = 1024
"""This is above the 847 of ADE20K's full vocabulary. Masks with more values were blurred or compressed."""

_IGNORED_NAME = "ignore"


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


def classes_of_list(listed: list[ListedClass], in_colour: bool, ignore_index: int | None) -> MaskClasses:
    """Return the listed classes. Where one has a number and a colour, the kind of the masks decides."""
    names: dict[int, str] = {}
    for name, number, colour in listed:
        value = number
        if number is None or (in_colour and colour is not None):
            value = colour
        assert value is not None
        if value in names:
            raise UserError(
                f"data.mask_classes: {names[value]!r} and {name!r} both have the value {spelled(value)}.\n"
                "Give each value one line."
            )
        names[value] = name
    if len(names) > MOST_CLASSES:
        raise UserError(f"data.mask_classes lists {len(names):,} classes, above the limit of {MOST_CLASSES:,}.")
    return _classes(names, ignore_index)


def _classes(names: dict[int, str], ignore_index: int | None) -> MaskClasses:
    ignored = {value for value, name in names.items() if name.lower() == _IGNORED_NAME}
    if ignore_index is not None:
        ignored.add(ignore_index)
    counted = [value for value in names if value not in ignored]
    return MaskClasses(counted, [names[value] for value in counted], sorted(ignored))
