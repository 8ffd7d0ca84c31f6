"""Makes pictures of arrays and Pillow images that a program holds in memory."""

import functools

import numpy as np
from PIL import Image

from sslrun.data.images.pillow import to_rgb
from sslrun.data.images.raster import number_type
from sslrun.data.source import GREY, RGB, Bands, Decoded, Picture, Region, UnreadableImage, Window, cut


class ArrayPicture:
    """A `Picture` of values [height, width, channels].

    Each channel is a band, but `pixels` takes the last of two or four for alpha.
    """

    reductions = (1,)

    def __init__(self, values: np.ndarray) -> None:
        self._values = values
        self.shape: tuple[int, int] = values.shape[:2]
        self._white = 255
        if values.dtype.kind in "bf":
            self._white = 1
        elif values.dtype.kind == "u" and values.dtype.itemsize == 2:
            self._white = 65535

    @functools.cached_property
    def bands(self) -> Bands:
        values = self._values
        bits = None
        ordinary = self._holds_eight_bits()
        if values.dtype.kind == "b":
            bits = 1
        elif ordinary and values.dtype.kind in "iu" and values.dtype.itemsize > 1:
            bits = 8
        return Bands(values.shape[2], number_type(values.dtype), ordinary, bits=bits)

    def values(self, box: Region | None = None, window: Window = None) -> np.ndarray:
        return cut(self._values, box).astype(number_type(self._values.dtype), copy=False)

    def pixels(self, reduction: int = 1) -> np.ndarray:
        channels = self._values.shape[2]
        if channels > 4:
            raise UnreadableImage(f"it has {channels} bands, where grey or RGB is expected")
        levels = self._eight_bits()
        if channels in (2, 4):
            return to_rgb(Image.fromarray(levels))
        return levels.repeat(3 // channels, axis=2)

    def _eight_bits(self) -> np.ndarray:
        values = self._values
        if values.dtype == np.uint8:
            return values
        if not self._is_in_range():
            raise UnreadableImage(
                f"it has {values.dtype} values from {values.min():.3g} to {values.max():.3g}, outside 0 to "
                f"{self._white}. For photographs, leave out any Normalize: sslrun normalises after augmenting. "
                "For measurements, data.channels=all keeps the values"
            )
        return np.rint(values.astype(np.float64) * (255 / self._white)).astype(np.uint8)

    def _is_in_range(self) -> bool:
        extremes = np.array([self._values.min(), self._values.max()], np.float64)
        low, high = np.rint(extremes * (255 / self._white))
        return bool(low >= 0 and high <= 255)

    def _holds_eight_bits(self) -> bool:
        """Return whether the array is an 8-bit picture, perhaps in a wider type, as ToTensor gives it."""
        values = self._values
        if values.shape[2] > 4 or self._white > 255:
            return False
        if values.dtype == np.uint8:
            return True
        if not self._is_in_range():
            return False
        # Three channels of floats are a photograph even between the levels, where a Resize has put them.
        if values.dtype.kind != "f" or values.shape[2] == 3:
            return True
        levels = values.astype(np.float64) * 255
        tolerance = max(np.finfo(values.dtype).eps, np.finfo(np.float32).eps)
        return bool(np.allclose(levels, np.rint(levels), rtol=tolerance, atol=0))


def pillow_picture(image: Image.Image) -> Picture:
    """Return the picture of an upright Pillow image of any mode."""
    if image.mode == "F" or image.mode.startswith("I"):
        return _DeepPillowImage(image)
    return Decoded({1: to_rgb(image)}, GREY if image.mode in ("1", "L", "LA") else RGB)


class _DeepPillowImage:
    reductions = (1,)

    def __init__(self, image: Image.Image) -> None:
        self._image = image
        self._values = np.array(image)[..., None]
        self.shape = (image.height, image.width)
        self.bands = Bands(1, number_type(self._values.dtype), ordinary=False)

    def values(self, box: Region | None = None, window: Window = None) -> np.ndarray:
        return cut(self._values, box).astype(self.bands.dtype, copy=False)

    def pixels(self, reduction: int = 1) -> np.ndarray:
        try:
            return to_rgb(self._image)
        except ValueError as error:
            raise UnreadableImage(str(error)) from None
