"""Reads what an image file says before its pixels are decoded."""

import contextlib
from typing import BinaryIO, NamedTuple

import simplejpeg
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngStream

from sslrun.data.images.deep import Heic, deep_raster, jpeg_2000
from sslrun.data.images.dicom import Dicom
from sslrun.data.images.mending import png_chunks
from sslrun.data.images.npy import Npy
from sslrun.data.images.pillow import open_image
from sslrun.data.images.raster import Raster
from sslrun.data.images.signatures import START_BYTES, format_of, missing_extra
from sslrun.data.images.stored import InMemory, Stored, whole
from sslrun.data.source import GREY, RGB, Bands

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
    format = format_of(stored.read(0, START_BYTES))
    raster = _own_reader(format, stored)
    if format and raster:
        return Header(raster.size, raster.orientation, format, raster=raster)
    file = stored.open()
    image = open_image(file)
    if image.format == "PNG":
        image.info.update(_png_metadata(file))
    name = format or str(image.format)
    plain_jpeg = name == "JPEG" and image.mode in ("RGB", "L")
    bands = GREY if image.mode in ("1", "L", "LA") else RGB
    return Header(image.size, _orientation(image), name, plain_jpeg, bands, deep_raster(stored, image))


def _own_reader(format: str | None, stored: Stored) -> Raster | None:
    """Return the reader of a file whose header Pillow does not read."""
    if format == "TIFF":
        from sslrun.data.images.tiff import Tiff  # Most data sets can do without the import.

        return Tiff(stored)
    if format == "NPY":
        return Npy(stored)
    if format in ("JP2", "J2K"):
        return jpeg_2000(stored)
    command = missing_extra(format)
    if command:
        raise ValueError(f"{format} files need {command}")
    if format == "DICOM":
        return Dicom(stored)
    if format == "HEIC":
        return Heic(stored)
    return None


def _within_limit(header: Header) -> Header:
    width, height = header.size
    if not all(isinstance(side, int) and side >= 0 for side in header.size):
        raise ValueError(f"its header is damaged, and gives a size of {width!r:.20} x {height!r:.20}")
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
    for kind, start, length in png_chunks(png):
        if kind in _PNG_METADATA:
            with contextlib.suppress(SyntaxError, OSError, ValueError):  # Decoding the pixels judges the file.
                chunks.call(kind, start, length)
    return chunks.im_info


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
