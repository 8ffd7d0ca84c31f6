"""Images that have been paired with their masks."""

from dataclasses import dataclass
from typing import NamedTuple

from sslrun.data.masks.classes import MaskClasses
from sslrun.data.source import Source


class Pair(NamedTuple):
    image: int
    """This is the image's index in its source."""
    mask: str
    height: int
    width: int


@dataclass(frozen=True)
class MaskedImages:
    source: Source
    pairs: list[Pair]
    """These follow the source's order."""
    classes: MaskClasses


@dataclass(frozen=True)
class MaskedSplits:
    train: MaskedImages
    val: MaskedImages
    skipped: dict[str, str]
    """This maps the name of each image that could not be opened to the reason."""
    warnings: list[str]
