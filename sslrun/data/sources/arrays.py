"""Serves images of one size from one array."""

import numpy as np

from sslrun.data.source import GREY, RGB, Decoded, Picture, Source


class ArraySource(Source):
    in_memory = True

    def __init__(self, prefix: str, images: np.ndarray, labels: np.ndarray, classes: list[str]) -> None:
        """`images` is uint8 [n, height, width, 3], or grey without the last axis. An image's name is prefix/index."""
        super().__init__(np.asarray(labels).astype(np.int64), classes)
        self._prefix = prefix
        self._bands = GREY if images.ndim == 3 else RGB
        if images.ndim == 3:
            images = np.stack([images] * 3, axis=-1)
        self._images = images

    def name(self, index: int) -> str:
        return f"{self._prefix}/{index}"

    def open(self, index: int) -> Picture:
        return Decoded({1: self._images[index]}, self._bands)
