"""Estimates the range, mean and deviation of each channel from a sample of images.

Three things must not move them: hot pixels, which stand alone; a few damaged images; and a value that marks missing
data. A small bright structure that most images have, such as a cell, must stay within reach of the range.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sslrun.data.bands.survey import sampled_pictures
from sslrun.data.images.pixel_format import OVERSHOOT, PixelFormat
from sslrun.data.source import Picture, Region, Source, UnreadableImage, bands_of
from sslrun.errors import UserError
from sslrun.seeding import Stream, derive, uniform

_MOST_IMAGES = 256
_LEAST_AREAS = 32
_ENOUGH_VALUES = 2**27
"""The sample ends once it has the least number of areas, and they hold this many values."""
_MOST_VALUES_OF_AN_AREA = 2**22
_VALUES_KEPT_OF_AN_AREA = 2**13
_TAIL = 0.001
"""This share of the values lies below the range, and as much above it."""
_ODD_SHARE = 0.05
"""Up to this share of the images, or of the values, may be unlike all others."""
_HIGH_MARKS = (9999, 99999, 2**15 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)
_LEAST_STD = 0.02
_DIGITS = 5


@dataclass(frozen=True)
class ValueSample:
    """Holds values in the files' units, or already scaled under `scaling="image"`. Missing ones are NaN."""

    pixel_format: PixelFormat
    """The values were read with this, which has the mark of missing data that was found."""
    pixels: np.ndarray
    """These are [pixels, channels], equally many from each image."""
    darkest: np.ndarray
    brightest: np.ndarray
    """These are each image's extremes [images, channels] that hold for two by two pixels, as no hot pixel does."""
    bands_declare_nodata: bool
    eight_bits: bool

    def ranges(self) -> tuple[list[float], list[float]]:
        """Return the low and the high value of each channel."""
        lows, highs = zip(*map(self._range, range(self.pixels.shape[1])), strict=True)
        return list(lows), list(highs)

    def moments(self, low: list[float], high: list[float]) -> tuple[list[float], list[float]]:
        """Return the mean and the standard deviation of each channel, after scaling from `low` and `high`."""
        means, deviations = [], []
        for channel, (start, end) in enumerate(zip(low, high, strict=True)):
            scaled = ((self._plausible(channel) - start) / (end - start)).clip(-OVERSHOOT, 1 + OVERSHOOT)
            means.append(round(float(scaled.mean()), _DIGITS + 1))
            # A wide range that the user gave makes any deviation small, and that is no reason to raise it.
            own_low, own_high = self._range(channel)
            least = _LEAST_STD * min(1, (own_high - own_low) / (end - start))
            deviations.append(float(f"{max(float(scaled.std()), least):.{_DIGITS}g}"))
        return means, deviations

    def _range(self, channel: int) -> tuple[float, float]:
        values = self._plausible(channel)
        low, high = np.quantile(values, [_TAIL, 1 - _TAIL]).tolist()
        darkest, brightest = self._usual_extremes(channel)
        high = max(high, low + (brightest - low) / (1 + OVERSHOOT))
        low = min(low, high - (high - darkest) / (1 + OVERSHOOT))
        if low == high:
            low, high = float(values.min()), float(values.max())
        if low == high:  # The channel is constant.
            return low, low + max(1, abs(low))
        decimals = _DIGITS - math.ceil(math.log10(high - low))
        return round(low, decimals), round(high, decimals)

    def _plausible(self, channel: int) -> np.ndarray:
        """Return the channel's values without missing ones, and without those far beyond what the images reach."""
        values = _finite(self.pixels[:, channel])
        darkest, brightest = self._usual_extremes(channel)
        if brightest > darkest:
            reach = OVERSHOOT * (brightest - darkest)
            values = values[(values >= darkest - reach) & (values <= brightest + reach)]
        return values if len(values) else np.zeros(1)

    def _usual_extremes(self, channel: int) -> tuple[float, float]:
        """Return how dark and how bright all but a few images get, or NaN if that is unknown."""
        darkest = _finite(self.darkest[:, channel])
        brightest = _finite(self.brightest[:, channel])
        if not len(darkest):
            return math.nan, math.nan
        return (
            float(np.quantile(darkest, _ODD_SHARE, method="nearest")),
            float(np.quantile(brightest, 1 - _ODD_SHARE, method="nearest")),
        )


def sample_values(source: Source, pixel_format: PixelFormat) -> ValueSample:
    """Read a sample of the images. The format needs no range yet."""
    # A mark of missing data shows only in the files' own units.
    sample = _read_sample(source, dataclasses.replace(pixel_format, scaling="dataset"))
    is_declared = pixel_format.nodata is not None or sample.bands_declare_nodata
    if not (is_declared or pixel_format.window):
        pixel_format = dataclasses.replace(pixel_format, nodata=_undeclared_mark(sample.pixels))
    if pixel_format == sample.pixel_format:
        return sample
    return _read_sample(source, pixel_format)


