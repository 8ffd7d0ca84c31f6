"""The Python that prepares a deep or multi-band image without sslrun, as the loading code of an export has it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sslrun.data.images.pixel_format import LARGEST_MEASUREMENT, OVERSHOOT, OWN_RANGE, OWN_RANGE_PIXELS, PixelFormat
from sslrun.errors import RunError, brief
from sslrun.weights.preprocessing import Preprocessing

_TOLERANCE = 1e-4
"""The code's pixels may differ from sslrun's by this share of a channel's range."""

_REGION = """\
    top, left = (max(0, length - {region}) // 2 for length in values.shape[:2])
    values = values[top : top + {region}, left : left + {region}]
"""
_STORED_RANGE = """\
    low = np.array({low})
    high = np.array({high})
"""
_OWN_RANGE = f"""\
    # Each channel's own range, from an even grid of its pixels.
    step = max(1, int((values.shape[0] * values.shape[1] / {OWN_RANGE_PIXELS}) ** 0.5))
    grid = values[::step, ::step].reshape(-1, values.shape[2])
    grid = np.where(np.isnan(grid).all(axis=0), 0, grid)
    low, high, highest = np.nanquantile(grid, {[*OWN_RANGE, 1]}, axis=0, method="nearest")
    high = np.where(high > low, high, highest)
    high = np.where(high > low, high, low + 1)
"""


def preprocess_function(preprocessing: Preprocessing, as_tensor: bool) -> str:
    """Return the source of `preprocess`, which needs NumPy as np, and torch if it gives a tensor."""
    pixel_format = preprocessing.pixel_format
    assert pixel_format is not None
    size = preprocessing.size
    result = '((pixels - mean) / std).astype(np.float32, order="C")'
    if as_tensor:
        result = f"torch.from_numpy({result})"
    return f'''\
def preprocess(values, nodata={pixel_format.nodata}):
    """Take a file's values [height, width, {pixel_format.band_count}], and the value that marks missing data in it.

    {_which_values(pixel_format)}
    """
    values = np.atleast_3d(values)
{_choosing(pixel_format)}\
    missing = (values == nodata) | ~(np.abs(values.astype(np.float64)) < {LARGEST_MEASUREMENT})
    values = np.where(missing, np.nan, values.astype(np.float64))
{_range(pixel_format)}\
    pixels = np.nan_to_num((values - low) / (high - low)).clip({-OVERSHOOT}, {1 + OVERSHOOT})
    side = round(min(pixels.shape[:2]) * {preprocessing.crop_fraction})
    top, left = ((length - side) // 2 for length in pixels.shape[:2])
    pixels = pixels[top : top + side, left : left + side].transpose(2, 0, 1)
    # An antialiased bilinear filter.
    distances = np.arange(side) + 0.5 - (np.arange({size})[:, None] + 0.5) * (side / {size})
    weights = (1 - np.abs(distances) / max(side / {size}, 1)).clip(0)
    weights /= weights.sum(axis=1, keepdims=True)
    pixels = weights @ pixels @ weights.T
    mean = np.array({preprocessing.mean})[:, None, None]
    std = np.array({preprocessing.std})[:, None, None]
    return {result}'''


def _which_values(pixel_format: PixelFormat) -> str:
    if pixel_format.window is None:
        return "They are unscaled. DICOM values are those after the modality LUT and any MONOCHROME1 inversion."
    window = "the file's window" if pixel_format.window == "file" else f"the window {list(pixel_format.window)}"
    return f"They are DICOM values after the modality LUT, {window} and any MONOCHROME1 inversion, from 0 to 1."


def _choosing(pixel_format: PixelFormat) -> str:
    """Return the lines that check the bands, and take the region and the channels."""
    count = pixel_format.band_count
    lines = ""
    if count == 3:
        lines += "    if values.shape[2] == 1:\n        values = values.repeat(3, axis=2)\n"
    lines += f"    if values.shape[2:] != ({count},):\n"
    lines += f'        raise ValueError(f"The values are {{values.shape}}, and not [height, width, {count}].")\n'
    if pixel_format.region is not None:
        lines += _REGION.format(region=pixel_format.region)
    if pixel_format.channels != tuple(range(count)):
        lines += f"    values = values[..., {list(pixel_format.channels)}]\n"
    return lines


def _range(pixel_format: PixelFormat) -> str:
    if pixel_format.low is None or pixel_format.high is None:
        return _OWN_RANGE
    return _STORED_RANGE.format(low=list(pixel_format.low), high=list(pixel_format.high))


def verify_preprocess(preprocess: Callable[[np.ndarray], Any], preprocessing: Preprocessing) -> None:
    """Raise a RunError unless the code's `preprocess` makes sslrun's pixels of an image with some faulty values."""
    pixel_format = preprocessing.pixel_format
    assert pixel_format is not None
    channels = list(pixel_format.channels)
    values = np.random.default_rng(0).uniform(-0.2, 1.2, (75, 98, pixel_format.band_count))
    values[36, 48] = np.nan
    values[37, 49] = 100
    if pixel_format.low is not None and pixel_format.high is not None:
        low = np.array(pixel_format.low)
        values[..., channels] = low + values[..., channels] * (pixel_format.high - low)
    if pixel_format.nodata is not None:
        values[38, 50] = pixel_format.nodata
    try:
        difference = np.asarray(preprocess(values)) - preprocessing(values).numpy()
    except Exception as error:  # Any failure of the code means the same here.
        raise RunError(f"The export's preprocess does not run, so it was not written: {brief(error)}") from None
    share = np.abs(difference * np.array(preprocessing.std)[:, None, None]).max()
    if not share <= _TOLERANCE:
        raise RunError(f"The export's preprocess is off by {share:.2g} of a channel's range, so it was not written.")
