"""Stores the bands of an image as a TIFF file of their own type, shrunk if need be."""

import io

import numpy as np
import tifffile
import torch
import torch.nn.functional as F

from sslrun.data.bands.statistics import sample_values
from sslrun.data.bands.survey import kind_of, sampled_bands
from sslrun.data.images.pixel_format import LARGEST_MEASUREMENT, PixelFormat
from sslrun.data.images.tiff_values import OUR_SOFTWARE
from sslrun.data.source import Source


def undeclared_nodata(source: Source) -> float | None:
    """Return the mark of missing data that a training would find. Once it is averaged, nothing could find it."""
    kind = kind_of(sampled_bands(source))
    if kind.ordinary:
        return None
    every_band = PixelFormat(kind.band_count, channels=tuple(range(kind.band_count)))
    return sample_values(source, every_band).pixel_format.nodata


def shrunk_bands(values: np.ndarray, shape: tuple[int, int], nodata: float | None) -> np.ndarray:
    """Return [height, width, bands] at this height and width, in the same type."""
    return np.dstack([_shrunk_band(values[..., band], shape, nodata) for band in range(values.shape[2])])


def _shrunk_band(band: np.ndarray, shape: tuple[int, int], nodata: float | None) -> np.ndarray:
    """Average the measured values alone. A pixel that lies on a missing value keeps that mark."""
    exact = band.astype(np.promote_types(band.dtype, np.float32))
    measured = (np.abs(exact) < LARGEST_MEASUREMENT) & (band != nodata)
    exact[~measured] = 0
    means = _resized(exact, shape)
    if not measured.all():
        weights = _resized(measured.astype(exact.dtype), shape)
        means /= np.where(weights > 0, weights, 1)
    if band.dtype.kind != "f":
        means = np.rint(means)
    middles = ((np.arange(new) + 0.5) * old / new for new, old in zip(shape, band.shape, strict=True))
    nearest = np.ix_(*(places.astype(int) for places in middles))
    return np.where(measured[nearest], means.astype(band.dtype), band[nearest])


def _resized(band: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Resize with a filter that has no negative weights, so that no value leaves the band's range."""
    return F.interpolate(torch.from_numpy(band)[None, None], shape, mode="bilinear", antialias=True)[0, 0].numpy()


def as_tiff(values: np.ndarray, nodata: float | None, bits: int | None) -> bytes:
    """Return an uncompressed TIFF file of [height, width, bands]. `nodata` and `bits` are as in `Bands`."""
    tags: list[tuple[int, str, int, str | int, bool]] = []
    if nodata is not None:
        tags.append((tifffile.TIFF.TAGS["GDAL_NODATA"], "s", 0, f"{nodata:.17g}", True))
    if bits is not None and 8 < bits < 16:  # Or else a 10-bit photograph would be almost black in 8-bit RGB.
        tags.append((tifffile.TIFF.TAGS["MaxSampleValue"], "H", 1, 2**bits - 1, True))
    file = io.BytesIO()
    tifffile.imwrite(
        file,
        values if values.shape[2] > 1 else values[..., 0],
        photometric="minisblack",
        planarconfig="contig" if values.shape[2] > 1 else None,
        metadata=None,
        software=OUR_SOFTWARE,
        extratags=tags,
    )
    return file.getvalue()
