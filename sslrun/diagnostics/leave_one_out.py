"""Scores the features by the training labels, for a run without labelled validation images."""

import numpy as np
import torch

from sslrun.data.loading.loader import Loader
from sslrun.data.source import NO_LABEL
from sslrun.data.subset import sample_of
from sslrun.diagnostics.findings import Findings, ImageResults, conditions_of
from sslrun.evaluation.batches import BetweenBatches, FixedBatches
from sslrun.evaluation.config import EvalConfig
from sslrun.evaluation.features import Encoder
from sslrun.evaluation.neighbours import nearest
from sslrun.monitor.metrics import TRAIN_KNN
from sslrun.runtime import comm
from sslrun.seeding import Stream

_IMAGES_PER_CLASS = 8
"""A sample spans few enough classes to have this many images of each, or most would find no neighbour of their own."""


class LeaveOneOut:
    """Classifies each image of a fixed sample by the weighted votes of its nearest neighbours among the others."""

    def __init__(
        self, config: EvalConfig, encoder: Encoder, loader: Loader, feature_dim: int, indices: np.ndarray, seed: int
    ) -> None:
        self.encoder = encoder
        self.images = FixedBatches(indices, config.batch_size, seed)
        self._config = config
        self.loader = loader
        self._feature_dim = feature_dim
        self._conditions = conditions_of([(loader.source, indices)], config.k, config.temperature)

    def __call__(self, between_batches: BetweenBatches) -> Findings:
        """Encode the sample on all ranks. Only rank 0 gets findings."""
        table = self.encoder.zeros(len(self.images.indices), self._feature_dim)
        with self.encoder.engine.evaluation():
            indices, (features,) = self.encoder.tables(
                self.loader, self.images, between_batches, [table], lambda _, features: [features]
            )
        if comm.rank() > 0 or len(indices) < 2:
            return Findings()
        labels = torch.from_numpy(self.loader.source.labels[indices]).to(features.device)
        if not features.isfinite().all():
            return Findings({}, {TRAIN_KNN.key: ImageResults(indices, np.zeros(len(indices), bool), self._conditions)})
        predictions = leave_one_out_predictions(features, labels, self._config.k, self._config.temperature)
        right = (predictions == labels).cpu().numpy()
        results = ImageResults(indices, right, self._conditions)
        return Findings({TRAIN_KNN.key: 100 * float(right.mean())}, {TRAIN_KNN.key: results})


def labelled_sample(labels: np.ndarray, most: int, seed: int) -> np.ndarray:
    """Return the sorted indices of at most `most` labelled images, or none if they would all be of one class."""
    classes, counts = np.unique(labels[labels != NO_LABEL], return_counts=True)
    classes = classes[counts > 1]  # An image that is alone in its class cannot be classified by the others.
    classes = classes[sample_of(len(classes), max(2, most // _IMAGES_PER_CLASS), seed, Stream.BANK)]
    candidates = np.flatnonzero(np.isin(labels, classes))
    chosen = candidates[sample_of(len(candidates), most, seed, Stream.BANK)]
    if len(np.unique(labels[chosen])) < 2:
        return chosen[:0]
    return chosen


def nearest_others(features: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the similarities and the rows of each image's k nearest other images, or of all: both [images, k]."""
    similarities, rows = nearest(features, features, min(k + 1, len(features)))
    # Among duplicates an image need not be its own nearest. A stable sort moves it to the end, wherever it is.
    is_itself = rows == torch.arange(len(rows), device=rows.device)[:, None]
    others = is_itself.int().argsort(dim=1, stable=True)[:, :-1]
    return similarities.gather(1, others), rows.gather(1, others)


def leave_one_out_predictions(features: torch.Tensor, labels: torch.Tensor, k: int, temperature: float) -> torch.Tensor:
    similarities, rows = nearest_others(features, k)
    weights = (similarities / temperature).softmax(dim=1)
    classes, numbers = labels.unique(return_inverse=True)
    votes = weights.new_zeros(len(labels), len(classes)).scatter_add_(1, numbers[rows], weights)
    return classes[votes.argmax(dim=1)]
