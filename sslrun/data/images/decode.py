"""Decodes image files to upright 8-bit RGB, or to their bands at full depth."""

import contextlib
import io
import math
from collections.abc import Iterator

import numpy as np
import simplejpeg
from PIL import Image

from sslrun.data.images.header import read_header
from sslrun.data.images.mending import with_end_marker
from sslrun.data.images.pillow import load_pixels, open_image, to_rgb
from sslrun.data.images.raster import MAX_BANDS, require_within_limit
from sslrun.data.images.stored import LARGE_FILE, InMemory, Stored, retried, stored_file, whole
from sslrun.data.source import Bands, Region, UnreadableImage, Window, cut
from sslrun.runtime.shortages import is_the_machines_fault

_LOST_JPEG_DATA = ("premature end", "bad huffman code", "instead of rst")
_AT_ODDS = "its pixels do not agree with its header"
"""One library may read the header and another the pixels, and each makes its own sense of a damaged file."""
_HUGE_FILE = 2**30


class _NoEndMarker(ValueError):
    """A JPEG's bytes end before its end marker, which may be all that it lacks."""


class EncodedImage:
    """A `Picture` that decodes the bytes of a file, whose format it recognises by content."""

    def __init__(self, content: bytes | Stored) -> None:
        self._stored = InMemory(content) if isinstance(content, bytes) else content
        with blaming_the_file():
            header = read_header(self._stored)
        self._header = header
        self.format = header.format
        self.file_size = self._stored.size
        width, height = header.size
        self.shape = (height, width)
        if header.orientation >= 5:  # These EXIF orientations swap the axes.
            self.shape = (width, height)
        self.reductions: tuple[int, ...] = (1,)
        if header.format == "JPEG":
            self.reductions = (1, 2, 4, 8)

    @property
    def content(self) -> bytes:
        with blaming_the_file():
            return whole(self._stored)

    def identity(self) -> bytes:
        """Return the file's bytes, or of a file that would fill the memory those of its start, middle and end."""
        size = self._stored.size
        if size <= _HUGE_FILE:
            return self.content
        with blaming_the_file():
            return b"".join(self._stored.read(start, LARGE_FILE) for start in (0, size // 2, size - LARGE_FILE))

    @property
    def bands(self) -> Bands:
        if self._header.raster is None:
            return self._header.bands
        with blaming_the_file():
            bands = self._header.raster.bands
        if bands.count < 1:
            raise UnreadableImage("its header is damaged, and gives no bands")
        if bands.count > MAX_BANDS and not bands.ordinary:
            raise UnreadableImage(f"it has {bands.count:,} bands, and the limit is {MAX_BANDS}")
        return bands

    def pixels(self, reduction: int = 1) -> np.ndarray:
        with blaming_the_file():
            try:
                pixels = self._decode(reduction)
            except _NoEndMarker:
                mended = with_end_marker(whole(self._stored))
                if mended is None:
                    raise
                pixels = EncodedImage(mended)._decode(reduction)
        if reduction == 1 and pixels.shape != (*self.shape, 3):
            raise UnreadableImage(_AT_ODDS)
        return pixels

    def values(self, box: Region | None = None, window: Window = None) -> np.ndarray:
        header = self._header
        bands = self.bands
        if header.raster is None or header.raster.is_only_pixels:
            return cut(self.pixels(), box)[..., : bands.count]
        box = box or (0, 0, *self.shape)
        with blaming_the_file():
            stored_box = _as_stored(box, self.shape, header.orientation)
            _, _, height, width = stored_box if header.raster.reads_boxes else header.raster.whole_box
            require_within_limit(height, width, bands.count)
            values = _upright(header.raster.values(stored_box, window), header.orientation)
        if values.shape != (*box[2:], bands.count):
            raise UnreadableImage(_AT_ODDS)
        return values

    def _decode(self, reduction: int) -> np.ndarray:
        width, height = self._header.size
        orientation = self._header.orientation
        plain_jpeg = self._header.plain_jpeg
        raster = self._header.raster
        if plain_jpeg:
            pixels = self._jpeg("RGB", reduction)
            if pixels is not None:
                return _upright(pixels, orientation)
        if self.format == "JPEG" and not plain_jpeg:
            # Pillow knows CMYK's conventions, but would paint missing data grey. The coarsest decoding finds that.
            self._jpeg("CMYK", self.reductions[-1])
        if raster and not raster.suits_pillow:
            return _upright(raster.pixels(), orientation)
        content = whole(self._stored)
        image = open_image(io.BytesIO(content))
        if reduction > 1:
            image.draft(None, (max(1, width // reduction), max(1, height // reduction)))
        if self.format == "PNG" and image.mode in ("L", "RGB") and "transparency" in image.info:
            return _upright(_keyed_png(image, content), orientation)
        load_pixels(image)
        if self.format == "TIFF":  # Pillow itself turns a TIFF upright.
            return to_rgb(image)
        return _upright(to_rgb(image), orientation)

    def _jpeg(self, colors: str, reduction: int) -> np.ndarray | None:
        """Decode to the same pixels as Pillow, without its two copies. None leaves the file for Pillow to judge."""
        width, height = (math.ceil(side / reduction) for side in self._header.size)
        try:
            return simplejpeg.decode_jpeg(whole(self._stored), colors, min_height=height, min_width=width)
        except ValueError as error:
            message = f"the JPEG is truncated or damaged ({error})"
            if "premature end of jpeg file" in str(error).lower():
                raise _NoEndMarker(message) from None
            if any(sign in str(error).lower() for sign in _LOST_JPEG_DATA):
                raise ValueError(message) from None
            return None


class ImageFile(EncodedImage):
    def __init__(self, path: str) -> None:
        with blaming_the_file():
            stored = retried(lambda: stored_file(path))
        super().__init__(stored)


@contextlib.contextmanager
def blaming_the_file() -> Iterator[None]:
    """Turn any failure of reading or decoding within the block into UnreadableImage, unless it is a shortage."""
    try:
        yield
    except Image.UnidentifiedImageError:
        raise UnreadableImage("not an image in a known format") from None
    except Exception as error:  # Pillow's readers raise many types for a damaged file.
        if is_the_machines_fault(error):
            raise
        raise UnreadableImage(getattr(error, "strerror", None) or str(error) or repr(error)) from None


def _as_stored(box: Region, shape: tuple[int, int], orientation: int) -> Region:
    """Return the box of the stored image that `_upright` turns into this box of an upright image of `shape`."""
    top, left, height, width = box
    if orientation in (2, 3, 6, 7):
        left = shape[1] - left - width
    if orientation in (3, 4, 7, 8):
        top = shape[0] - top - height
    if orientation >= 5:
        return (left, top, width, height)
    return (top, left, height, width)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an EXIF orientation."""
    if orientation >= 5:
        pixels = pixels.transpose(1, 0, 2)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels


def _keyed_png(image: Image.Image, content: bytes) -> np.ndarray:
    """Decode a PNG in which one stored colour is transparent.

    Pillow would compare that colour with pixels that it has already made 8 bits deep.
    """
    bits = content[24]
    key = np.array(image.info.pop("transparency"))
    pixels = np.array(image.convert("RGB"))
    stored = pixels.astype(np.uint16)
    if bits == 16:
        low_bytes = open_image(io.BytesIO(content))
        low_bytes.tile = [tile._replace(args="RGB;16L") for tile in low_bytes.tile]
        stored = stored << 8 | np.asarray(low_bytes)
    else:
        stored //= 255 // (2**bits - 1)
    pixels[(stored == key).all(axis=-1)] = 255
    return pixels
