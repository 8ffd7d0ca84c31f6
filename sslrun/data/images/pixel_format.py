"""Turns the values of deep or multi-band files into the network's channels."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sslrun.data.config import DataConfig
from sslrun.data.images.raster import MAX_VALUES
from sslrun.data.source import Picture, Region, UnreadableImage, Window, bands_of, values_of

OVERSHOOT = 2
"""A value may lie this many ranges below `low` or above `high`. A hot pixel is cut off there."""

LARGEST_MEASUREMENT = 1e18
"""Float rasters mark missing values with the ends of their type's range, and often do not declare it."""
OWN_RANGE = (0.01, 0.998)
"""With `scaling="image"`, these quantiles of an image become 0 and 1."""
OWN_RANGE_PIXELS = 4096


@dataclass(frozen=True)
class PixelFormat:
    """Holds the settled keys of `data` that have these names. Ordinary 8-bit images need no format."""

    band_count: int
    channels: tuple[int, ...]
    """This is the file's band for each of the network's channels."""
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None
    """With a value for each channel, `low` becomes 0 and `high` becomes 1. `scaling="image"` needs neither."""
    scaling: str = "dataset"
    rgb_bands: tuple[int, ...] | None = None
    nodata: float | None = None
    window: Window = None
    region: int | None = None

    @classmethod
    def of(cls, data: DataConfig | Mapping[str, Any]) -> "PixelFormat | None":
        """Return the format in settled keys, or None if they mean 8-bit RGB, as those of older runs do."""
        keys = data if isinstance(data, Mapping) else vars(data)
        if keys.get("channels", "auto") in ("auto", "rgb"):
            return None
        values: dict[str, Any] = {name: keys[name] for name in FORMAT_KEYS if name in keys}
        if values["channels"] == "all":
            values["channels"] = list(range(values["band_count"]))
        values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
        return cls(**values)

    def keys(self) -> dict[str, Any]:
        """Return the keys of `data` that give this format, as JSON can hold them."""
        keys = {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}
        if self._takes_all_bands:
            keys["channels"] = "all"
        return keys

    @property
    def channel_count(self) -> int:
        return len(self.channels)

    @property
    def rgb_channels(self) -> tuple[int, int, int] | None:
        """Return the positions of red, green and blue among the network's channels, or None if they are unknown."""
        if self.channel_count == 1:
            return 0, 0, 0
        if self.channel_count == 3 and self.rgb_bands in (None, self.channels):
            return 0, 1, 2
        if self.rgb_bands is None:
            return None
        red, green, blue = map(self.channels.index, self.rgb_bands)
        return red, green, blue

    @property
    def shown_channels(self) -> list[int]:
        """Return the three channels that a picture shows as red, green and blue."""
        return list(self.rgb_channels or (0, 1, min(2, self.channel_count - 1)))

    @property
    def _takes_all_bands(self) -> bool:
        return self.channels == tuple(range(self.band_count))

    def read(self, picture: Picture, area: Region | None = None) -> np.ndarray:
        """Return the channels of the picture or of an area, as float32 [height, width, channels] in about [0, 1]."""
        values = self.values(picture, area)
        measured = self.measured(values, picture)
        if self.scaling == "image":
            low, high = _own_range(values, measured)
        else:
            low, high = np.array(self.low), np.array(self.high)
        # float32 holds 16 bits exactly. Wider types lose their offset first, which may dwarf their range.
        exact = np.promote_types(values.dtype, np.float32)
        height, width, count = values.shape
        # NumPy is slow along an axis as short as the channels, so it is given whole rows.
        rows = values.astype(exact, order="C").reshape(height, width * count)
        with np.errstate(over="ignore", invalid="ignore"):
            rows -= np.tile(low.astype(exact), width)
            rows *= np.tile((1 / (high - low)).astype(exact), width)
        scaled = rows.clip(-OVERSHOOT, 1 + OVERSHOOT, out=rows).astype(np.float32, copy=False).reshape(values.shape)
        if measured is not None:
            scaled[~measured] = 0
        return scaled

    def values(self, picture: Picture, area: Region | None = None) -> np.ndarray:
        """Return the chosen bands as [height, width, channels] in the file's own type, or raise UnreadableImage."""
        self.require_bands(picture)
        self.require_room(*(area[2:] if area else picture.shape))
        values = values_of(picture, area, self.window)
        if values.shape[2] != self.band_count:  # A grey file among RGB ones.
            return values.repeat(self.channel_count, axis=2)
        return values if self._takes_all_bands else values.take(self.channels, axis=2)

    def measured(self, values: np.ndarray, picture: Picture) -> np.ndarray | None:
        """Return which of the picture's values are neither NaN nor a mark of missing data, or None if all are."""
        bands = bands_of(picture)
        nodata = self.nodata
        if nodata is None and not (self.window and bands.takes_window):
            nodata = bands.nodata
        measured = None
        if values.dtype.kind == "f":
            measured = np.abs(values) < np.float32(LARGEST_MEASUREMENT)
        if nodata is not None:
            measured = values != nodata if measured is None else measured & (values != nodata)
        return None if measured is None or measured.all() else measured

    def require_bands(self, picture: Picture) -> None:
        count = bands_of(picture).count
        if count != self.band_count and (count, self.band_count) != (1, 3):
            raise UnreadableImage(f"it has {in_words(count)}, and the data set has {in_words(self.band_count)}")

    def require_room(self, height: int, width: int) -> None:
        if height * width * self.band_count > MAX_VALUES:
            raise UnreadableImage(
                f"{width} x {height} pixels of {in_words(self.band_count)} are above the limit of {MAX_VALUES:,} "
                "values that are read at once; cut it into tiles, or set data.region=512 to read that much at a time"
            )


FORMAT_KEYS = tuple(field.name for field in dataclasses.fields(PixelFormat))
"""These keys of `data` make a format."""


def in_words(band_count: int) -> str:
    return "1 band" if band_count == 1 else f"{band_count} bands"


def _own_range(values: np.ndarray, measured: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the low and the high value of each channel of one image, from an even grid of its pixels."""
    step = max(1, int((values.shape[0] * values.shape[1] / OWN_RANGE_PIXELS) ** 0.5))
    grid = values[::step, ::step].astype(np.float64)
    if measured is not None:
        grid[~measured[::step, ::step]] = np.nan
    ordered = np.sort(grid.reshape(-1, grid.shape[2]).T, axis=1)  # NaN comes last.
    last = np.maximum(np.isfinite(ordered).sum(axis=1, keepdims=True) - 1, 0)
    places = np.rint(last * np.array([*OWN_RANGE, 1])).astype(int)
    low, high, highest = np.nan_to_num(np.take_along_axis(ordered, places, axis=1)).T
    high = np.where(high > low, high, highest)
    return low, np.where(high > low, high, low + 1)
