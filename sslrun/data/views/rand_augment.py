"""RandAugment (Cubuk et al., 2020), in the form that fine-tunes MAE and DeiT: timm's `rand-mN-mstd0.5-inc1`.

It runs in the workers, through Pillow. An operation takes an image, a strength from 0 to 1, and a sign.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from sslrun.data.views.noise import keyed_normal
from sslrun.seeding import keyed_uniform

Operation = Callable[[Image.Image, float, int], Image.Image]

_OPERATIONS_A_VIEW = 2
_CHANCE = 0.5
"""An operation that was drawn is applied with this probability."""
_LARGEST_MAGNITUDE = 10
_MAGNITUDE_STD = 0.5
_IMAGENET_MEAN = (124, 116, 104)


def _resampling(image: Image.Image) -> dict[str, Any]:
    """Return Pillow's arguments for moving the image. A single band is filled up with its own mean."""
    fill = _IMAGENET_MEAN if image.mode == "RGB" else float(np.asarray(image).mean())
    return {"resample": Image.Resampling.BICUBIC, "fillcolor": fill}


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, **_resampling(image))


def _posterize(image: Image.Image, strength: float, sign: int) -> Image.Image:
    dropped_bits = 4 + int(4 * strength)
    # ImageOps.posterize refuses to drop all eight.
    return image.point(lambda value: value >> dropped_bits << dropped_bits)


def _solarize_add(image: Image.Image, strength: float, sign: int) -> Image.Image:
    """Brighten the darker half of the values."""
    return image.point(lambda value: value + int(110 * strength) * (value < 128))


def _enhancing(enhancer: Any) -> Operation:
    return lambda image, strength, sign: enhancer(image).enhance(max(0.1, 1 + 0.9 * strength * sign))


_GEOMETRIC: dict[str, Operation] = {
    "rotate": lambda image, strength, sign: image.rotate(30 * strength * sign, **_resampling(image)),
    "shear_x": lambda image, strength, sign: _affine(image, 1, 0.3 * strength * sign, 0, 0, 1, 0),
    "shear_y": lambda image, strength, sign: _affine(image, 1, 0, 0, 0.3 * strength * sign, 1, 0),
    "translate_x": lambda image, strength, sign: _affine(image, 1, 0, 0.45 * strength * sign * image.width, 0, 1, 0),
    "translate_y": lambda image, strength, sign: _affine(image, 1, 0, 0, 0, 1, 0.45 * strength * sign * image.height),
}
OPERATIONS: dict[str, Operation] = {
    "auto_contrast": lambda image, strength, sign: ImageOps.autocontrast(image),
    "equalize": lambda image, strength, sign: ImageOps.equalize(image),
    "invert": lambda image, strength, sign: ImageOps.invert(image),
    "posterize": _posterize,
    "solarize": lambda image, strength, sign: ImageOps.solarize(image, 256 - int(256 * strength)),
    "solarize_add": _solarize_add,
    "color": _enhancing(ImageEnhance.Color),
    "contrast": _enhancing(ImageEnhance.Contrast),
    "brightness": _enhancing(ImageEnhance.Brightness),
    "sharpness": _enhancing(ImageEnhance.Sharpness),
    **_GEOMETRIC,
}
"""A draw is a place in this order, so changing it changes every run that uses RandAugment."""


class Step(NamedTuple):
    name: str
    strength: float
    sign: int


def draw_steps(keys: np.ndarray, magnitude: float) -> list[list[Step]]:
    """Return the operations that the view with each of these keys gets, in their order."""
    numbers = keyed_uniform(keys, "sslrun.rand_augment", 3 * _OPERATIONS_A_VIEW)
    choices, chances, coins = np.split(numbers, 3, axis=1)
    names = np.array(list(OPERATIONS))[(choices * len(OPERATIONS)).astype(int)]
    magnitudes = magnitude + _MAGNITUDE_STD * keyed_normal(keys, "sslrun.rand_augment_magnitude", _OPERATIONS_A_VIEW)
    strengths = magnitudes.clip(0, _LARGEST_MAGNITUDE) / _LARGEST_MAGNITUDE
    signs = np.where(coins < 0.5, -1, 1)
    steps: list[list[Step]] = [[] for _ in keys]
    for row, place in np.argwhere(chances < _CHANCE).tolist():
        steps[row].append(Step(str(names[row, place]), float(strengths[row, place]), int(signs[row, place])))
    return steps


def rand_augment_(crops: np.ndarray, keys: np.ndarray, magnitude: float) -> None:
    """Augment one view's crops [n, side, side, channels] in place, given that view's keys.

    Deep and multi-band images, whose crops are floats, have no colours. They get only the geometric operations.
    """
    for crop, steps in zip(crops, draw_steps(keys, magnitude), strict=True):
        if crops.dtype == np.uint8:
            _apply_(crop, steps)
            continue
        geometric = [step for step in steps if step.name in _GEOMETRIC]
        for channel in range(crop.shape[2]):
            _apply_(crop[..., channel], geometric)


def _apply_(pixels: np.ndarray, steps: list[Step]) -> None:
    if not steps:
        return
    image = Image.fromarray(pixels)
    for name, strength, sign in steps:
        image = OPERATIONS[name](image, strength, sign)
    pixels[...] = np.asarray(image)
