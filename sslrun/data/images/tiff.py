"""Reads TIFF files. Pillow misreads or refuses many deep ones, and drops further channels in silence."""

import contextlib
import logging
import math
import re
import threading
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

_COLORS: dict[int, int] = {PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}


@contextlib.contextmanager
def _without_tifffile_log() -> Iterator[None]:
    """Drop what tifffile logs from this thread. What matters is raised."""
    thread = threading.get_ident()

    def from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger = logging.getLogger("tifffile")
    logger.addFilter(from_another_thread)
    try:
        yield
    finally:
        logger.removeFilter(from_another_thread)


class Tiff:
    """Reads the first page of a TIFF file, and raises ValueError for what is not a picture."""

    @_without_tifffile_log()
    def __init__(self, file: BinaryIO) -> None:
        tiff = tifffile.TiffFile(file)
        if not len(tiff.pages):
            raise ValueError("the TIFF file is cut short or has no image")
        page = tiff.pages.first
        self._page = page
        if page.samplesperpixel > 4:
            raise ValueError(f"it has {page.samplesperpixel} channels, and at most four are supported")
        # Scientific writers store the channels of an array as pages.
        if tiff.is_shaped or tiff.is_imagej or tiff.is_ome:
            shape = tiff.series[0].shape
            if math.prod(shape) > page.size:
                sides = " x ".join(map(str, shape))
                raise ValueError(f"it is a stack of {sides} values, and not one picture of at most four channels")
        self.size = (page.imagewidth, page.imagelength)
        orientation = page.tags.valueof("Orientation", _orientation_in_xmp(page.tags.valueof("XMP")))
        self.orientation = int(orientation) if orientation in range(1, 9) else 1
        bits = page.bitspersample if isinstance(page.bitspersample, int) else 8
        self.white = 2 ** min(bits, 16) - 1
        if page.sampleformat == tifffile.SAMPLEFORMAT.IEEEFP:
            self.white = 1
        self._alpha = next(iter(page.extrasamples), EXTRASAMPLE.UNSPECIFIED)
        grey_bands = page.photometric == PHOTOMETRIC.MINISBLACK and page.samplesperpixel > 2
        self._colors = _COLORS.get(page.photometric, 0)
        if grey_bands:
            self._colors = 3
            self._alpha = EXTRASAMPLE.UNSPECIFIED
        extra_plane = bool(page.extrasamples) and page.planarconfig == tifffile.PLANARCONFIG.SEPARATE
        spare_plane = extra_plane and self._alpha == EXTRASAMPLE.UNSPECIFIED
        unusual = bits > 8 or grey_bands or spare_plane or page.sampleformat != tifffile.SAMPLEFORMAT.UINT
        self.suits_pillow = not (self._colors and unusual)
        if not self.suits_pillow and not _has_codec(page):
            # Pillow has LZW, and reads these layouts rightly.
            self.suits_pillow = (
                page.photometric != PHOTOMETRIC.MINISWHITE
                and (page.samplesperpixel == 1 or page.planarconfig == tifffile.PLANARCONFIG.CONTIG)
                and (bits == 16 or (bits == 32 and tiff.byteorder == "<" and page.samplesperpixel == 1))
                and not grey_bands
            )

    @_without_tifffile_log()
    def values(self) -> np.ndarray:
        """Return the values as stored, [height, width, 1 or 3], from 0 to `white`."""
        page = self._page
        planes, _, height, width, samples = page.shaped
        values = page.asarray(squeeze=False, maxworkers=1)[:, 0].transpose(1, 2, 0, 3)
        values = values.reshape(height, width, planes * samples).astype(np.float32)
        colors = values[..., : self._colors]
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            colors = self.white - colors
        if self._alpha == EXTRASAMPLE.UNSPECIFIED:
            return colors
        alpha = values[..., self._colors, None] / self.white
        if self._alpha != EXTRASAMPLE.ASSOCALPHA:  # Associated alpha is already multiplied in.
            colors = colors * alpha
        return colors + (1 - alpha) * self.white


def _has_codec(page: tifffile.TiffPage) -> bool:
    return page.compression in tifffile.TIFF.DECOMPRESSORS and page.predictor in tifffile.TIFF.UNPREDICTORS


def _orientation_in_xmp(xmp: object) -> int:
    """Return the orientation by which Pillow turns a TIFF that lacks the tag."""
    match = re.search(rb'tiff:Orientation(?:="|>)([0-9])', xmp) if isinstance(xmp, bytes) else None
    return int(match[1]) if match else 1
