"""Stores the bands of an image as a TIFF file of their own type, shrunk if need be."""

import io

import numpy as np
import tifffile
import torch
import torch.nn.functional as F

from sslrun.data.images.pixel_format import LARGEST_MEASUREMENT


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


def as_tiff(values: np.ndarray, nodata: float | None) -> bytes:
    """Return an uncompressed TIFF file of [height, width, bands]."""
    file = io.BytesIO()
    tifffile.imwrite(
        file,
        values if values.shape[2] > 1 else values[..., 0],
        photometric="minisblack",
        planarconfig="contig" if values.shape[2] > 1 else None,
        metadata=None,
        extratags=[] if nodata is None else [(tifffile.TIFF.TAGS["GDAL_NODATA"], "s", 0, f"{nodata:.17g}", True)],
    )
    return file.getvalue()
