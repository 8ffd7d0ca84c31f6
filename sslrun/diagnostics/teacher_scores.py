"""Scores a frozen teacher as the student is scored, so that the verdict can show the two side by side."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from sslrun.data.source import Source
from sslrun.diagnostics.leave_one_out import LeaveOneOut, leave_one_out_predictions
from sslrun.diagnostics.likeness import FEWEST_IMAGES, MOST_IMAGES, distinct_images, neighbours_kept
from sslrun.diagnostics.validation import Validator
from sslrun.evaluation.batches import BetweenBatches
from sslrun.evaluation.config import EvalConfig
from sslrun.evaluation.neighbours import KnnClassifier
from sslrun.evaluation.patches.validation import MaskValidator
from sslrun.monitor.metrics import KNN, MIOU, NEIGHBOURS_SHARED, OF_THE_TEACHER, TRAIN_KNN
from sslrun.monitor.projector import Sample
from sslrun.runtime import comm
from sslrun.teacher.cache_reader import CacheReader
from sslrun.teacher.encoder import TeacherEncoder

_QUERIES = 1024
"""This many images are classified at a time."""


@dataclass
class TeacherScores:
    """All ranks call it together, and rank 0 gets the metrics.

    The teacher sees whole images, since those are in its cache. It is measured once in each invocation.
    """

    config: EvalConfig
    encoder: TeacherEncoder
    readers: dict[Source, CacheReader]
    """Each source's cache, if the run has one."""
    validator: Validator | None
    leave_one_out: LeaveOneOut | None
    sampled: Source | None
    """The images of which the student's feature sample is taken."""
    masks: MaskValidator | None
    _metrics: dict[str, float] | None = field(default=None, init=False)
    _of_the_sample: tuple[np.ndarray, Tensor] | None = field(default=None, init=False)

    def __call__(self, sample: Sample | None, between_batches: BetweenBatches) -> dict[str, float]:
        if self._metrics is None:
            self._measure(sample, between_batches)
        assert self._metrics is not None
        if sample is None or comm.rank():
            return self._metrics
        return self._metrics | self._likeness(sample)

    def images(self, sample_size: int) -> int:
        """Return how many images the scores need, given the size of the student's feature sample."""
        count = 0
        if self.validator and self.validator.has_labels:
            count += sum(len(indices) for _, indices in self.validator.knn_images)
        if self.leave_one_out:
            count += len(self.leave_one_out.images.indices)
        if self.masks:
            count += len(self.masks.masked.train.pairs) + len(self.masks.masked.val.pairs)
        if self.sampled is not None:
            count += min(sample_size, MOST_IMAGES, len(self.sampled))
        return count

    def _measure(self, sample: Sample | None, between_batches: BetweenBatches) -> None:
        scores = {}
        try:
            if self.validator and self.validator.has_labels:
                scores[KNN] = self._knn(self.validator, between_batches)
            if self.leave_one_out:
                scores[TRAIN_KNN] = self._leave_one_out(self.leave_one_out, between_batches)
            if self.masks:
                scores[MIOU] = self._miou(self.masks, between_batches)
            if sample is not None and self.sampled is not None:
                spread = sample.indices[:: max(1, math.ceil(len(sample.indices) / MOST_IMAGES))]
                self._of_the_sample = self._features(self.sampled, spread, between_batches)
        finally:
            self.encoder.unload()
        self._metrics = {OF_THE_TEACHER[metric].key: score for metric, score in scores.items() if score is not None}

    def _features(self, source: Source, indices: np.ndarray, between: BetweenBatches) -> tuple[np.ndarray, Tensor]:
        """Return on rank 0 the readable ones of the `indices`, and their features."""
        if source in self.readers:
            indices, features = self.readers[source].whole_image_features(indices, lambda share: between())
        else:
            indices, features = self.encoder.whole_image_features(source, indices, lambda share: between())
        if comm.rank():
            return indices[:0], torch.empty(0)
        return indices, features.to(self.encoder.precision.device)

    def _labelled(self, source: Source, indices: np.ndarray, between: BetweenBatches) -> tuple[Tensor, Tensor]:
        indices, features = self._features(source, indices, between)
        return features, torch.from_numpy(source.labels[indices]).to(features.device)

    def _knn(self, validator: Validator, between_batches: BetweenBatches) -> float | None:
        queries, bank = (self._labelled(*images, between_batches) for images in validator.knn_images)
        features, labels = queries
        if not len(labels) or not len(bank[0]):
            return None
        classifier = KnnClassifier(*bank, self.config.k, self.config.temperature)
        predictions = torch.cat([classifier.predict(part) for part in features.split(_QUERIES)])
        return 100 * int((predictions == labels).sum()) / len(labels)

    def _leave_one_out(self, student: LeaveOneOut, between_batches: BetweenBatches) -> float | None:
        features, labels = self._labelled(student.loader.source, student.images.indices, between_batches)
        if len(labels) < 2:
            return None
        predictions = leave_one_out_predictions(features, labels, self.config.k, self.config.temperature)
        return 100 * int((predictions == labels).sum()) / len(labels)

    def _miou(self, masks: MaskValidator, between_batches: BetweenBatches) -> float | None:
        self.encoder.load()
        counts = masks(self.encoder.last_map, self.encoder.precision, self.encoder.workers, between_batches)
        if counts is None:
            return None
        return counts.miou()

    def _likeness(self, sample: Sample) -> dict[str, float]:
        if self._of_the_sample is None:
            return {}
        indices, features = self._of_the_sample
        _, teacher_rows, student_rows = np.intersect1d(indices, sample.indices, return_indices=True)
        of_the_teacher = features.cpu()[teacher_rows]
        distinct = distinct_images(of_the_teacher)
        if int(distinct.sum()) < FEWEST_IMAGES:
            return {}
        of_the_student = sample.features[student_rows]
        return {NEIGHBOURS_SHARED.key: neighbours_kept(of_the_teacher[distinct], of_the_student[distinct])}
