"""Defines what the rest of the pipeline needs from a set of images."""

import abc
from typing import Literal, NamedTuple, Protocol

import numpy as np

NO_LABEL = -1
_ALL = slice(None)


class UnreadableImage(Exception):
    """An image cannot be read or decoded. The message gives the reason."""


Region = tuple[int, int, int, int]
"""A region is the top, left, height and width of a box, in pixels."""
Window = Literal["file"] | tuple[float, float] | None
"""A DICOM image is seen through no window, through the one that its file names, or through a centre and a width."""


class Bands(NamedTuple):
    """These are the bands that `values` gives. A file's alpha channel is no band."""

    count: int  # type: ignore[assignment]
    dtype: np.dtype
    ordinary: bool
    """An ordinary image is a picture of at most 8 bits, for which `pixels` is enough.

    It mostly has 1 or 3 bands of uint8. But an array's 2 or 4 channels, and a file's grey pages, count as bands.
    """
    nodata: float | None = None
    """The file marks pixels without data by this value."""
    bits: int | None = None
    """The file says that its integers use only this many bits of their type."""
    takes_window: bool = False
    """A window changes the values, as it does only for DICOM. `nodata` holds for those without one."""
    in_pages: bool = False
    """The bands are the pages of a file. If it is ordinary, `pixels` shows only the first."""

    @property
    def white(self) -> int:
        """Return the value that is white if the image uses the whole range of its type."""
        if self.dtype.kind == "f":
            return 1
        return 2 ** (self.bits or 8 * self.dtype.itemsize - (self.dtype.kind == "i")) - 1


GREY = Bands(1, np.dtype(np.uint8), ordinary=True)
RGB = Bands(3, np.dtype(np.uint8), ordinary=True)


class Picture(Protocol):
    """An image whose size is known before it is decoded, so that its crops can choose the resolution.

    One with more than 8-bit RGB also has `bands` and `values`, which `bands_of` and `values_of` describe.
    """

    @property
    def shape(self) -> tuple[int, int]:
        """Return the height and width of the upright image."""

    @property
    def reductions(self) -> tuple[int, ...]:
        """Return the factors by which decoding can shrink the image, in ascending order from 1."""

    def pixels(self, reduction: int = 1) -> np.ndarray:
        """Return upright RGB as uint8 [height, width, 3], each side divided by `reduction` and rounded up."""


def bands_of(picture: Picture) -> Bands:
    """Return a picture's bands without decoding it, or raise UnreadableImage."""
    return getattr(picture, "bands", RGB)


def values_of(picture: Picture, box: Region | None = None, window: Window = None) -> np.ndarray:
    """Return the upright picture, or a box of it, as [height, width, bands] in its own type, or raise UnreadableImage.

    A window applies only to DICOM images, and turns them into floats from 0 to 1.
    The result may share memory with the picture, and may have any strides.
    """
    if hasattr(picture, "values"):
        return picture.values(box, window)
    return cut(picture.pixels(), box)


def cut(values: np.ndarray, box: Region | None) -> np.ndarray:
    if box is None:
        return values
    top, left, height, width = box
    return values[top : top + height, left : left + width]


class Decoded:
    """A `Picture` that holds its pixels in memory, once for each reduction."""

    __slots__ = ("_levels", "bands", "reductions", "shape")

    def __init__(self, levels: dict[int, np.ndarray], bands: Bands = RGB) -> None:
        """`bands` is RGB, or GREY if the three channels of the pixels are equal."""
        self._levels = levels
        self.bands = bands
        self.reductions = tuple(levels)
        self.shape: tuple[int, int] = levels[1].shape[:2]

    def pixels(self, reduction: int = 1) -> np.ndarray:
        return self._levels[reduction]

    def values(self, box: Region | None = None, window: Window = None) -> np.ndarray:
        return cut(self._levels[1], box)[..., : self.bands.count]


def decoded_bytes(picture: Picture) -> bytes:
    """Return what stands for a picture that has no file: its pixels, or its values if it cannot be shown in RGB."""
    try:
        return picture.pixels().tobytes()
    except UnreadableImage:
        return values_of(picture).tobytes()


class Labelling(NamedTuple):
    """These are the labels of a set of images. `Source` describes the fields."""

    labels: np.ndarray
    classes: list[str]
    label_sets: np.ndarray | None = None
    ignored_labels: np.ndarray | None = None
    label_values: np.ndarray | None = None


class Source(abc.ABC):
    """A source holds images and their labels in a fixed order."""

    in_memory = False
    digest: str | None = None
    """Where no index lists the images, this stands for them and their labels."""
    label_sets: np.ndarray | None = None
    """If some image has several labels, this says which classes each has, as bool [images, classes].

    `labels` is then NO_LABEL throughout, so that nothing takes one of an image's labels for its only one.
    """
    ignored_labels: np.ndarray | None = None
    """This marks, in the shape of `label_sets`, where it is left open whether an image has a class."""
    label_values: np.ndarray | None = None
    """If the labels were given as whole numbers with gaps between them, this holds the number of each class."""

    def __init__(self, labels: np.ndarray, classes: list[str]) -> None:
        self.labels = labels
        """Each image's label is a position in `classes`, or NO_LABEL."""
        self.classes = classes

    def __len__(self) -> int:
        return len(self.labels)

    def take_labels(self, other: "Source | Labelling", indices: np.ndarray | slice = _ALL) -> None:
        """Take the classes of `other`, and all that it says about the labels of these of its images."""
        self.labels, self.classes, self.label_sets, self.ignored_labels, self.label_values = labels_of(other, indices)

    @abc.abstractmethod
    def name(self, index: int) -> str:
        """Return the name by which reports refer to the image."""

    @abc.abstractmethod
    def open(self, index: int) -> Picture:
        """Return the image, not yet decoded. This and the picture's `pixels` may raise UnreadableImage."""

    def content(self, index: int) -> bytes:
        """Return the image's bytes as they are stored, which no change to decoding can alter."""
        return decoded_bytes(self.open(index))

    def spread_indices(self, count: int) -> list[int]:
        """Return at most `count` indices, evenly spread."""
        return np.unique(np.linspace(0, len(self) - 1, count).astype(int)).tolist()


def labels_of(images: Source | Labelling, indices: np.ndarray | slice = _ALL) -> Labelling:
    """Return all that is known about the labels of these images."""
    label_sets = images.label_sets
    if label_sets is not None:
        label_sets = label_sets[indices]
    ignored_labels = images.ignored_labels
    if ignored_labels is not None:
        ignored_labels = ignored_labels[indices]
    return Labelling(images.labels[indices], images.classes, label_sets, ignored_labels, images.label_values)
