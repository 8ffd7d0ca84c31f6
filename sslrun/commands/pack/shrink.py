"""Makes the bytes that a pack stores for an image."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from sslrun.commands.pack.shrink_bands import as_tiff, shrunk_bands
from sslrun.data.config import DataConfig, PackConfig
from sslrun.data.images.decode import EncodedImage
from sslrun.data.source import Picture, Source, bands_of, values_of

_LONGEST_JPEG_SIDE = 65_500
_EXTENSIONS = {"JPEG": "jpg", "DICOM": "dcm"}


class Stored(NamedTuple):
    content: bytes
    extension: str
    original_bytes: int
    too_large: bool = False
    """The image is larger than `pack.shorter_side`, and could not be shrunk."""


def stored_form(config: PackConfig, data: DataConfig, source: Source, index: int) -> Stored:
    """Return the file itself or its shrunk form. It is always decoded, so that a pack holds only readable images."""
    picture = source.open(index)
    shape = picture.shape
    if config.shorter_side is not None and min(shape) > config.shorter_side:
        height, width = (round(side * config.shorter_side / min(shape)) for side in shape)
        shape = (height, width)
    keeps_bands = not bands_of(picture).ordinary or data.channels not in ("auto", "rgb")
    # No other format could hold a DICOM file's window and tables.
    if isinstance(picture, EncodedImage) and (shape == picture.shape or picture.format == "DICOM"):
        if keeps_bands:
            picture.values()
        else:
            picture.pixels(picture.reductions[-1])
        content = picture.content
        return Stored(
            content, _EXTENSIONS.get(picture.format, picture.format.lower()), len(content), shape != picture.shape
        )
    if keeps_bands:
        return _with_all_bands(picture, shape, data.nodata)
    return _in_rgb(picture, shape, config.quality)


def _with_all_bands(picture: Picture, shape: tuple[int, int], given_nodata: float | None) -> Stored:
    values = values_of(picture)
    original_bytes = _original_bytes(picture, values)
    bands = bands_of(picture)
    nodata = bands.nodata if given_nodata is None else given_nodata
    if shape != picture.shape:
        values = shrunk_bands(values, shape, nodata)
    return Stored(as_tiff(values, nodata, bands.bits), "tiff", original_bytes)


def _in_rgb(picture: Picture, shape: tuple[int, int], quality: int) -> Stored:
    # A reduced decoding pads the edges, so a JPEG would shrink to other pixels than a PNG of the same picture.
    pixels = picture.pixels()
    original_bytes = _original_bytes(picture, pixels)
    image = Image.fromarray(np.ascontiguousarray(pixels)).resize(shape[::-1], Image.Resampling.LANCZOS)
    if shape == picture.shape or max(shape) > _LONGEST_JPEG_SIDE:
        return Stored(_encoded(image, format="PNG"), "png", original_bytes)
    return Stored(_encoded(image, format="JPEG", quality=quality), "jpg", original_bytes)


def _original_bytes(picture: Picture, decoded: np.ndarray) -> int:
    return picture.file_size if isinstance(picture, EncodedImage) else decoded.nbytes


def _encoded(image: Image.Image, format: str, **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()
