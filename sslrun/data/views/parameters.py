"""Draws the random choices of a view's flip, colours and blur, which follow from the samples' keys."""

from dataclasses import dataclass, fields

import numpy as np

from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.crops import view_keys
from sslrun.seeding import Stream, uniform

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)

# The column at which each parameter begins in a row of `AugmentParameters.table`, and the length of a row.
OPERATIONS = 0
AMOUNTS = 4
FLIP = 8
GRAYSCALE = 9
SIGMA = 10
SOLARIZE = 11
COLUMNS = 12


@dataclass(frozen=True)
class AugmentParameters:
    """Holds one view's random choices, with a row for each sample."""

    flip: np.ndarray
    jitter: np.ndarray
    order: np.ndarray
    """Each row of [n, 4] has BRIGHTNESS to HUE in the order of application."""
    amounts: np.ndarray
    """Each row of [n, 4] has the factors of brightness, contrast and saturation, and the hue shift."""
    grayscale: np.ndarray
    sigma: np.ndarray
    """The blur's standard deviation is 0 for a sample without blur."""
    solarize: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "AugmentParameters":
        return AugmentParameters(*(getattr(self, field.name)[rows] for field in fields(self)))

    def table(self) -> np.ndarray:
        """Return [n, COLUMNS] for a kernel. The operations and their amounts are in order, and -1 is no operation."""
        operations = np.where(self.jitter[:, None], self.order, -1)
        amounts = np.take_along_axis(self.amounts, self.order, axis=1)
        return np.column_stack([operations, amounts, self.flip, self.grayscale, self.sigma, self.solarize])


def draw(views: ViewsConfig, view: int, keys: np.ndarray) -> AugmentParameters:
    """Return the parameters of this view for the samples with these keys."""
    numbers = uniform(view_keys(keys, view), Stream.COLOR, 14)
    flip, jitter, grayscale, blur, sigma, solarize = numbers[:, :6].T
    spread = np.array([views.brightness, views.contrast, views.saturation])
    low = np.append((1 - spread).clip(0), -views.hue)
    high = np.append(1 + spread, views.hue)
    blur_p, solarize_p = (chances[min(view, len(chances) - 1)] for chances in (views.blur_p, views.solarize_p))
    return AugmentParameters(
        flip=flip < views.flip_p,
        jitter=jitter < views.jitter_p,
        order=numbers[:, 6:10].argsort(axis=1),
        amounts=low + (high - low) * numbers[:, 10:],
        grayscale=grayscale < views.grayscale_p,
        sigma=np.interp(sigma, (0, 1), views.blur_sigma) * (blur < blur_p),
        solarize=solarize < solarize_p,
    )


def draw_channels(
    views: ViewsConfig, view: int, keys: np.ndarray, draws: AugmentParameters, channels: int
) -> np.ndarray:
    """Return [3, n, channels]: each channel's factors of brightness and of contrast, and 1 unless it is dropped.

    The factors are those in `draws`, which all channels share, times one of the channel's own.
    """
    numbers = uniform(view_keys(keys, view), Stream.CHANNELS, 3 * channels).reshape(len(keys), 3, channels)
    brightness, contrast, luck = numbers.swapaxes(0, 1)
    kept = (luck >= views.channel_drop_p) | (luck == luck.max(axis=1, keepdims=True))
    shared = draws.amounts[:, [BRIGHTNESS, CONTRAST]].T[..., None]
    own = 1 + views.channel_jitter * (2 * np.stack([brightness, contrast]) - 1)
    return np.where(draws.jitter[:, None], np.stack([*(shared * own), kept]), 1.0)


def draw_orientation(views: ViewsConfig, view: int, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which of the samples with these keys are flipped from top to bottom, and which are turned by a quarter."""
    flip, turn = uniform(view_keys(keys, view), Stream.ORIENTATION, 2).T
    return flip < views.vertical_flip_p, turn < views.quarter_turn_p
