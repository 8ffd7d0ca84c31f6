"""Reads TIFF files. Pillow misreads or refuses many deep ones, and drops further channels in silence."""

import functools
import math
import re
from collections.abc import Iterator

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, PREDICTOR, SAMPLEFORMAT

from sslrun.data.images.raster import (
    MAX_BANDS,
    Raster,
    bands_come_first,
    number_type,
    scaled,
    without_log,
)
from sslrun.data.images.stored import Stored
from sslrun.data.images.tiff_values import Page, declared_nodata, layout_of, page_values, used_bits
from sslrun.data.source import Bands, Region, Window, cut

_COLORS: dict[int, int] = {PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}
_MOST_SAMPLES = 2**16 - 1
"""The format counts a pixel's samples in 16 bits, but tifffile takes any number."""
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_UNKNOWN_TO_PILLOW = (COMPRESSION.LERC, COMPRESSION.WEBP, COMPRESSION.PNG, COMPRESSION.JPEG2000, COMPRESSION.JPEGXL)


class Tiff(Raster):
    """The bands of a TIFF file are the samples of its first page, or else its pages."""

    @without_log("tifffile")
    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._tiff = tifffile.TiffFile(stored.open())
        if not self._tiff.pages:
            raise ValueError("the TIFF file is cut short or has no image")
        page = self._tiff.pages.first
        if page.samplesperpixel not in range(_MOST_SAMPLES + 1):
            raise ValueError(f"its header is damaged, and gives {page.samplesperpixel!r:.20} samples a pixel")
        self._page = page
        self._bits = used_bits(page)
        self.size = (page.imagewidth, page.imagelength)
        self._stack = _declared_stack(self._tiff)
        self._pages_are_rows = self._stack is not None and _pages_are_rows(self._stack)
        if self._stack is not None and self._pages_are_rows:
            self.size = (page.imagelength, math.prod(self._stack.shape) // page.size)
        orientation = page.tags.valueof("Orientation", _orientation_in_xmp(page.tags.valueof("XMP")))
        self.orientation = int(orientation) if orientation in range(1, 9) else 1
        self._is_picture = self._stack is None and page.samplesperpixel <= 4
        """A picture can be shown in 8-bit RGB, perhaps without a fourth band or further pages."""
        self._grey_bands = page.photometric == PHOTOMETRIC.MINISBLACK and page.samplesperpixel > 2
        self.reads_boxes = self._stack is None or not (self._pages_are_rows or self._stack.is_truncated)
        self.suits_pillow = self._is_picture and self._pillow_reads_it()

    @functools.cached_property
    @without_log("tifffile")
    def bands(self) -> Bands:
        page = self._page
        eight_bits = self._bits <= 8 and page.sampleformat == SAMPLEFORMAT.UINT
        if self._is_picture and page.photometric not in _COLORS and (eight_bits or page.samplesperpixel > 1):
            return Bands(3, np.dtype(np.uint8), ordinary=True)  # It has a palette, or is in CMYK, YCbCr or Lab.
        dtype = number_type(page.dtype)
        samples = len(self._samples)
        ordinary = self._is_picture and eight_bits and samples in (1, 3)
        count = samples * len(self._pages)
        if self._pages_are_rows:
            count = page.imagewidth
        bits = self._bits if self._bits < 8 * dtype.itemsize and not ordinary else None
        return Bands(count, dtype, ordinary, declared_nodata(page), bits, in_pages=len(self._pages) > 1)

    @property
    def is_only_pixels(self) -> bool:
        if not self.bands.ordinary or len(self._pages) > 1:
            return False
        page = self._page
        as_stored = page.photometric in _COLORS and page.bitspersample == 8 and not set(page.extrasamples) & {*_ALPHAS}
        return not as_stored

    @without_log("tifffile")
    def values(self, box: Region, window: Window) -> np.ndarray:
        page = self._page
        if self._stack is not None and not self.reads_boxes:
            if self._stack.dataoffset == 0:  # tifffile would read from wherever it last stopped.
                raise ValueError("the TIFF file does not say where its values are")
            stack = self._stack.asarray(maxworkers=1).reshape(-1, page.imagelength, page.imagewidth)
            stack = stack.astype(self.bands.dtype, copy=False)
            return cut(stack if self._pages_are_rows else stack.transpose(1, 2, 0), box)
        if len(self._pages) > 1:
            values = np.stack([page_values(self._stored, band, box)[..., 0] for band in self._pages]).transpose(1, 2, 0)
        else:
            values = page_values(self._stored, page, box)
            if len(self._samples) < page.samplesperpixel:
                values = values[..., self._samples]
        if page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind in "uf":
            return self.bands.white - values
        return values

    @without_log("tifffile")
    def pixels(self) -> np.ndarray:
        if not self._is_picture:
            return super().pixels()
        page = self._page
        white = 1 if page.sampleformat == SAMPLEFORMAT.IEEEFP else 2 ** min(self._bits, 16) - 1
        values = page_values(self._stored, page, self.whole_box).astype(np.float32)
        count = 3 if self._grey_bands else _COLORS[page.photometric]
        colors = values[..., :count]
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            colors = white - colors
        if self._alpha == EXTRASAMPLE.UNSPECIFIED:
            return scaled(colors, white)
        alpha = values[..., count, None] / white
        if self._alpha != EXTRASAMPLE.ASSOCALPHA:  # Associated alpha is already multiplied in.
            colors = colors * alpha
        return scaled(colors + (1 - alpha) * white, white)

    @property
    def _alpha(self) -> int:
        """Return the kind of alpha that follows a picture's colours."""
        if self._grey_bands or not self._page.extrasamples:
            return EXTRASAMPLE.UNSPECIFIED
        return self._page.extrasamples[0]

    @functools.cached_property
    def _samples(self) -> list[int]:
        """Return the samples of a pixel that are bands."""
        page = self._page
        samples = range(page.samplesperpixel)
        # Unasked, tifffile marks the last of an array's four channels as alpha.
        if self._tiff.is_shaped and self._bits > 8:
            return list(samples)
        first_extra = page.samplesperpixel - len(page.extrasamples)
        alphas = {first_extra + place for place, kind in enumerate(page.extrasamples) if kind in _ALPHAS}
        return [sample for sample in samples if sample == 0 or sample not in alphas]

    @functools.cached_property
    def _pages(self) -> list[Page]:
        """Return the pages that hold the bands."""
        first = self._page
        if self._stack is not None:
            count = math.prod(self._stack.shape) // first.size
            if not self.reads_boxes or count > MAX_BANDS:
                return [first] * count  # Only their number is used.
            pages = [page for page in self._stack if page is not None and page.parent is self._tiff]
            if len(pages) < count:
                raise ValueError("some of its bands are missing, or in other files")
            if not all(_has_layout_of(page, first) for page in pages):
                raise ValueError("its bands differ in size or type")
            return pages
        if first.samplesperpixel > 1 or first.photometric != PHOTOMETRIC.MINISBLACK or self._bits < 8:
            return [first]
        # An overview or a mask has a subfile type, and a thumbnail or a label has another size.
        alike = (page for page in _every_page(self._tiff) if _has_layout_of(page, first))
        return [page for page in alike if not (page.is_reduced or page.is_mask)] or [first]

    def _pillow_reads_it(self) -> bool:
        page = self._page
        if page.photometric not in _COLORS:
            return True
        if self._grey_bands or page.compression in _UNKNOWN_TO_PILLOW:
            return False
        in_planes = page.samplesperpixel > 1 and page.planarconfig == PLANARCONFIG.SEPARATE
        spare_plane = in_planes and bool(page.extrasamples) and self._alpha == EXTRASAMPLE.UNSPECIFIED
        if self._bits <= 8:
            return page.sampleformat == SAMPLEFORMAT.UINT and not spare_plane
        # Pillow rounds these in its own way, and runs that began with its pixels go on with them.
        packed = page.compression in (COMPRESSION.LZW, COMPRESSION.ZSTD) or page.predictor == PREDICTOR.FLOATINGPOINT
        colour = page.photometric == PHOTOMETRIC.RGB and page.sampleformat == SAMPLEFORMAT.UINT
        return packed and colour and self._bits == 16 and not in_planes


def _every_page(tiff: tifffile.TiffFile) -> Iterator[tifffile.TiffPage]:
    """Yield each page once. tifffile would follow a chain of pages that leads back into itself for ever."""
    offsets = set()
    for page in tiff.pages:
        if page.offset in offsets:
            return
        offsets.add(page.offset)
        yield page.aspage()


def _has_layout_of(page: Page, first: tifffile.TiffPage) -> bool:
    layout = layout_of(page)
    return (layout.shaped, layout.dtype) == (first.shaped, first.dtype)


def _declared_stack(tiff: tifffile.TiffFile) -> tifffile.TiffPageSeries | None:
    """Return the array of several pages that a scientific writer describes, if any. It may have one axis of bands."""
    page = tiff.pages.first
    if page.imagedepth > 1:
        raise ValueError(f"it is a volume of {page.imagedepth} planes; save each plane as a file")
    if not (tiff.is_shaped or tiff.is_imagej or tiff.is_ome):
        return None
    series = tiff.series[0]
    if math.prod(series.shape) <= page.size:
        return None
    if page.samplesperpixel > 1 or sum(length > 1 for length in series.shape) > 3:
        sides = " x ".join(map(str, series.shape))
        raise ValueError(
            f"it is a stack of {sides} values ({series.axes}), with more axes than height, width and bands; "
            "save each plane, or a projection, as a file"
        )
    return series


def _pages_are_rows(stack: tifffile.TiffPageSeries) -> bool:
    """Return whether the stack is an array [height, width, bands], of which tifffile makes one page for each row."""
    if stack.axes == "QYX":  # Q stands for an axis without a name.
        return not bands_come_first(stack.shape)
    return len(stack.axes) == 3 and stack.axes.startswith("YX")


def _orientation_in_xmp(xmp: object) -> int:
    """Return the orientation by which Pillow turns a TIFF that lacks the tag."""
    match = re.search(rb'tiff:Orientation(?:="|>)([0-9])', xmp) if isinstance(xmp, bytes) else None
    return int(match[1]) if match else 1
