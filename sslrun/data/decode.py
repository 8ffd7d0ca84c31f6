"""Image files to upright 8-bit RGB."""

import contextlib
import errno
import io
import os
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from sslrun.data.source import UnreadableImage

if TYPE_CHECKING:
    from sslrun.data.tiff import Tiff

# A closed list: some of Pillow's other readers hand the file to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_LOST_JPEG_DATA = ("premature end", "bad huffman code", "instead of rst")
_RETRY_PAUSES_S = (0.1, 1, 5)
_LASTING_ERRORS = (
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EACCES,
    errno.EPERM,
    errno.ELOOP,
    errno.ENAMETOOLONG,
)

MAX_PIXELS = 2**28
"""Above the 200 million of the largest phone cameras. It takes the place of Pillow's lower limit."""
Image.MAX_IMAGE_PIXELS = None
_LARGE_FILE = 2**26
"""From this size, a file's header is judged before the rest is read."""


class _Facts(NamedTuple):
    size: tuple[int, int]
    """Width and height as stored."""
    orientation: int
    format: str
    plain_jpeg: bool = False
    tiff: "Tiff | None" = None


class EncodedImage:
    """A `Picture` from the bytes of a file, recognised by content."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        with blaming_the_file():
            self._facts = facts = _within_limit(_quick_facts(content) or _facts(io.BytesIO(content)))
        self.format = facts.format
        width, height = facts.size
        self.shape = (width, height) if facts.orientation >= 5 else (height, width)
        self.reductions: tuple[int, ...] = (1, 2, 4, 8) if facts.format == "JPEG" else (1,)

    def pixels(self, reduction: int = 1) -> np.ndarray:
        with blaming_the_file():
            return self._decode(reduction)

    def _decode(self, reduction: int) -> np.ndarray:
        (width, height), orientation, _, plain_jpeg, tiff = self._facts
        if self.format == "JPEG":
            # The same pixels as Pillow's, without its two copies. Pillow judges what this refuses for other reasons,
            # but would paint missing data grey. So a CMYK file, whose colours are left to it, passes here too.
            try:
                sides = {"min_height": -(-height // reduction), "min_width": -(-width // reduction)}
                pixels = simplejpeg.decode_jpeg(self.content, "RGB" if plain_jpeg else "CMYK", **sides)
                if plain_jpeg:
                    return _upright(pixels, orientation)
            except ValueError as error:
                if any(sign in str(error).lower() for sign in _LOST_JPEG_DATA):
                    raise ValueError(f"the JPEG is truncated or damaged ({error})") from None
        if tiff and not tiff.suits_pillow:
            return _upright(_scaled(tiff.values(), tiff.white), orientation)
        image = Image.open(io.BytesIO(self.content), formats=FORMATS)
        if reduction > 1:
            image.draft(None, (max(1, width // reduction), max(1, height // reduction)))
        if self.format == "PNG" and image.mode in ("L", "RGB") and "transparency" in image.info:
            return _upright(_keyed_png(image, self.content), orientation)
        # Pillow itself turns a TIFF upright.
        return _upright(to_rgb(image), 1 if tiff else orientation)


class ImageFile(EncodedImage):
    def __init__(self, path: str) -> None:
        with blaming_the_file():
            content = retried(lambda: _read(path))
        super().__init__(content)


@contextlib.contextmanager
def blaming_the_file() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Image.UnidentifiedImageError:
        raise UnreadableImage("not an image in a known format") from None
    except Exception as error:  # Pillow's readers raise many types for a damaged file.
        raise UnreadableImage(getattr(error, "strerror", None) or str(error) or repr(error)) from None


def retried(read: Callable[[], bytes]) -> bytes:
    """Network file systems fail now and then, and a replaced image would change the run."""
    for pause in _RETRY_PAUSES_S:
        try:
            return read()
        except OSError as error:
            if error.errno is None or error.errno in _LASTING_ERRORS:
                raise
            time.sleep(pause)
    return read()


def _read(path: str) -> bytes:
    # Opening a pipe would wait for ever.
    with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        if os.fstat(file.fileno()).st_size > _LARGE_FILE:
            _within_limit(_facts(file))
            file.seek(0)
        return file.readall() or b""


def _quick_facts(content: bytes) -> _Facts | None:
    """For a JPEG without EXIF data, which spares Pillow's parser in Python."""
    if not content:
        raise ValueError("the file is empty")
    if content.startswith(b"\xff\xd8") and not _has_exif(content):
        with contextlib.suppress(ValueError, KeyError):
            height, width, colors, _ = simplejpeg.decode_jpeg_header(content)
            return _Facts((width, height), 1, "JPEG", colors in ("YCbCr", "Gray", "RGB"))
    return None


