"""Opens images with Pillow up to sslrun's own limit on pixels, which is above Pillow's.

Pillow's limit is one global, which belongs to the program that calls sslrun. `Image.open` always applies it, so the
reader of each format is called directly. A few readers apply it themselves: for those, it is lifted during one call,
and only for an image that exceeds it.
"""

import contextlib
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from PIL import Image
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.TgaImagePlugin import TgaImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from sslrun.data.images.mending import without_huge_metadata
from sslrun.data.images.raster import scaled

# A closed list: some of Pillow's other readers hand the file to outside programs.
_READER_OF_SIGNATURE: dict[bytes, type[ImageFile]] = {
    rb"\xff\xd8\xff": JpegImageFile,
    rb"\x89PNG": PngImageFile,
    rb"RIFF....WEBPVP8[ LX]": WebPImageFile,
    rb"II|MM": TiffImageFile,
    rb"BM": BmpImageFile,
    rb"GIF8": GifImageFile,
    rb"P[0-6fy]": PpmImageFile,
    rb"....ftyp": AvifImageFile,
    rb"....jP  |\xff\x4f\xff\x51": Jpeg2KImageFile,
    rb".[\0\1][\1-\3\x09-\x0b].{13}[\1\x08\x10\x18\x20]": TgaImageFile,  # It has no signature, only these fields.
}


def open_image(file: BinaryIO) -> ImageFile:
    """Read an image's header as `Image.open` does, whatever its size. The caller judges the size."""
    file.seek(0)
    start = file.read(24)
    if start.startswith(b"\x89PNG"):
        file = without_huge_metadata(file)
    for signature, reader in _READER_OF_SIGNATURE.items():
        if re.match(signature, start, re.DOTALL):
            with contextlib.suppress(SyntaxError, struct.error):  # The header is damaged.
                return _open_with(reader, file, start)
    raise Image.UnidentifiedImageError


def load_pixels(image: ImageFile) -> None:
    """Decode an image from `open_image`. Only TIFF's reader applies Pillow's limit at this point."""
    if isinstance(image, TiffImageFile):
        with _allowing(image.width * image.height):
            image.load()
    else:
        image.load()


def to_rgb(image: Image.Image) -> np.ndarray:
    """Return uint8 [height, width, 3]. Deep values are scaled, not clipped, and transparent pixels show white."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)[..., None]
        white = 1 if image.mode == "F" else 65535
        if "transparency" in image.info:
            values = np.where(values == image.info["transparency"], white, values)
        return scaled(values, white)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return np.array(image)


def _open_with(reader: type[ImageFile], file: BinaryIO, start: bytes) -> ImageFile:
    try:
        file.seek(0)
        with _allowing(_canvas_pixels(reader, start)):
            return reader(file)
    except Image.DecompressionBombError:  # WebP's reader gives no warning, but refuses twice the limit.
        file.seek(0)
        with _allowing(float("inf")):
            return reader(file)


def _canvas_pixels(reader: type[ImageFile], start: bytes) -> int:
    """Return the size of a GIF or a PNG, whose readers apply the limit to an animation's background, or else 0."""
    if reader is GifImageFile:
        width, height = struct.unpack_from("<HH", start, 6)
    elif reader is PngImageFile:
        width, height = struct.unpack_from(">II", start, 16)
    else:
        return 0
    return width * height


@contextlib.contextmanager
def _allowing(pixels: float) -> Iterator[None]:
    """Lift Pillow's limit within the block, if it is below this number of pixels."""
    limit = Image.MAX_IMAGE_PIXELS
    # A thread that finds the limit lifted by another restores nothing, so the caller's value always comes back.
    if limit is None or pixels <= limit:
        yield
        return
    Image.MAX_IMAGE_PIXELS = None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit
