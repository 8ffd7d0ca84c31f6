"""Reads the full depth of formats that have no tiles: PNG, PPM, JPEG 2000, AVIF and HEIC."""

import re
import struct
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from sslrun.data.images.pillow import open_image, to_rgb
from sslrun.data.images.raster import Raster, without_log
from sslrun.data.images.stored import InMemory, Stored, whole
from sslrun.data.source import Bands, Region, Window, cut

_HEADER_BYTES = 2**16
_GAP = rb"(?:\s|#[^\r\n]*)+"
_PPM_HEADER = re.compile(rb"P([2356])%s(\d+)%s(\d+)%s(\d+)\s" % (_GAP, _GAP, _GAP))
_SPARE_REFERENCES: list[None] = []
"""Each failure of imagecodecs' PNG decoder loses a reference to None. Python before 3.12 aborts when none is left."""


class WholeImage(Raster):
    def __init__(
        self, stored: Stored, size: tuple[int, int], bands: Bands, decode: Callable[[bytes], np.ndarray]
    ) -> None:
        """`decode` turns the file into its samples, of which any alpha comes last."""
        self._stored = stored
        self.size = size
        self._bands = bands
        self._decode = decode

    @property
    def bands(self) -> Bands:
        return self._bands

    @without_log("imagecodecs")
    def values(self, box: Region, window: Window) -> np.ndarray:
        samples = np.atleast_3d(self._decode(whole(self._stored)))
        if samples.shape[:2] != self.size[::-1] or samples.shape[2] < self._bands.count:
            raise ValueError("its pixels do not agree with its header")
        return cut(samples, box)[..., : self._bands.count].astype(self._bands.dtype)


def deep_raster(stored: Stored, image: Image.Image) -> Raster | None:
    """Return the reader of a file that Pillow has opened, or None if Pillow's 8 bits lose nothing."""
    if image.format == "PNG":
        raster = _png(stored, image)
    elif image.format == "PPM":
        raster = _ppm(stored, image)
    elif image.format == "AVIF":
        raster = _avif(stored, image)
    else:
        return None
    if raster:
        raster.suits_pillow = True
    return raster


def _integers(count: int, bits: int, signed: bool = False) -> Bands:
    size = next((size for size in (1, 2, 4) if bits <= 8 * size), 8)
    dtype = np.dtype(f"{'i' if signed else 'u'}{size}")
    return Bands(count, dtype, ordinary=False, bits=bits - signed if bits < 8 * size else None)


def _png(stored: Stored, image: Image.Image) -> Raster | None:
    bits, colour_type = stored.read(24, 2)
    if bits != 16:
        return None
    return WholeImage(stored, image.size, _integers(3 if colour_type & 2 else 1, 16), _decode_png)


def _decode_png(content: bytes) -> np.ndarray:
    import imagecodecs  # Most data sets can do without the import.

    try:
        return imagecodecs.png_decode(content)
    except imagecodecs.PngError:
        _SPARE_REFERENCES.append(None)
        raise


def _ppm(stored: Stored, image: Image.Image) -> Raster | None:
    if image.mode == "F":
        floats = Bands(1, np.dtype(np.float32), ordinary=False)
        return WholeImage(stored, image.size, floats, lambda content: np.asarray(open_image(InMemory(content).open())))
    header = _PPM_HEADER.match(stored.read(0, _HEADER_BYTES))
    if not header or int(header[4]) <= 255:
        return None
    shape = (image.height, image.width, 3 if header[1] in b"36" else 1)
    count = shape[0] * shape[1] * shape[2]

    def decode(content: bytes) -> np.ndarray:
        if header[1] in b"56":
            return np.frombuffer(content, ">u2", count, header.end()).reshape(shape)
        numbers = re.sub(rb"#[^\r\n]*", b"", content[header.end() :]).split()
        return np.array(numbers[:count]).astype(np.uint16).reshape(shape)

    return WholeImage(stored, image.size, _integers(shape[2], int(header[4]).bit_length()), decode)