def _read_sample(source: Source, pixel_format: PixelFormat) -> ValueSample:
    pixels, darkest, brightest = [], [], []
    all_bands = []
    fault = "none can be opened"
    values_read = 0
    kept = max(256, _VALUES_KEPT_OF_AN_AREA // pixel_format.channel_count)
    for index, picture in sampled_pictures(source, _MOST_IMAGES):
        try:
            for key, area in _areas(picture, index, len(source), pixel_format):
                values = _values_with_nan(picture, area, pixel_format)
                places = (uniform(key, Stream.SAMPLE, kept) * area[2] * area[3]).astype(int)
                pixels.append(values.reshape(-1, values.shape[2])[places])
                darkest.append(_extreme_of_blocks(values, within=np.maximum, among=np.fmin))
                brightest.append(_extreme_of_blocks(values, within=np.minimum, among=np.fmax))
                values_read += math.prod(picture.shape) * pixel_format.band_count
        except UnreadableImage as error:
            fault = f"{source.name(index)!r}: {error}"
            continue
        all_bands.append(bands_of(picture))
        if len(pixels) >= _LEAST_AREAS and values_read >= _ENOUGH_VALUES:
            break
    if not all_bands:
        raise UserError(f"data.path: none of the sampled images is readable, such as {fault}.")
    return ValueSample(
        pixel_format,
        np.vstack(pixels, dtype=np.float64),
        np.vstack(darkest, dtype=np.float64),
        np.vstack(brightest, dtype=np.float64),
        bands_declare_nodata=any(bands.nodata is not None for bands in all_bands),
        eight_bits=all(bands.dtype == np.uint8 for bands in all_bands),
    )


def _areas(picture: Picture, index: int, images: int, pixel_format: PixelFormat) -> Iterator[tuple[np.ndarray, Region]]:
    """Yield the whole of a small picture, or squares from all over a large one, each with a random key."""
    shape = np.array(picture.shape)
    side = pixel_format.region or shape.max()
    is_large = shape.clip(max=side).prod() * pixel_format.band_count > _MOST_VALUES_OF_AN_AREA
    if is_large and pixel_format.scaling != "image":  # An image's own range is that of all that is read.
        side = math.isqrt(_MOST_VALUES_OF_AN_AREA // pixel_format.band_count)
    sides = shape.clip(max=side)
    count = 1 if (sides == shape).all() else math.ceil(_LEAST_AREAS / images)
    for key in derive(Stream.STATISTICS, index, np.arange(count)):
        top, left = (uniform(key, Stream.REGION, 2) * (shape - sides + 1)).astype(int).tolist()
        yield key, (top, left, int(sides[0]), int(sides[1]))


def _values_with_nan(picture: Picture, area: Region, pixel_format: PixelFormat) -> np.ndarray:
    if pixel_format.scaling == "image":
        return pixel_format.read(picture, area)
    stored = pixel_format.values(picture, area)
    values = stored.astype(np.promote_types(stored.dtype, np.float32), order="C")
    measured = pixel_format.measured(stored, picture)
    if measured is not None:
        values[~measured] = np.nan
    return values


def _extreme_of_blocks(values: np.ndarray, within: np.ufunc, among: np.ufunc) -> np.ndarray:
    """Reduce each block of two by two pixels with `within`, and then each channel's blocks with `among`."""
    if min(values.shape[:2]) > 1:
        values = within(values[:-1:2], values[1::2])
        values = within(values[:, :-1:2], values[:, 1::2])
    return among.reduce(among.reduce(values))


def _undeclared_mark(pixels: np.ndarray) -> float | None:
    """Return the lowest or the highest of all values, if it is frequent and far from the rest in some channel."""
    everything = _finite(pixels)
    if not len(everything):
        return None
    ends = [float(everything.min()), float(everything.max())]
    # Something bright of any other constant value is more likely to be part of the picture.
    marks = [end for end, is_usual in zip(ends, (ends[0] <= 0, ends[1] in _HIGH_MARKS), strict=True) if is_usual]
    for mark in marks:
        for values in pixels.T:
            rest = _finite(values[~np.isin(values, ends)])
            if np.mean(values == mark) < _TAIL or len(rest) <= _ODD_SHARE * len(values):
                continue
            low, high = np.quantile(rest, [_ODD_SHARE, 1 - _ODD_SHARE])
            gap = np.abs(rest - mark).min()
            if gap > OVERSHOOT * (high - low) > 0:
                return mark
    return None


def _finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]
