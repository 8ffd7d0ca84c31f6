"""Validates a training by the method's loss and, where there are labels, the accuracy of kNN and the probe."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.data.loading.loader import Loader
from sslrun.data.source import NO_LABEL
from sslrun.data.subset import sample_of
from sslrun.diagnostics.findings import Findings, ImageResults, conditions_of
from sslrun.diagnostics.online_probe import OnlineProbe
from sslrun.engines.base import Engine
from sslrun.evaluation.batches import BetweenBatches, FixedBatches
from sslrun.evaluation.config import EvalConfig
from sslrun.evaluation.features import Encoder
from sslrun.evaluation.neighbours import KnnClassifier
from sslrun.methods.base import Method, Outputs
from sslrun.monitor.metrics import KNN, VAL_LOSS, VAL_PROBE
from sslrun.runtime import comm
from sslrun.runtime.hardware import send
from sslrun.schedules import Progress
from sslrun.seeding import Stream

_IMAGES = "sslrun/images"
"""Under this key a micro-batch's image indices travel with a method's outputs."""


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
        self._config = config
        self._method = method
        self.encoder = Encoder(engine, micro_batch_size)
        self._train = train
        self._val = val
        self._images = FixedBatches(np.arange(len(val.source)), config.batch_size, seed)
        self._queries = FixedBatches(np.flatnonzero(val.source.labels != NO_LABEL), config.batch_size, seed)
        labelled = np.flatnonzero(train.source.labels != NO_LABEL)
        chosen = sample_of(len(labelled), config.bank_size, seed, Stream.BANK)
        self._bank = FixedBatches(labelled[chosen], config.batch_size, seed)
        self.knn_images = [(val.source, self._queries.indices), (train.source, self._bank.indices)]
        """The images that kNN classifies, and those that it compares them with."""
        self._conditions = conditions_of(self.knn_images, config.k, config.temperature)

    @property
    def has_labels(self) -> bool:
        return bool(len(self._queries) and len(self._bank))

    def __call__(
        self, progress: Progress, between_batches: BetweenBatches, probe: OnlineProbe | None = None
    ) -> Findings:
        with self.encoder.engine.evaluation():
            findings = Findings({VAL_LOSS.key: self._loss(progress, between_batches)})
            if not self.has_labels:
                return findings
            knn = self._classifier(between_batches)
            if knn:
                predictors: dict[str, Callable[[Tensor], Tensor]] = {KNN.key: knn.predict}
                if probe:
                    predictors[VAL_PROBE.key] = probe.predict
                findings.add(self._accuracies(predictors, between_batches))
        return findings

    def _loss(self, progress: Progress, between_batches: BetweenBatches) -> float:
        sums = self.encoder.zeros(len(self._images), 2, dtype=torch.float64)
        for number, total, count in batch_losses(
            self._method, self.encoder, self._val, self._images, progress, between_batches
        ):
            sums[number, 0] = total
            sums[number, 1] = count
        # Each row comes from one rank, so adding over the ranks is exact.
        totals = comm.sum_(sums).sum(dim=0)
        return float(totals[0] / totals[1])

    def _classifier(self, between_batches: BetweenBatches) -> KnnClassifier | None:
        table = self.encoder.zeros(len(self._bank.indices), self._method.backbone.feature_dim)
        indices, (features,) = self.encoder.tables(
            self._train, self._bank, between_batches, [table], lambda _, features: [features]
        )
        if not len(indices):
            return None
        labels = torch.from_numpy(self._train.source.labels[indices]).to(features.device)
        return KnnClassifier(features, labels, self._config.k, self._config.temperature)

    def _accuracies(
        self, predictors: Mapping[str, Callable[[Tensor], Tensor]], between_batches: BetweenBatches
    ) -> Findings:
        queries = self._queries.indices
        # A row an image: whether it was read, whether its features are finite, and whether each predictor is right.
        table = self.encoder.zeros(len(queries), 2 + len(predictors))
        for _, outputs in self.encoder.outputs(self._val, self._queries, True, between_batches, _with_labels):
            features = outputs["features"]
            finite = features.isfinite().all(dim=1)
            # Features that are not finite are never right, though argmax would give them a class.
            right = [finite & (predict(features) == outputs["labels"]) for predict in predictors.values()]
            places = send(np.searchsorted(queries, outputs[_IMAGES].numpy()), table.device, table.dtype)
            table[places] = torch.stack([torch.ones_like(finite), finite, *right], dim=1).to(table.dtype)
        # Each row comes from one rank, so adding over the ranks is exact.
        rows = comm.sum_(table).cpu().numpy() > 0
        was_read = rows[:, 0]
        right_by_metric = dict(zip(predictors, rows[was_read, 2:].T, strict=True))
        findings = Findings({}, {KNN.key: ImageResults(queries[was_read], right_by_metric[KNN.key], self._conditions)})
        if was_read.any() and rows[was_read, 1].all():
            findings.metrics = {key: 100 * int(hits.sum()) / len(hits) for key, hits in right_by_metric.items()}
        return findings


def batch_losses(
    method: Method,
    encoder: Encoder,
    loader: Loader,
    plan: FixedBatches,
    progress: Progress,
    between_batches: BetweenBatches,
) -> Iterator[tuple[int, Tensor, int]]:
    """Yield the number of each of this rank's batches, its loss times its readable images, and their count."""
    needs_whole_batches = method.couples_samples or type(method).validation_loss is not Method.validation_loss

    def loss_of(outputs: Outputs) -> Tensor:
        with comm.alone():
            return method.validation_loss(outputs, progress).double()

    def keep(part: Batch, outputs: Outputs) -> Outputs:
        if not needs_whole_batches:
            # The batch's loss is the mean of its parts', so no output has to wait for the others.
            outputs = {"losses": loss_of(outputs).expand(len(part))}
        return outputs | {_IMAGES: torch.from_numpy(part.indices)}

    def total_of(outputs: Outputs, count: int) -> Tensor:
        if needs_whole_batches:
            return loss_of(outputs) * count
        return outputs["losses"].sum()

    for number, outputs in encoder.outputs(loader, plan, False, between_batches, keep, method.shared_outputs):
        count = len(outputs.pop(_IMAGES))
        total = total_of(outputs, count)
        del outputs  # Or it would be held while the next batch is encoded.
        yield number, total, count


def _with_labels(part: Batch, outputs: Outputs) -> Outputs:
    return {"features": outputs["features"], "labels": part.labels, _IMAGES: torch.from_numpy(part.indices)}