def _facts(file: BinaryIO) -> _Facts:
    start = file.read(4)
    file.seek(0)
    if start in _TIFF_STARTS:
        from sslrun.data.tiff import Tiff  # Most data sets can do without the import.

        tiff = Tiff(file)
        return _Facts(tiff.size, tiff.orientation, "TIFF", tiff=tiff)
    header = Image.open(file, formats=FORMATS)
    if header.format == "PNG" and (exif := _late_exif(file)):
        header.info.setdefault("exif", exif)
    # Cameras write MPO: a JPEG with further pictures appended.
    name = "JPEG" if header.format == "MPO" else str(header.format)
    return _Facts(header.size, _orientation(header), name, name == "JPEG" and header.mode in ("RGB", "L"))


def _within_limit(facts: _Facts) -> _Facts:
    width, height = facts.size
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} x {height} pixels is above the limit of {MAX_PIXELS:,}")
    if not width * height:
        raise ValueError("it has no pixels")
    return facts


def _has_exif(jpeg: bytes) -> bool:
    """Walks the segments before the scan. Anything unusual counts as yes, which leaves the file to Pillow."""
    start = 2
    while jpeg[start : start + 2] != b"\xff\xda":
        if jpeg[start : start + 1] != b"\xff" or jpeg[start + 1 : start + 2] in (b"\xe1", b"\xff"):
            return True
        start += 2 + int.from_bytes(jpeg[start + 2 : start + 4], "big")
    return False


def _late_exif(png: BinaryIO) -> bytes:
    """Pillow's header ends at the pixels, and some writers put this chunk after them."""
    png.seek(8)
    while len(start := png.read(8)) == 8 and start[4:].isalpha():
        length = int.from_bytes(start[:4], "big")
        if start[4:] == b"eXIf":
            return png.read(min(length, 2**16))
        png.seek(length + 4, os.SEEK_CUR)
    return b""


def _orientation(header: Image.Image) -> int:
    # Without this entry, PNG's getexif would decode the whole image.
    if "exif" not in header.info:
        return 1
    try:
        orientation = header.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, OSError, ValueError):  # Damaged metadata leaves the pixels usable.
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation >= 5:
        pixels = pixels.transpose(1, 0, 2)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels


def to_rgb(image: Image.Image) -> np.ndarray:
    """Deep values are scaled, where Pillow would clip them. Transparent pixels show a white ground."""
    if image.mode == "F" or image.mode.startswith("I"):
        values, white = np.asarray(image)[..., None], 1 if image.mode == "F" else 65535
        if "transparency" in image.info:
            values = np.where(values == image.info["transparency"], white, values)
        return _scaled(values, white)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _keyed_png(image: Image.Image, content: bytes) -> np.ndarray:
    """One stored colour is transparent. Pillow compares it with pixels that it has already made 8 bits deep."""
    bits, key, pixels = content[24], np.array(image.info.pop("transparency")), np.array(image.convert("RGB"))
    stored = pixels.astype(np.uint16)
    if bits == 16:
        low_bytes = Image.open(io.BytesIO(content), formats=("PNG",))
        low_bytes.tile = [tile._replace(args="RGB;16L") for tile in low_bytes.tile]
        stored = stored << 8 | np.asarray(low_bytes)
    else:
        stored //= 255 // (2**bits - 1)
    pixels[(stored == key).all(axis=-1)] = 255
    return pixels


def _scaled(values: np.ndarray, white: int) -> np.ndarray:
    """From [height, width, 1 or 3]. Values that would round to beyond black or white have an unknown scale."""
    levels = np.rint(values * (255 / white))
    if not (levels.min() >= 0 and levels.max() <= 255):
        raise ValueError(f"its values are not all between 0 and {white}")
    return levels.astype(np.uint8).repeat(3 // values.shape[-1], axis=-1)
