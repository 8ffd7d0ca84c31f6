"""Reads what an image file says before its pixels are decoded."""

import contextlib
from typing import BinaryIO, NamedTuple

import simplejpeg
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngStream

from sslrun.data.images.npy import Npy
from sslrun.data.images.pillow import open_image
from sslrun.data.images.raster import Raster
from sslrun.data.images.stored import InMemory, Stored, whole
from sslrun.data.source import GREY, RGB, Bands

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_METADATA = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_ORIENTATION_HOLDERS = {"exif", "Raw profile type exif", "XML:com.adobe.xmp", "xmp"}
"""Pillow's `exif_transpose` looks for the orientation in these entries of an image's `info`."""

MAX_PIXELS = 2**28
"""This is above the 200 million of the largest phone cameras, and takes the place of Pillow's lower limit."""


class Header(NamedTuple):
    size: tuple[int, int]
    """The size is the width and height as stored, before the image is turned upright."""
    orientation: int
    format: str
    plain_jpeg: bool = False
    """This is true of a JPEG in colour or grey, and false of one in CMYK."""
    bands: Bands = RGB
    """These are the bands of a file without a raster."""
    raster: Raster | None = None
    """This reads a file that may have more than Pillow gives."""


def read_header(stored: Stored) -> Header:
    if not stored.size:
        raise ValueError("the file is empty")
    return _within_limit(_quick_header(stored) or _parsed(stored))


def _quick_header(stored: Stored) -> Header | None:
    """Return the header of a JPEG without EXIF data, which spares Pillow's parser in Python, or else None."""
    if not isinstance(stored, InMemory):
        return None
    content = whole(stored)
    if content.startswith(b"\xff\xd8") and not _has_exif(content):
        with contextlib.suppress(ValueError, KeyError):
            height, width, colors, _ = simplejpeg.decode_jpeg_header(content)
            bands = GREY if colors == "Gray" else RGB
            return Header((width, height), 1, "JPEG", colors in ("YCbCr", "Gray", "RGB"), bands)
    return None


def _parsed(stored: Stored) -> Header:
    start = stored.read(0, 132)
    if start.startswith(_TIFF_STARTS):
        from sslrun.data.images.tiff import Tiff  # Most data sets can do without the import.

        return _of_raster("TIFF", Tiff(stored))
    if start.startswith(b"\x93NUMPY"):
        return _of_raster("NPY", Npy(stored))
    file = stored.open()
    image = open_image(file)
    if image.format == "PNG":
        image.info.update(_png_metadata(file))
    name = str(image.format)
    bands = GREY if image.mode in ("1", "L", "LA") else RGB
    return Header(image.size, _orientation(image), name, name == "JPEG" and image.mode in ("RGB", "L"), bands)


def _of_raster(format: str, raster: Raster) -> Header:
    return Header(raster.size, raster.orientation, format, raster=raster)


def _within_limit(header: Header) -> Header:
    width, height = header.size
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} x {height} pixels is above the limit of {MAX_PIXELS:,}")
    if not width * height:
        raise ValueError("it has no pixels")
    return header


def _has_exif(jpeg: bytes) -> bool:
    """Return whether EXIF data precedes the scan. Anything unusual counts as yes, which leaves the file to Pillow."""
    start = 2
    while jpeg[start : start + 2] != b"\xff\xda":
        if jpeg[start : start + 1] != b"\xff" or jpeg[start + 1 : start + 2] in (b"\xe1", b"\xff"):
            return True
        start += 2 + int.from_bytes(jpeg[start + 2 : start + 4], "big")
    return False


def _png_metadata(png: BinaryIO) -> dict:
    """Return a PNG's EXIF data and texts. Pillow's header ends at the pixels, and they may follow those."""
    chunks = PngStream(png)
    position = 8
    while True:
        png.seek(position)
        start = png.read(8)
        if len(start) < 8 or not start[4:].isalpha() or start[4:] == b"IEND":
            return chunks.im_info
        length = int.from_bytes(start[:4], "big")
        if start[4:] in _PNG_METADATA:
            with contextlib.suppress(SyntaxError, OSError, ValueError):  # Decoding the pixels judges the file.
                chunks.call(start[4:], position + 8, length)
        position += length + 12


def _orientation(image: Image.Image) -> int:
    if _ORIENTATION_HOLDERS.isdisjoint(image.info):
        return 1
    try:
        # PNG's own getexif would decode the whole image.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, OSError, ValueError):  # Damaged metadata leaves the pixels usable.
        return 1
    if isinstance(orientation, int) and 1 <= orientation <= 8:
        return orientation
    return 1
