"""The two shortcuts between an image and its batch change no pixel."""

import time

import numpy as np
import pytest
import torch

from sslrun.data.config import DataConfig
from sslrun.data.loading.loader import Loader
from sslrun.data.sampler import samples_at
from sslrun.data.sources.arrays import ArraySource
from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.resize import TINY_SIDE, TinyImages, resized_crop
from sslrun.runtime.precision import Precision


@pytest.mark.parametrize("size", [4, 7, 12, 14, 16, 24, 28, 32])
def test_tiny_crops_are_those_of_torchs_resize(size):
    random = np.random.default_rng(size)
    shapes = random.integers(1, TINY_SIDE + 1, (300, 2))
    shapes[:100] = TINY_SIDE
    images = [random.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]
    sides = random.integers(1, shapes + 1)
    boxes = np.hstack([random.integers(0, shapes - sides + 1), sides])
    expected = [resized_crop(image, box, size) for image, box in zip(images, boxes.tolist(), strict=True)]
    assert np.array_equal(TinyImages(images).resized_crops(boxes, size), expected)


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_batches_of_any_size_outlive_their_slots(workers):
    images = np.random.default_rng(0).integers(0, 256, (400, 16, 16, 3), np.uint8)
    source = ArraySource("noise", images, np.arange(400), [])
    parts = np.split(np.arange(400), [3, 4, 200, *range(205, 400, 13)])
    loader = Loader(source, DataConfig(size=16), ViewsConfig(), Precision("fp32", torch.device("cpu")), workers)
    normalize = loader.augmenter.normalize
    # Gives the workers time to overwrite whatever they may.
    loader.augmenter.normalize = lambda crops: (time.sleep(0.02), normalize(crops))[1]
    batches = list(loader.centered([samples_at(part, 0, 0) for part in parts], range(len(parts))))
    assert torch.cat([batch.labels for batch in batches]).tolist() == list(range(400))
    assert torch.equal(torch.cat([batch.views[0] for batch in batches]), normalize(torch.from_numpy(images)))
