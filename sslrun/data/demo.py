"""The embedded Fashion-MNIST subset. Credit and licence are in fashion_mnist/LICENSE."""

from pathlib import Path

import numpy as np

from sslrun.data.source import Decoded, Picture, Source

SUBSET_FILE = Path(__file__).parent / "fashion_mnist" / "subset.npz"
CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(",")  # noqa: SIM905


class DemoSource(Source):
    in_memory = True

    def __init__(self, split: str) -> None:
        with np.load(SUBSET_FILE) as subset:
            grey, labels = subset[f"{split}_images"], subset[f"{split}_labels"]
        super().__init__(labels.astype(np.int64), CLASSES)
        self._split = split
        self._images = np.stack([grey] * 3, axis=-1)

    def name(self, index: int) -> str:
        return f"demo/{self._split}/{index}"

    def open(self, index: int) -> Picture:
        return Decoded({1: self._images[index]})
