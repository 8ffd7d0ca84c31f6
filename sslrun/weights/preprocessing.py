import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from sslrun.data.config import DataConfig
from sslrun.data.images.arrays import ArrayPicture
from sslrun.data.images.decode import ImageFile, to_rgb
from sslrun.data.images.pixel_format import PixelFormat, in_words
from sslrun.data.sampler import Samples
from sslrun.data.source import NO_LABEL, Decoded, Picture, Source, UnreadableImage
from sslrun.data.sources.dataset_items import Item, WrongItem
from sslrun.data.views.crops import Cropper, center_box
from sslrun.errors import UserError
from sslrun.models.config import RGB

_Input = Image.Image | np.ndarray | Tensor | str | bytes | os.PathLike


@dataclass
class Preprocessing:
    size: int = DataConfig.size
    mean: list[float] = field(default_factory=lambda: DataConfig().mean)
    std: list[float] = field(default_factory=lambda: DataConfig().std)
    pixel_format: PixelFormat | None = None
    """It turns the values of deep or multi-band files into channels. With None, images are read as 8-bit RGB."""

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> "Preprocessing":
        """Return the preprocessing in the settled keys of `data`, as a run stores them."""
        return cls(data["size"], data["mean"], data["std"], PixelFormat.of(data))

    @property
    def channel_count(self) -> int:
        return len(self.mean)

    def require_known_scaling(self) -> None:
        """Refuse a network for other channels than RGB that comes without a pixel format, as a published one does."""
        if self.pixel_format is None and self.channel_count != RGB:
            raise UserError(
                f"The network takes {in_words(self.channel_count)}, and its weights do not tell how a file's values "
                "are scaled for it.\nAdapt it to your images with `sslrun train`, whose run stores their scaling, or "
                "prepare its input as its authors do."
            )

    @property
    def crop_fraction(self) -> float:
        """Return the share of the image's shorter side that the central crop takes."""
        return center_box((8000, 8000), self.size).height / 8000

    def __call__(self, image: _Input) -> Tensor:
        """Return the network's input [channels, size, size], as validation and `embed` make it."""
        self.require_known_scaling()
        first = Samples(np.zeros(1, np.int64), np.zeros(1, np.uint64))
        source = _OneImage(image, self.pixel_format)
        crops = Cropper(source, self.size, views=None, replace=False, pixel_format=self.pixel_format)(first)
        if crops.skipped and isinstance(image, np.ndarray | Tensor):
            raise UserError(f"The argument of preprocess has the shape {list(image.shape)}, and {crops.skipped[0]}.")
        if crops.skipped:
            raise UnreadableImage(f"{source.name(0)}: {crops.skipped[0]}")
        pixels = crops.views[0][0]
        if self.pixel_format is None:
            pixels = pixels / 255
        pixels = (pixels - torch.tensor(self.mean)) / torch.tensor(self.std)
        return pixels.permute(2, 0, 1).contiguous()

    def __str__(self) -> str:
        if self.pixel_format is not None:
            return f"{self.size} pixels, {self.channel_count} of {in_words(self.pixel_format.band_count)} at full depth"
        if self.channel_count != RGB:
            return f"{self.size} pixels, {in_words(self.channel_count)} of unknown scaling"
        return f"{self.size} pixels, mean {self.mean}, std {self.std}"


class _OneImage(Source):
    def __init__(self, image: _Input, pixel_format: PixelFormat | None) -> None:
        super().__init__(np.array([NO_LABEL]), [])
        self._image = image
        self._format = pixel_format

    def name(self, index: int) -> str:
        return "the given bytes" if isinstance(self._image, bytes) else str(self._image)

    def open(self, index: int) -> Picture:
        if isinstance(self._image, Image.Image) and self._format is None:
            return Decoded({1: to_rgb(ImageOps.exif_transpose(self._image))})
        if isinstance(self._image, bytes) and os.path.exists(self._image):  # A path, and not a file's content.
            return ImageFile(os.fsdecode(self._image))
        if isinstance(self._image, np.ndarray) and self._has_its_bands_last(self._image):
            return ArrayPicture(self._image)
        try:
            return Item((self._image,)).picture()
        except WrongItem as error:
            raise UserError(f"The argument of preprocess {error}") from None

    def _has_its_bands_last(self, array: np.ndarray) -> bool:
        """Return whether the number of bands tells the axes, which `Item` has to guess from the shape alone."""
        if self._format is None or array.dtype.kind not in "uif" or not array.size:
            return False
        return array.shape[2:] == (self._format.band_count,)
