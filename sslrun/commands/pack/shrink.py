"""Makes the bytes that a pack stores for an image."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from sslrun.data.config import PackConfig
from sslrun.data.images.decode import EncodedImage
from sslrun.data.source import Source

_LONGEST_JPEG_SIDE = 65_500


class Stored(NamedTuple):
    content: bytes
    extension: str
    original_bytes: int


def stored_form(config: PackConfig, source: Source, index: int) -> Stored:
    """Return the file itself or its shrunk form. It is always decoded, so that a pack holds only readable images."""
    picture = source.open(index)
    original = picture.content if isinstance(picture, EncodedImage) else b""
    shorter = min(picture.shape)
    if config.shorter_side is None or shorter <= config.shorter_side:
        pixels = picture.pixels(picture.reductions[-1])
        if isinstance(picture, EncodedImage):
            return Stored(original, picture.format.lower().replace("jpeg", "jpg"), len(original))
        return Stored(_encoded(Image.fromarray(np.ascontiguousarray(pixels)), format="PNG"), "png", pixels.nbytes)
    # A reduced decoding pads the edges, so a JPEG would shrink to other pixels than a PNG of the same picture.
    pixels = picture.pixels()
    height, width = (round(side * config.shorter_side / shorter) for side in picture.shape)
    image = Image.fromarray(np.ascontiguousarray(pixels)).resize((width, height), Image.Resampling.LANCZOS)
    original_bytes = len(original) or pixels.nbytes
    if max(height, width) > _LONGEST_JPEG_SIDE:
        return Stored(_encoded(image, format="PNG"), "png", original_bytes)
    return Stored(_encoded(image, format="JPEG", quality=config.quality), "jpg", original_bytes)


def _encoded(image: Image.Image, format: str, **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()
