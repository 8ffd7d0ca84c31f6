"""From what a Dataset's `__getitem__` returns to a picture and a label."""

import io
import math
import os
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps

from sslrun.data.images import decode
from sslrun.data.images.arrays import ArrayPicture, pillow_picture
from sslrun.data.images.raster import MAX_BANDS, bands_come_first
from sslrun.data.source import Picture, decoded_bytes

Label = int | str | None

ACCEPTED = (
    "An item is an image or an (image, label) pair. An image is a Pillow image, an array [height, width] or "
    "[height, width, channels], a tensor [channels, height, width], bytes or a path. "
    "A label is a whole number, a string or None."
)

_READ_AS_FILES = ("JPEG", "MPO", "PNG", "TIFF", "PPM", "AVIF")
"""For these formats, sslrun's reading of a file can give other pixels than Pillow's."""


class WrongItem(Exception):
    """The message continues a sentence that begins with the item's name."""


class Item:
    """An item whose types have been checked. Files are read, and Pillow images decoded, only on demand."""

    def __init__(self, value: Any) -> None:
        self.is_pair = False
        self.label: Label = None
        image = value
        if isinstance(value, tuple | list):
            if len(value) not in (1, 2):
                raise WrongItem(f"is a {type(value).__name__} of {len(value)} values.\n{ACCEPTED}")
            image = value[0]
            self.is_pair = len(value) == 2
        self._image = _checked_image(image)
        if self.is_pair:
            self.label = label_of(value[1])

    @property
    def path(self) -> str | None:
        """Return the image's path, if it was given as one."""
        if isinstance(self._image, str):
            return self._image
        return None

    def picture(self) -> Picture:
        """Return the picture that the same image would give as a file in a folder."""
        image = self._image
        if isinstance(image, str):
            return decode.ImageFile(image)
        if isinstance(image, bytes):
            return decode.EncodedImage(image)
        if isinstance(image, np.ndarray):
            return ArrayPicture(image)
        return _from_pillow(image)

    def content(self) -> bytes:
        """Return the bytes of a file, or else the pixels."""
        if isinstance(self._image, str):
            return decode.ImageFile(self._image).identity()
        if isinstance(self._image, bytes):
            return self._image
        return decoded_bytes(self.picture())

    def identity(self) -> bytes:
        """Return what tells this image from others. A file is known by its name, as it is in a folder."""
        if isinstance(self._image, str):
            return os.fsencode(os.path.basename(self._image))
        return self.content()


def label_of(value: Any) -> Label:
    """Return a label as a Python value. A negative number, NaN and the empty string are no label."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        if math.prod(value.shape) != 1:
            raise WrongItem(f"has a label of shape {list(value.shape)}.\n{ACCEPTED}")
        value = value.item()
    if isinstance(value, str):
        return str(value) or None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, float) and not value.is_integer():
        raise WrongItem(f"has the label {value}.\n{ACCEPTED}")
    if not isinstance(value, int | float):
        raise WrongItem(f"has a label of type {type(value).__name__}.\n{ACCEPTED}")
    if value < 0:
        return None
    return int(value)


def _checked_image(image: Any) -> str | bytes | np.ndarray | Image.Image:
    if isinstance(image, str | os.PathLike):
        return os.fsdecode(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, np.ndarray):
        return _checked_values(_array_with_bands_last(image), f"an array of shape {list(image.shape)}")
    if isinstance(image, torch.Tensor):
        return _checked_values(_tensor_with_bands_last(image), f"a tensor of shape {list(image.shape)}")
    raise WrongItem(f"gives an image of type {type(image).__name__}.\n{ACCEPTED}")


def _array_with_bands_last(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and bands_come_first(array.shape):
        return array.transpose(1, 2, 0)
    return array


def _tensor_with_bands_last(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:  # NumPy does not have it.
        tensor = tensor.float()
    values = tensor.numpy(force=True)
    if values.ndim != 3:
        return values
    if values.shape[2] <= 4 < values.shape[0] or values.shape[0] == values.shape[1] > max(4, values.shape[2]):
        raise WrongItem(f"gives a tensor of shape {list(values.shape)}, whose channels seem to be last.\n{ACCEPTED}")
    return values.transpose(1, 2, 0)


def _checked_values(values: np.ndarray, description: str) -> np.ndarray:
    """Return a copy as [height, width, channels], since a Dataset may fill one buffer again for each item."""
    if values.ndim == 2:
        values = values[..., None]
    if values.ndim != 3 or values.shape[2] > MAX_BANDS or values.size == 0:
        raise WrongItem(f"gives {description}, which is no image of 1 to {MAX_BANDS} channels.\n{ACCEPTED}")
    if values.dtype.kind not in "buif":
        raise WrongItem(f"gives values of type {values.dtype}.\n{ACCEPTED}")
    return np.array(values)


def _from_pillow(image: Image.Image) -> Picture:
    unread = _unread_file(image)
    if unread is not None:
        return unread
    with decode.blaming_the_file():
        image.load()
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
        return pillow_picture(image)


def _unread_file(image: Image.Image) -> Picture | None:
    """Return the file of an image that is just as `Image.open` left it. A large JPEG then decodes at a lower size."""
    if not (isinstance(image, ImageFile.ImageFile) and image.tile and image.format in _READ_AS_FILES):
        return None
    if image.tell() or image.decoderconfig:  # `seek` has chosen another frame, or `draft` another size.
        return None
    if image.filename:
        return decode.ImageFile(os.fsdecode(image.filename))
    if isinstance(image.fp, io.BytesIO):
        return decode.EncodedImage(image.fp.getvalue())
    return None
