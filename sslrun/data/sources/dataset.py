"""A Python object with `__len__` and `__getitem__`, such as a torch Dataset."""

import contextlib
import traceback
from typing import Any

import numpy as np

from sslrun.data.source import NO_LABEL, Picture, Source, UnreadableImage
from sslrun.data.sources.dataset_items import Item, Label, WrongItem
from sslrun.errors import UserError, brief
from sslrun.runtime.shortages import is_the_machines_fault


class DatasetSource(Source):
    """It starts without labels. Whoever opens it finds them, and sets `given_labels`, `labels` and `classes`."""

    def __init__(self, dataset: Any, argument: str) -> None:
        """`argument` is what messages call the Dataset."""
        super().__init__(np.full(len(dataset), NO_LABEL, np.int64), [])
        self.dataset = dataset
        self.argument = argument
        self.given_labels: list[Label] = []
        """Each label as the Dataset gives it. An item that turns out to have another is refused."""
        self.gives_paths = False
        """Whether reports should call an image by its path, and not by its index."""

    def name(self, index: int) -> str:
        if self.gives_paths:
            with contextlib.suppress(UnreadableImage):
                return self.item(index).path or self._subscript(index)
        return self._subscript(index)

    def _subscript(self, index: int) -> str:
        return f"{self.argument}[{index}]"

    def open(self, index: int) -> Picture:
        return self.item(index).picture()

    def content(self, index: int) -> bytes:
        return self.item(index).content()

    def item(self, index: int) -> Item:
        """Return the checked item. Raise UnreadableImage for a damaged file, and UserError for any other fault."""
        index = int(index)
        try:
            item = Item(self._fetch(index))
        except WrongItem as error:
            raise UserError(f"{self._subscript(index)} {error}") from None
        if self.given_labels and item.label != self.given_labels[index]:
            raise UserError(
                f"{self._subscript(index)} has the label {item.label!r}, where {self.given_labels[index]!r} was "
                "expected from its `targets`, from an earlier reading or from the other items.\n"
                "Make `targets` agree with the items, or remove it. Give every item as a pair if any has a label."
            )
        return item

    def _fetch(self, index: int) -> Any:
        try:
            return self.dataset[index]
        except Exception as error:
            if is_the_machines_fault(error):
                raise
            if _is_damaged_file(error):
                raise UnreadableImage(brief(error)) from None
            # The first frame is this one.
            frames = error.__traceback__ and error.__traceback__.tb_next
            details = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
            cause = f"{self._subscript(index)} raised {type(error).__name__}: {brief(error)}"
            raise UserError(f"{cause}\n{details}") from None


def _is_damaged_file(error: Exception) -> bool:
    """Return whether Pillow has raised this, about a file that the Dataset asked it to read."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    # Pillow raises SyntaxError for a broken PNG.
    return isinstance(error, OSError | SyntaxError) and frame.f_globals.get("__name__", "").startswith("PIL.")