def _avif(stored: Stored, image: Image.Image) -> Raster | None:
    start = stored.read(0, _HEADER_BYTES)
    # The third byte of the codec's configuration has flags for more than 8 bits, for 12 bits, and for grey.
    flags = start[start.index(b"av1C") + 6] if b"av1C" in start else 0
    if not flags & 0x40:
        return None
    import imagecodecs

    def decode(content: bytes) -> np.ndarray:
        return imagecodecs.avif_decode(content, index=0, numthreads=1)

    return WholeImage(stored, image.size, _integers(1 if flags & 0x10 else 3, 12 if flags & 0x20 else 10), decode)


def jpeg_2000(stored: Stored) -> Raster | None:
    """Return the reader of a JP2 file or a bare codestream, or None for an ordinary picture, which Pillow reads."""
    file = stored.open()
    boxes = b"" if stored.read(0, 1) == b"\xff" else _jp2_header(file)
    right, bottom, left, top, count = struct.unpack(">8x4I16xH", file.read(42))
    (depth,) = file.read(1)
    bits = (depth & 0x7F) + 1
    signed = depth > 0x7F
    alphas = _jp2_alphas(boxes) if boxes else int(count in (2, 4) and bits <= 8)
    is_cmyk = b"colr\1\0\0\0\0\0\x0c" in boxes
    if bits <= 8 and not signed and count <= 4 and (count - alphas in (1, 3) or is_cmyk):
        return None
    import imagecodecs

    def decode(content: bytes) -> np.ndarray:
        return imagecodecs.jpeg2k_decode(content, planar=False, numthreads=1)

    # Pillow does not make the 8-bit picture either, since it turns the brightest values of deep colour black.
    return WholeImage(stored, (right - left, bottom - top), _integers(max(1, count - alphas), bits, signed), decode)


def _jp2_header(file: BinaryIO) -> bytes:
    """Return the boxes of a JP2 file's header, and leave the file at the start of its codestream."""
    header = b""
    while True:
        start = file.tell()
        length, kind = struct.unpack(">I4s", file.read(8))
        if length == 1:
            (length,) = struct.unpack(">Q", file.read(8))
        if kind == b"jp2c":
            return header
        if length < 8:
            raise ValueError("the JPEG 2000 file has no image")
        if kind == b"jp2h":
            header = file.read(min(length, _HEADER_BYTES) - 8)
        file.seek(start + length)


def _jp2_alphas(boxes: bytes) -> int:
    """Return how many channels the header defines as opacity, which is type 1, or 2 if it is multiplied in."""
    _, found, definitions = boxes.rpartition(b"cdef")
    if not found:
        return 0
    count = int.from_bytes(definitions[:2], "big")
    return sum(kind in (1, 2) for _, kind, _ in struct.iter_unpack(">3H", definitions[2 : 2 + 6 * count]))


class Heic(Raster):
    """The library turns the image upright itself."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        file = self._open(eight_bits=False)
        self.size = file.size
        self._bands = _integers(3 if file.mode.startswith("RGB") else 1, file.info["bit_depth"])

    @property
    def bands(self) -> Bands:
        return self._bands._replace(ordinary=self._bands.dtype == np.uint8)

    @property
    def is_only_pixels(self) -> bool:
        return self.bands.ordinary

    def values(self, box: Region, window: Window) -> np.ndarray:
        return cut(np.atleast_3d(np.array(self._open(eight_bits=False))), box)[..., : self._bands.count]

    def pixels(self) -> np.ndarray:
        return to_rgb(self._open(eight_bits=True).to_pillow())

    def _open(self, eight_bits: bool) -> Any:
        import pillow_heif

        return pillow_heif.open_heif(whole(self._stored), convert_hdr_to_8bit=eight_bits, hdr_to_16bit=False)
