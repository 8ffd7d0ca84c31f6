"""Settles the keys of `data` that follow the images: their bands, and each channel's range, mean and deviation."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sslrun.data.bands.statistics import ValueSample, sample_values
from sslrun.data.bands.survey import Kind, band_warnings, check_sample, kind_of, sampled_bands
from sslrun.data.config import DataConfig
from sslrun.data.images.pixel_format import FORMAT_KEYS, PixelFormat, in_words
from sslrun.data.source import Source
from sslrun.errors import UserError
from sslrun.runtime import comm
from sslrun.settings import frozen_copy

Keys = dict[str, Any]

_DEFAULTS = DataConfig()
RGB_KEYS = {key: getattr(_DEFAULTS, key) for key in FORMAT_KEYS} | {"channels": "rgb"}
"""These are the settled keys for 8-bit RGB."""


class Settled(NamedTuple):
    data: DataConfig
    warnings: list[str]


def settle_bands(
    data: DataConfig, train: Source, val: Source | None, has_rgb_weights: bool, stored: Mapping[str, Any] | None = None
) -> Settled:
    """Return `data` with no key left open, or refuse images that do not fit it. All ranks call this together.

    With RGB weights, three values of `data.mean` and `data.std` are those for red, green and blue. `stored` is the
    `data` section of a checkpoint, whose values take the place of any look at the images.
    """

    def on_first_rank() -> tuple[Keys, list[str]]:
        samples = {"data.path": (train, sampled_bands(train))}
        if val is not None:
            samples["data.val_path"] = (val, sampled_bands(val))
        kind = kind_of(samples["data.path"][1]) if stored is None else _stored_kind(stored)
        pixel_format = _chosen_bands(data, kind)
        for key, (source, sample) in samples.items():
            check_sample(key, source, pixel_format, sample)
        if pixel_format is None:
            keys = RGB_KEYS | {key: _three(key, getattr(data, key)) for key in ("mean", "std")}
        elif stored is not None and _reads_alike(pixel_format, PixelFormat.of(stored)):
            keys = _with_statistics(data, pixel_format, has_rgb_weights, lambda key, _: stored[key])
        else:
            keys = _with_statistics(
                data, pixel_format, has_rgb_weights, _Estimates(train, pixel_format, has_rgb_weights)
            )
        all_sampled = [bands for _, sample in samples.values() for bands in sample]
        return keys, band_warnings(PixelFormat.of(keys), all_sampled)

    keys, warnings = comm.json_from_first_rank(on_first_rank)
    return Settled(frozen_copy(data, **keys), warnings)


def _stored_kind(stored: Mapping[str, Any]) -> Kind:
    pixel_format = PixelFormat.of(stored)
    return Kind(3, ordinary=True) if pixel_format is None else Kind(pixel_format.band_count, ordinary=False)


def _reads_alike(ours: PixelFormat, stored: PixelFormat | None) -> bool:
    """Return whether the statistics of the stored format hold for ours."""
    deciding = ("channels", "scaling", "window")
    return stored is not None and all(getattr(ours, key) == getattr(stored, key) for key in deciding)


def _chosen_bands(data: DataConfig, kind: Kind) -> PixelFormat | None:
    """Return the format without its range, or None for 8-bit RGB."""
    given = [key for key in FORMAT_KEYS if key != "channels" and getattr(data, key) != getattr(_DEFAULTS, key)]
    if kind.ordinary and kind.band_count <= 3 and data.rgb_bands == [0, 1, 2]:  # That says nothing new.
        given.remove("rgb_bands")
    channels = data.channels
    if not given and (channels == "rgb" or (channels == "auto" and kind.ordinary)):
        return None
    count = data.band_count or kind.band_count
    if channels == "rgb":
        if data.rgb_bands is None and count not in (1, 3):
            raise UserError(f"data.channels=rgb needs data.rgb_bands=[R,G,B], since the images have {in_words(count)}.")
        channels = data.rgb_bands or [0, count // 2, count - 1]
    if isinstance(channels, str):
        channels = list(range(count))
    for key, bands in (("channels", channels), ("rgb_bands", data.rgb_bands or [])):
        if max(bands, default=0) >= count:
            raise UserError(
                f"data.{key} names band {max(bands)}, and the images have {in_words(count)}.\n"
                f"Bands are counted from 0, so the last is {count - 1}."
            )
    if not set(data.rgb_bands or ()) <= set(channels):
        raise UserError(
            f"data.rgb_bands={data.rgb_bands} names a band that is not in data.channels={channels}.\n"
            "Both count the bands of a file. Add it there, or leave out data.rgb_bands."
        )
    return PixelFormat.of(vars(data) | {"channels": channels, "band_count": count, "low": None, "high": None})


class _Estimates:
    """Gives the value of a key, given the keys that are settled so far. It reads the images when first asked."""

    def __init__(self, source: Source, pixel_format: PixelFormat, has_rgb_weights: bool) -> None:
        self._source = source
        self._format = pixel_format
        self._has_rgb_weights = has_rgb_weights

    def __call__(self, key: str, settled: Keys) -> Any:
        count = self._format.channel_count
        if key == "nodata":
            return self._sample.pixel_format.nodata
        if key in ("low", "high"):
            return self._ranges[key == "high"]
        return self._sample.moments(settled["low"] or [0] * count, settled["high"] or [1] * count)[key == "std"]

    @functools.cached_property
    def _sample(self) -> ValueSample:
        return sample_values(self._source, self._format)

    @functools.cached_property
    def _ranges(self) -> tuple[list[float], list[float]]:
        low, high = self._sample.ranges()
        if self._format.window and min(low) >= 0 and max(high) <= 1:  # The window is the range that was asked for.
            return [0.0] * len(low), [1.0] * len(high)
        if self._has_rgb_weights and self._sample.eight_bits:  # The weights have seen such values as they are.
            for channel in self._format.rgb_channels or ():
                low[channel], high[channel] = 0.0, 255.0
        return low, high


def _with_statistics(
    data: DataConfig, pixel_format: PixelFormat, has_rgb_weights: bool, find: Callable[[str, Keys], Any]
) -> Keys:
    """Return the format's keys, `mean` and `std`. `find` gives those that are not set."""
    keys = pixel_format.keys()
    moments = {key: _given_moments(key, data, pixel_format, has_rgb_weights) for key in ("mean", "std")}
    if pixel_format.scaling == "dataset":
        for key in ("low", "high"):
            given = getattr(data, key)
            keys[key] = find(key, keys) if given is None else _one_a_channel(key, given, pixel_format)
        _require_ranges(pixel_format.channels, keys["low"], keys["high"])
    # A run or an export gives every other key, and its null for this one is settled too.
    range_is_open = pixel_format.scaling == "dataset" and None in (data.low, data.high)
    if data.nodata is None and (range_is_open or None in (*moments["mean"], *moments["std"])):
        keys["nodata"] = find("nodata", keys)
    for key, values in moments.items():
        if None in values:
            values = [found if own is None else own for own, found in zip(values, find(key, keys), strict=True)]
        keys[key] = values
    return keys


