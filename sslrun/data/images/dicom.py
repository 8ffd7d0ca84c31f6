"""Reads DICOM images through pydicom, without letting a patient's data into a message.

Only the elements that describe the pixels are parsed. pydicom quotes values in its warnings, its log and its errors,
and in a damaged file any element may hold a name. So none of those is passed on.
"""

import contextlib
import functools
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from sslrun.data.images.dicom_grey import GreyScale
from sslrun.data.images.raster import Raster, number_type, require_within_limit, scaled
from sslrun.data.images.stored import Stored
from sslrun.data.source import Bands, Region, Window, cut

_IMAGE_PIXEL_GROUP = 0x0028
_FUNCTIONAL_GROUPS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_PIXEL_ELEMENTS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_SILENT = logging.CRITICAL + 1


class _Refusal(ValueError):
    """The message is ours, and quotes no text from the file."""


@contextlib.contextmanager
def _discreetly() -> Iterator[None]:
    """Silence pydicom within the block, and replace the text of any error that is not ours or the system's."""
    import pydicom  # It is an extra.

    logger = pydicom.config.logger
    level = logger.level
    logger.setLevel(_SILENT)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (_Refusal, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise _Refusal(f"the DICOM file is damaged, or pydicom cannot decode it ({type(error).__name__})") from None
    finally:
        if level != _SILENT:  # Or else another thread has silenced it, and restores it.
            logger.setLevel(level)


class Dicom(Raster):
    """Of several frames, the middle one is the image. The first of a scan often shows only air."""

    @_discreetly()
    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        header = self._read(pixels=False)
        if not (header.get("Rows") and header.get("Columns")):
            raise _Refusal("it is a DICOM object without an image, or its header is cut short")
        self._header = header
        self.size = (int(header.Columns), int(header.Rows))
        self._frame = int(header.get("NumberOfFrames") or 1) // 2
        self._has_palette = header.PhotometricInterpretation == "PALETTE COLOR"
        self._grey = None
        if header.SamplesPerPixel == 1 and not self._has_palette:
            self._grey = GreyScale(header, self._frame)
        padding = self._grey.padding() if self._grey else None
        self._bands = self._declared_bands()._replace(takes_window=True, nodata=padding)

    @property
    def bands(self) -> Bands:
        return self._bands

    @_discreetly()
    def values(self, box: Region, window: Window) -> np.ndarray:
        stored = self._stored_values()
        if self._grey:
            values = self._grey.shown(stored, window)[..., None]
        elif self._has_palette:
            values = self._colours_of(stored)
        else:
            values = stored
        if window is None:
            return cut(values, box).astype(self._bands.dtype, copy=False)
        white = 1 if self._grey else self._bands.white
        return (cut(values, box) / white).astype(np.float32)

    def pixels(self) -> np.ndarray:
        require_within_limit(*self.size[::-1], self._bands.count)
        if self._bands.ordinary:
            return super().pixels()
        return scaled(np.nan_to_num(self.values(self.whole_box, "file")), 1)

    def _read(self, pixels: bool) -> Any:
        import pydicom

        tags: list[int | str] = [*_pixel_description(), *_FUNCTIONAL_GROUPS, *_PIXEL_ELEMENTS]
        dataset = pydicom.dcmread(self._stored.open(), stop_before_pixels=not pixels, force=True, specific_tags=tags)
        if "TransferSyntaxUID" not in dataset.file_meta:  # An old file has no header, and is not compressed.
            syntaxes = {
                (True, True): pydicom.uid.ImplicitVRLittleEndian,
                (False, True): pydicom.uid.ExplicitVRLittleEndian,
                (False, False): pydicom.uid.ExplicitVRBigEndian,
            }
            dataset.file_meta.TransferSyntaxUID = syntaxes[dataset.original_encoding]
        return dataset

    def _declared_bands(self) -> Bands:
        header = self._header
        if self._has_palette:
            bits = int(header.RedPaletteColorLookupTableDescriptor[2])
            return Bands(3, np.dtype(np.uint16 if bits > 8 else np.uint8), ordinary=True)
        if self._grey and self._grey.mapped_type:
            return Bands(1, self._grey.mapped_type, ordinary=False)
        size = max(1, int(header.BitsAllocated) // 8)
        count = int(header.SamplesPerPixel)
        if "BitsStored" not in header:
            return Bands(count, np.dtype(f"f{size}"), ordinary=False)
        signed = bool(header.PixelRepresentation)
        bits = int(header.BitsStored)
        dtype = np.dtype(f"{'i' if signed else 'u'}{size}")
        return Bands(count, dtype, dtype == np.uint8, bits=bits - signed if bits < 8 * size else None)

    def _stored_values(self) -> np.ndarray:
        """Return the frame as pydicom decodes it, which turns YCbCr into RGB."""
        import pydicom

        syntax = self._header.file_meta.TransferSyntaxUID
        _require_codec(syntax, self._header.get("BitsStored"))
        # From a file, pydicom reads only the one frame. But it cannot seek in a file that is deflated as a whole.
        source = self._read(pixels=True) if syntax.is_deflated else self._stored.open()
        values = pydicom.pixels.pixel_array(source, index=self._frame, transfer_syntax_uid=syntax)
        if values.shape[:2] != self.size[::-1]:
            raise _Refusal("its pixels do not agree with its header")
        return values.astype(number_type(values.dtype), copy=False)

    def _colours_of(self, indices: np.ndarray) -> np.ndarray:
        import pydicom

        header = self._header
        colours = pydicom.pixels.apply_color_lut(indices, header)[..., :3]
        # pydicom 3.0 reads a plain table in this machine's byte order, whatever the file's is.
        if "RedPaletteColorLookupTableData" in header and not header.file_meta.TransferSyntaxUID.is_little_endian:
            return colours.byteswap()
        return colours


@functools.cache
def _pixel_description() -> list[int]:
    """Return the tags of the group that describes an image's pixels, tables and windows."""
    import pydicom

    return [tag for tag in pydicom.datadict.DicomDictionary if tag >> 16 == _IMAGE_PIXEL_GROUP]


def _require_codec(syntax: Any, bits: int | None) -> None:
    import pydicom

    if syntax not in pydicom.uid.AllTransferSyntaxes:
        raise _Refusal("its compression is unknown to pydicom")
    try:
        decoder = pydicom.pixels.get_decoder(syntax)
    except NotImplementedError:
        raise _Refusal(f"pydicom has no decoder for {syntax.name}") from None
    # Of JPEG's extended process, Pillow and GDCM decode only 8 bits.
    lacks_depth = syntax == pydicom.uid.JPEGExtended12Bit and bits != 8 and "pylibjpeg" not in decoder.available_plugins
    if decoder.is_available and not lacks_depth:
        return
    package = "pylibjpeg pylibjpeg-libjpeg"
    if syntax in pydicom.uid.JPEGLSTransferSyntaxes:
        package = "pyjpegls"
    elif syntax in pydicom.uid.JPEG2000TransferSyntaxes:
        package = "pylibjpeg pylibjpeg-openjpeg"
    raise _Refusal(f"its compression, {syntax.name}, needs: pip install {package}")
