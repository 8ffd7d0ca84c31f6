"""Encodes a fixed sample of images, which needs no labels and no validation set."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.data.loading.loader import Loader
from sslrun.data.source import NO_LABEL, Source
from sslrun.data.subset import sample_of
from sslrun.diagnostics.findings import ImageResults, conditions_of
from sslrun.diagnostics.likeness import MOST_IMAGES
from sslrun.evaluation.batches import BetweenBatches, FixedBatches
from sslrun.evaluation.features import Encoder
from sslrun.monitor.projector import Sample
from sslrun.seeding import Stream

_LARGEST_THUMBNAIL = 64
"""With this side, the largest sample fits the projector's sprite of 8,192 pixels a side."""


class FeatureSampler:
    def __init__(
        self, encoder: Encoder, loader: Loader, feature_dim: int, images: int, batch_size: int, seed: int
    ) -> None:
        self.encoder = encoder
        self.loader = loader
        self._feature_dim = feature_dim
        self._plan = FixedBatches(sample_of(len(loader.source), images, seed, Stream.MONITOR), batch_size, seed)
        self._conditions = conditions_of([(loader.source, self._plan.indices)])
        self._side = min(_LARGEST_THUMBNAIL, loader.blank(centered=True).views[0].shape[-1])

    def __call__(self, between_batches: BetweenBatches) -> Sample:
        count = len(self._plan.indices)
        source = self.loader.source
        tables = [
            self.encoder.zeros(count, self._feature_dim),
            self.encoder.zeros(count, 3, self._side, self._side, dtype=torch.uint8),
        ]
        with self.encoder.engine.evaluation():
            indices, tables = self.encoder.tables(self.loader, self._plan, between_batches, tables, self._rows)
        classes = [_class_names(source, index) for index in indices.tolist()]
        names = [source.name(index) for index in indices.tolist()]
        return Sample(indices, tables[0].cpu(), tables[1].cpu(), names, classes)

    def results(self, sample: Sample) -> ImageResults:
        """Return the features of the part of the sample that is compared with step 0."""
        stride = math.ceil(len(self._plan.indices) / MOST_IMAGES)
        rows = np.isin(sample.indices, self._plan.indices[::stride])
        return ImageResults(sample.indices[rows], sample.features.numpy()[rows], self._conditions)

    def _rows(self, batch: Batch, features: Tensor) -> list[Tensor]:
        pixels = F.adaptive_avg_pool2d(self.loader.augmenter.pictures(batch.views[0]), self._side)
        return [features, pixels.mul_(255).round_().to(torch.uint8)]


def _class_names(source: Source, index: int) -> str:
    """Return the image's classes as one text, which is empty if it has none."""
    if source.label_sets is not None:
        return ", ".join(source.classes[label] for label in np.flatnonzero(source.label_sets[index]))
    label = source.labels[index]
    return "" if label == NO_LABEL else source.classes[label]
