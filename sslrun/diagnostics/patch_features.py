"""Looks at the patch features of a network in training: their mIoU against masks, and their principal colours."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.data.loading.loader import Loader
from sslrun.data.loading.whole_images import Sizing
from sslrun.data.masks.pairs import MaskedImages
from sslrun.data.sampler import samples_at
from sslrun.data.subset import sample_of
from sslrun.diagnostics.findings import Findings, ImageResults, conditions_of
from sslrun.engines.base import Engine
from sslrun.evaluation.batches import BetweenBatches, FixedBatches
from sslrun.evaluation.config import EvalConfig
from sslrun.evaluation.features import Encoder
from sslrun.evaluation.patches.validation import MaskValidator
from sslrun.monitor.metrics import MIOU
from sslrun.seeding import Stream

_PICTURED_IMAGES = 8


def last_map(engine: Engine, images: Tensor) -> Tensor:
    """Return the last feature map [n, width, rows, columns]. All ranks call this together, within an evaluation."""
    labels = torch.zeros(len(images), dtype=torch.int64, device=images.device)
    batch = Batch([images], labels, *samples_at(np.arange(len(images)), 0, 0))
    return engine(batch, maps_only=True)["maps"]


class MaskScorer:
    """Measures `val/miou` through the engine."""

    def __init__(self, validator: MaskValidator, config: EvalConfig, engine: Engine, workers: int) -> None:
        self.validator = validator
        self._engine = engine
        self._workers = workers
        train = validator.masked.train
        val = validator.masked.val
        self.images = len(train.pairs) + len(val.pairs)
        """It encodes this many whole images."""
        images = [(masked.source, _indices(masked)) for masked in (train, val)]
        self._conditions = conditions_of(images, config.patch_bank_size, repr(val.classes))

    def __call__(self, between_batches: BetweenBatches) -> Findings:
        with self._engine.evaluation():
            counts = self.validator(self._last_map, self._engine.precision, self._workers, between_batches)
        if counts is None:
            return Findings()
        miou = counts.miou()
        # The mIoU is no mean over images. The jackknife's values behave like its terms, once they have its mean.
        shares = counts.pseudo_values()
        results = ImageResults(counts.places, shares - shares.mean() + miou, self._conditions)
        return Findings({MIOU.key: miou}, {MIOU.key: results})

    def _last_map(self, images: Tensor) -> Tensor:
        return last_map(self._engine, images)


def _indices(masked: MaskedImages) -> np.ndarray:
    return np.array([pair.image for pair in masked.pairs])


class PatchSample(NamedTuple):
    indices: np.ndarray
    images: Tensor
    """These are [n, 3, side, side] on the host, with values in [0, 1]."""
    maps: Tensor
    """These are [n, width, rows, columns] on the host."""
    conditions: str


class PatchSampler:
    """Encodes the few fixed images whose patch features are drawn."""

    def __init__(self, encoder: Encoder, loader: Loader, sizing: Sizing, seed: int) -> None:
        self._encoder = encoder
        self._loader = loader
        self._shape = sizing.of(1, 1)
        indices = sample_of(len(loader.source), _PICTURED_IMAGES, seed, Stream.MONITOR)
        self._plan = FixedBatches(indices, _PICTURED_IMAGES, seed)

    def __call__(self) -> PatchSample | None:
        """Every rank encodes them all, since under FSDP it would otherwise wait in a forward of its own."""
        (batch,) = self._loader.centered(self._plan, [0])
        if not len(batch):
            return None
        images = F.interpolate(batch.views[0], self._shape, mode="bilinear")
        engine = self._encoder.engine
        with engine.evaluation():
            maps = [last_map(engine, part).cpu() for part in images.split(self._encoder.pass_size)]
        conditions = conditions_of([(self._loader.source, batch.indices)])
        return PatchSample(batch.indices, self._loader.augmenter.pictures(images).cpu(), torch.cat(maps), conditions)
