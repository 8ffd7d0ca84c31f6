"""Validation during training: the method's loss, and kNN accuracy where there are labels.

Batches are fixed by index and each is whole on one rank, so no figure depends on the ranks.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from sslrun import comm
from sslrun.data.batch import Batch
from sslrun.data.loader import Loader
from sslrun.data.sampler import Samples, samples_at
from sslrun.data.source import NO_LABEL
from sslrun.engines.base import Engine
from sslrun.evaluation.config import EvalConfig
from sslrun.evaluation.knn import KnnClassifier
from sslrun.methods.base import Method, Outputs, concatenate
from sslrun.schedules import Progress
from sslrun.seeding import Stream, derive, shuffled

_VALIDATION_EPOCH = -1
"""Validation always draws the same views."""


@dataclass(frozen=True)
class _FixedBatches:
    indices: np.ndarray
    batch_size: int
    seed: int

    def __len__(self) -> int:
        return math.ceil(len(self.indices) / self.batch_size)

    def __getitem__(self, number: int) -> Samples:
        start = number * self.batch_size
        return samples_at(self.indices[start : start + self.batch_size], self.seed, _VALIDATION_EPOCH)


class Validator:
    def __init__(
        self,
        config: EvalConfig,
        method: Method,
        engine: Engine,
        train: Loader,
        val: Loader,
        micro_batch_size: int,
        seed: int,
    ) -> None:
        self.config, self._method, self._engine = config, method, engine
        self._train, self._val, self._micro_batch_size = train, val, micro_batch_size
        self._images = _FixedBatches(np.arange(len(val.source)), config.batch_size, seed)
        self._queries = _FixedBatches(np.flatnonzero(val.source.labels != NO_LABEL), config.batch_size, seed)
        labelled = np.flatnonzero(train.source.labels != NO_LABEL)
        chosen = shuffled(np.arange(min(config.bank_size, len(labelled))), len(labelled), derive(seed, Stream.BANK))
        self._bank = _FixedBatches(np.sort(labelled[chosen]), config.batch_size, seed)
        # Under FSDP a forward is a collective, so every rank makes this many for every batch.
        self._forwards = math.ceil(min(config.batch_size, len(train.source) + len(val.source)) / micro_batch_size)

    def __call__(self, progress: Progress, between_batches: Callable[[], object]) -> dict[str, float]:
        """All ranks call `between_batches` equally often. It may raise to abandon the validation."""
        with self._engine.evaluation():
            values = {"val/loss": self._loss(progress, between_batches)}
            if len(self._queries) and (classifier := self._classifier(between_batches)):
                values["val/knn_top1"] = self._accuracy(classifier, between_batches)
        return values

    def _loss(self, progress: Progress, between_batches: Callable[[], object]) -> float:
        sums = self._zeros(len(self._images), 2, dtype=torch.float64)
        for number, batch, outputs in self._encoded(self._val, self._images, False, between_batches):
            with comm.alone():
                sums[number, 0] = self._method.loss(outputs, progress).double() * len(batch)
            sums[number, 1] = len(batch)
        # Each row comes from one rank, so adding over the ranks is exact.
        total, count = comm.sum_(sums).sum(dim=0)
        return float(total / count)

    def _classifier(self, between_batches: Callable[[], object]) -> KnnClassifier | None:
        size = len(self._bank.indices)
        features = self._zeros(size, self._method.backbone.feature_dim, dtype=self._engine.precision.dtype)
        readable = torch.zeros(size, dtype=torch.int32)
        for _, batch, outputs in self._encoded(self._train, self._bank, True, between_batches):
            rows = torch.from_numpy(np.searchsorted(self._bank.indices, batch.indices))
            features[rows], readable[rows] = outputs["features"], 1
        keep = comm.sum_(readable).bool()
        if not keep.any():
            return None
        labels = torch.from_numpy(self._train.source.labels[self._bank.indices])[keep].to(features.device)
        return KnnClassifier(comm.sum_(features)[keep], labels, self.config.k, self.config.temperature)

    def _accuracy(self, classifier: KnnClassifier, between_batches: Callable[[], object]) -> float:
        counts = self._zeros(2, dtype=torch.float64)
        for _, batch, outputs in self._encoded(self._val, self._queries, True, between_batches):
            counts[0] += (classifier.predict(outputs["features"]) == batch.labels).sum()
            counts[1] += len(batch)
        right, count = comm.sum_(counts)
        return float(100 * right / count)

    def _encoded(
        self, loader: Loader, plan: _FixedBatches, features_only: bool, between_batches: Callable[[], object]
    ) -> Iterator[tuple[int, Batch, Outputs]]:
        """This rank's batches, by number, with the network's outputs."""
        numbers = range(comm.rank(), len(plan), comm.world_size())
        batches = loader.centered(plan, numbers) if features_only else loader.augmented(plan, numbers, replace=False)
        filler = loader.blank(centered=features_only)
        with contextlib.closing(batches):
            for turn in range(math.ceil(len(plan) / comm.world_size())):
                between_batches()
                batch = next(batches, filler[:0])
                parts = [self._engine(part, features_only) for part in batch.split(self._micro_batch_size)]
                for _ in range(self._forwards - len(parts)):
                    self._engine(filler, features_only)
                if parts:
                    yield numbers[turn], batch, concatenate(parts)

    def _zeros(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._engine.precision.device)
