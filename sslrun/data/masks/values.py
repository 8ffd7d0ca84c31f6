"""Reads a mask as one integer for each pixel, its value.

An index or palette mask holds the values themselves. In a colour mask a grey pixel has its level as its value, so an
index mask that was saved as RGB reads as it did before. Any other colour has a value above all indices.
"""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from sslrun.data.images.decode import ImageFile, blaming_the_file
from sslrun.data.images.pillow import load_pixels, open_image
from sslrun.data.source import UnreadableImage

_FIRST_COLOUR = 2**24

Colour = tuple[int, int, int]


class Mask(NamedTuple):
    values: np.ndarray
    """These are int32 [height, width], upright."""
    palette: list[int] | None
    """A palette mask shows its values in these colours, with three numbers for each."""


def read_mask(path: str) -> Mask:
    """Return the mask in a file, or raise UnreadableImage."""
    file = ImageFile(path)
    if file.format == "JPEG":
        raise UnreadableImage("it is a JPEG, whose compression alters the values; save the original as PNG")
    bands = file.bands
    # Pillow would take the first page of a stack, or the first sample of a pixel, and say nothing.
    if file.format == "TIFF" and bands.count > 1 and not bands.ordinary and not _is_colour_tiff(file):
        raise UnreadableImage(f"it has {bands.count} bands; save one band that holds each pixel's class")
    with blaming_the_file():
        image = open_image(io.BytesIO(file.content))
        load_pixels(image)
        upright = ImageOps.exif_transpose(image)
        return Mask(_values_in(upright), upright.getpalette() if upright.mode == "P" else None)


def _is_colour_tiff(file: ImageFile) -> bool:
    try:
        return file.bands.count <= 4 and open_image(io.BytesIO(file.content)).mode in ("RGB", "RGBA")
    except OSError:
        return False


def _values_in(image: Image.Image) -> np.ndarray:
    if image.mode in ("RGB", "RGBA", "LA"):
        red, green, blue, alpha = np.asarray(image.convert("RGBA"), np.int32).transpose(2, 0, 1)
        # A drawing program leaves the background transparent, over any colour.
        return np.where(alpha == 0, 0, value_of_colour(red, green, blue))
    stored = np.asarray(image)
    if stored.ndim != 2:
        raise ValueError(f"its mode is {image.mode}, which is neither indices nor RGB")
    if not (np.isfinite(stored).all() and (stored == np.floor(stored)).all() and stored.max() < _FIRST_COLOUR):
        raise ValueError("its values are not all whole numbers")
    return stored.astype(np.int32)


def value_of_colour(red: np.ndarray | int, green: np.ndarray | int, blue: np.ndarray | int) -> np.ndarray:
    is_grey = (red == green) & (green == blue)
    return np.where(is_grey, red, _FIRST_COLOUR | red << 16 | green << 8 | blue).astype(np.int32)


def is_colour(value: int) -> bool:
    return value >= _FIRST_COLOUR


def colour_of(value: int) -> Colour:
    """Return the colour that has this value in a colour mask."""
    if is_colour(value):
        return (value >> 16 & 255, value >> 8 & 255, value & 255)
    level = min(max(value, 0), 255)
    return (level, level, level)


def spelled(value: int) -> str:
    """Return a value as the user knows it: a number, or a colour such as (128, 0, 0)."""
    if is_colour(value):
        return str(colour_of(value))
    return str(value)