def _given_moments(key: str, data: DataConfig, pixel_format: PixelFormat, has_rgb_weights: bool) -> list[float | None]:
    """Return `data.mean` or `data.std` for each channel, with None where it is open."""
    given = getattr(data, key)
    values: list[float | None] = [None] * pixel_format.channel_count
    if not (has_rgb_weights and len(given) == 3):
        is_open = given == getattr(_DEFAULTS, key) and data.estimate_normalization
        return values if is_open else [*_one_a_channel(key, given, pixel_format)]
    # Keys that come from a run have a `band_count`, and are in the order of the channels already.
    if pixel_format.channel_count == 3 and (data.band_count or pixel_format.rgb_channels == (0, 1, 2)):
        return given
    colours = pixel_format.rgb_channels or ()
    for channel in set(colours):
        shares = [value for value, place in zip(given, colours, strict=True) if place == channel]
        values[channel] = round(sum(shares) / len(shares), 6)
    return values


def _one_a_channel(key: str, given: list[float], pixel_format: PixelFormat) -> list[float]:
    count = pixel_format.channel_count
    if len(given) not in (1, count):
        raise UserError(
            f"data.{key} has {len(given)} values, and the network gets {in_words(count)}.\n"
            "Give one value for each, or one for all, or leave the key out to have it estimated."
        )
    return given * (count // len(given))


def _three(key: str, given: list[float]) -> list[float]:
    if len(given) != 3:
        listed = ",".join(f"{value:g}" for value in given)
        raise UserError(f"data.{key}=[{listed}] must be a list of 3 numbers, since the images are 8-bit RGB.")
    return given


def _require_ranges(bands: tuple[int, ...], lows: list[float], highs: list[float]) -> None:
    for band, low, high in zip(bands, lows, highs, strict=True):
        if low >= high:
            raise UserError(
                f"data.low must be below data.high, and for band {band} they are {low:g} and {high:g}.\n"
                "Set both, in the files' own units."
            )
