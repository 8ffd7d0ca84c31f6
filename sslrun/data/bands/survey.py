"""Looks at the headers of a few images, to learn what kind of data set they belong to."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sslrun.data.images.pixel_format import PixelFormat, in_words
from sslrun.data.source import Bands, Picture, Source, UnreadableImage, bands_of
from sslrun.data.subset import sample_of
from sslrun.errors import UserError
from sslrun.seeding import Stream

_HEADERS = 32
_FAR_ABOVE_EIGHT_BITS = 1000
_GREY_AND_RGB = {1, 3}
_MOST_BANDS_OF_A_PICTURE = 4
_LEAST_ORDINARY_SHARE = 0.1
"""From this share of 8-bit files, 16-bit grey or RGB files beside them are taken for photographs too."""


class Kind(NamedTuple):
    band_count: int
    ordinary: bool
    """The images are 8-bit grey or RGB."""


def sampled_pictures(source: Source, count: int) -> Iterator[tuple[int, Picture]]:
    """Yield a random sample's readable images with their indices. No seed of a run changes the sample."""
    indices = sample_of(len(source), count, Stream.STATISTICS)
    # Whoever stops early must not get the first classes alone.
    spread = np.argsort(np.arange(len(indices)) * 0.618034 % 1)
    for index in indices[spread].tolist():
        with contextlib.suppress(UnreadableImage):
            picture = source.open(index)
            bands_of(picture)  # A header may be sound up to its bands.
            yield index, picture


def sampled_bands(source: Source) -> list[Bands]:
    return [bands_of(picture) for _, picture in sampled_pictures(source, _HEADERS)]


def kind_of(sample: list[Bands]) -> Kind:
    """Return the kind of most images. A mix of grey and RGB ones is RGB."""
    counts = Counter(bands.count for bands in sample)
    count = max(counts, key=lambda count: (counts[count], count), default=3)
    if count in _GREY_AND_RGB and counts[3]:
        count = 3
    deep = [bands for bands in sample if not bands.ordinary]
    ordinary = len(sample) - len(deep)
    if all(map(_may_be_photograph, deep)) and ordinary >= _LEAST_ORDINARY_SHARE * len(sample):
        return Kind(count, True)
    return Kind(count, ordinary >= len(deep))


def _may_be_photograph(deep: Bands) -> bool:
    """A DICOM file is none, although a scan often comes with 8-bit screenshots."""
    return deep.count in _GREY_AND_RGB and deep.dtype == np.uint16 and not deep.takes_window


def check_sample(key: str, source: Source, pixel_format: PixelFormat | None, sample: list[Bands]) -> None:
    """Refuse a source of which the format can read less than half. `sample` is its `sampled_bands`."""
    if pixel_format is None and all(bands.ordinary for bands in sample):
        return
    faults = []
    for index, picture in sampled_pictures(source, _HEADERS):
        try:
            _try(picture, pixel_format)
        except UnreadableImage as error:
            faults.append(f"{source.name(index)!r}: {error}")
    if 2 * len(faults) <= len(sample):
        return
    message = f"{key}: {len(faults)} of {len(sample)} sampled images cannot be used, such as {faults[0]}."
    count = kind_of(sample).band_count
    if pixel_format is None:
        message += (
            f"\nThey have {in_words(count)}, and the network takes the 3 bands of 8-bit RGB. If all images are of "
            "this kind, add data.channels=all, or choose three bands with data.channels=rgb data.rgb_bands=[R,G,B]."
        )
    raise UserError(message)


def _try(picture: Picture, pixel_format: PixelFormat | None) -> None:
    if pixel_format is not None:
        pixel_format.require_bands(picture)
        pixel_format.require_room(*(min(side, pixel_format.region or side) for side in picture.shape))
    elif not bands_of(picture).ordinary:
        picture.pixels()


def band_warnings(pixel_format: PixelFormat | None, sample: list[Bands]) -> list[str]:
    """Return a warning for each way in which the format does not suit the sampled images."""
    if pixel_format is None:
        return _losses_in_rgb(sample)
    if not pixel_format.window:
        return _unsuitable_range(pixel_format, sample)
    others = sum(not bands.takes_window for bands in sample)
    if not others:
        return []
    return [
        f"data.window applies only to DICOM files, and {others} of {len(sample)} sampled images are none. "
        "For those, data.low and data.high choose the values."
    ]


def _losses_in_rgb(sample: list[Bands]) -> list[str]:
    warnings = []
    # An image with still more bands is unreadable, and is reported as such.
    deep = sum(not bands.ordinary and bands.count <= _MOST_BANDS_OF_A_PICTURE for bands in sample)
    if deep:
        warnings.append(
            f"{deep} of {len(sample)} sampled images have more than 8 bits or further bands, and are reduced to 8-bit "
            "RGB. data.channels=all keeps their depth, and data.scaling=image suits a mix of depths."
        )
    paged = sum(bands.ordinary and bands.in_pages for bands in sample)
    if paged:
        warnings.append(
            f"{paged} of {len(sample)} sampled images have several pages, and only the first is used. "
            "If the pages are channels, add data.channels=all."
        )
    return warnings


def _unsuitable_range(pixel_format: PixelFormat, sample: list[Bands]) -> list[str]:
    fitting = [bands for bands in sample if bands.count in (1, pixel_format.band_count)]
    eight_bits = [bands.dtype.itemsize == 1 for bands in fitting]
    if pixel_format.scaling == "image" or not any(eight_bits):
        return []
    if not all(eight_bits):
        return ["Some images have 8 bits and others have more, and one range serves both. Try data.scaling=image."]
    if max(pixel_format.high or [0]) > _FAR_ABOVE_EIGHT_BITS:
        return ["The images have 8 bits, and data.high is meant for deeper ones. Try data.low=0 data.high=255."]
    return []
