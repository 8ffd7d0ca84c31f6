"""Image files to upright 8-bit RGB."""

import contextlib
import io
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from sslrun.data.source import UnreadableImage

# A closed list: some of Pillow's other readers hand the file to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
EXTENSIONS = frozenset(
    (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm")
)
_RETRY_PAUSES_S = (0.1, 1, 5)

MAX_PIXELS = 2**28
"""Above the 200 million of the largest phone cameras. It takes the place of Pillow's lower limit."""
Image.MAX_IMAGE_PIXELS = None


class _Facts(NamedTuple):
    size: tuple[int, int]
    """Width and height as stored."""
    orientation: int
    plain_jpeg: bool


class ImageFile:
    """A `Picture` in a file, recognised by content."""

    def __init__(self, path: str) -> None:
        with _blaming_the_file():
            self.content = _read(path)
            self._stored_size, self._orientation, self._plain_jpeg = self._quick_facts() or self._facts()
        width, height = self._stored_size
        if width * height > MAX_PIXELS:
            raise UnreadableImage(f"{width} x {height} pixels is above the limit of {MAX_PIXELS:,}")
        self.shape = (width, height) if self._orientation >= 5 else (height, width)
        self.reductions: tuple[int, ...] = (1, 2, 4, 8) if self._plain_jpeg else (1,)

    def pixels(self, reduction: int = 1) -> np.ndarray:
        with _blaming_the_file():
            return _upright(self._decode(reduction), self._orientation)

    def _quick_facts(self) -> _Facts | None:
        """For a JPEG without EXIF data, which spares Pillow's parser in Python."""
        if self.content.startswith(b"\xff\xd8") and not _has_exif(self.content):
            with contextlib.suppress(ValueError, KeyError):
                height, width, colors, _ = simplejpeg.decode_jpeg_header(self.content)
                return _Facts((width, height), 1, colors in ("YCbCr", "Gray", "RGB"))
        return None

    def _facts(self) -> _Facts:
        header = self._header()
        # Pillow itself turns a TIFF upright, in its size and in its pixels.
        orientation = 1 if header.format == "TIFF" else _orientation(header)
        # Cameras write MPO: a JPEG with further pictures appended.
        return _Facts(header.size, orientation, header.format in ("JPEG", "MPO") and header.mode in ("RGB", "L"))

    def _header(self) -> Image.Image:
        return Image.open(io.BytesIO(self.content), formats=FORMATS)

    def _decode(self, reduction: int) -> np.ndarray:
        width, height = self._stored_size
        if self._plain_jpeg:
            # The same pixels as Pillow's, without its two copies. Pillow judges whatever this refuses.
            with contextlib.suppress(ValueError):
                return simplejpeg.decode_jpeg(
                    self.content, min_height=-(-height // reduction), min_width=-(-width // reduction)
                )
        image = self._header()
        if reduction > 1:
            image.draft(None, (width // reduction, height // reduction))
        return _to_rgb(image)


@contextlib.contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Image.UnidentifiedImageError:
        raise UnreadableImage("not an image in a known format") from None
    except Exception as error:  # Pillow's readers raise many types for a damaged file.
        raise UnreadableImage(getattr(error, "strerror", None) or str(error) or repr(error)) from None


def _read(path: str) -> bytes:
    """Network file systems fail now and then, and a replaced image would change the run."""
    for pause in _RETRY_PAUSES_S:
        try:
            return Path(path).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
            raise
        except OSError:
            time.sleep(pause)
    return Path(path).read_bytes()


def _has_exif(jpeg: bytes) -> bool:
    """Walks the segments before the scan. Anything unusual counts as yes, which leaves the file to Pillow."""
    start = 2
    while jpeg[start : start + 2] != b"\xff\xda":
        if jpeg[start : start + 1] != b"\xff" or jpeg[start + 1 : start + 2] in (b"\xe1", b"\xff"):
            return True
        start += 2 + int.from_bytes(jpeg[start + 2 : start + 4], "big")
    return False


def _orientation(header: Image.Image) -> int:
    # PNG's getexif decodes the whole image to look for a late chunk, so ask only when one was seen.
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


def _to_rgb(image: Image.Image) -> np.ndarray:
    """Deep values are scaled, where Pillow would clip them. Transparent pixels show a white ground."""
    if image.mode == "F" or image.mode.startswith("I"):
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise ValueError(f"its values are not all between 0 and {white}")
        grey = np.rint(values * (255 / white)).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return np.stack([grey] * 3, axis=-1)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
