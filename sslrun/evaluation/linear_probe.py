"""Trains the linear probe: logistic regression on frozen features, at many learning rates in one pass.

Each rate trains two heads. One never sees the held-out part of the training set, on which the rate is chosen; its twin
learns from all of it and is scored. So the test set decides nothing, and no label is wasted.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.in_memory import cached_if_small
from sslrun.data.sampler import Samples, samples_at
from sslrun.errors import UserError
from sslrun.evaluation.accuracy import Labelled
from sslrun.evaluation.context import Context
from sslrun.evaluation.held_out import held_out_rows
from sslrun.evaluation.probe_tasks import OneLabel, SeveralLabels
from sslrun.runtime import comm
from sslrun.runtime.rank_sync import Advance, ignore_progress
from sslrun.schedules import cosine
from sslrun.seeding import Stream, derive, shuffled

_MOMENTUM = 0.9
_DAMPING = 0.1
"""Directions with much less variance than this, of a standardised feature's 1, all keep the same scale."""
_FEWEST_STEPS = 500
_SMALL_ENOUGH_TO_COPY = 2**26
_ROWS = 4096
"""So many rows are worked on at a time, outside training."""

_Trial = tuple[dict[str, Any], float | None]
"""These are a head's scores on some images, and its mean loss there unless it has diverged."""


class ProbeSettings(Protocol):
    """Names the keys of `eval=linear` that the probe reads."""

    lrs: list[float]
    epochs: int | None
    probe_batch_size: int
    weight_decay: float | None
    held_out: float


@dataclass(frozen=True)
class Epochs:
    """Gives the samples of each step. An epoch has each of `indices` once, in batches of nearly equal size."""

    indices: np.ndarray
    config: ProbeSettings
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.indices) / self.config.probe_batch_size)

    @property
    def largest(self) -> int:
        return min(self.config.probe_batch_size, len(self.indices))

    def __len__(self) -> int:
        epochs = self.config.epochs or max(30, math.ceil(_FEWEST_STEPS / self.steps_per_epoch))
        return epochs * self.steps_per_epoch

    def __getitem__(self, step: int) -> Samples:
        epoch, batch = divmod(step, self.steps_per_epoch)
        positions = np.arange(batch, len(self.indices), self.steps_per_epoch)
        rows = shuffled(positions, len(self.indices), derive(self.seed, Stream.ORDER, epoch))
        return samples_at(self.indices[rows], self.seed, epoch)


class Conditioner:
    """Standardises, then evens out the directions with much variance, which would limit the learning rate.

    The map is affine and invertible, so the probe remains a linear classifier of the features.
    """

    def __init__(self, features: Tensor) -> None:
        parts = features.split(_ROWS)
        mean = torch.stack([part.double().sum(dim=0) for part in parts]).sum(dim=0) / len(features)
        covariance = mean.new_zeros(len(mean), len(mean))
        for part in parts:
            centered = part - mean
            covariance.addmm_(centered.T, centered, alpha=1 / len(features))
        variances = covariance.diagonal()
        # A feature that hardly varies here may do so in the test set.
        scale = (variances + 1e-4 * variances.mean() + 1e-30).rsqrt()
        spectrum, directions = torch.linalg.eigh(scale[:, None] * covariance * scale)
        shrinkage = 1 / (_DAMPING + spectrum)
        self._mean = mean.to(features.dtype)
        self._matrix = (scale[:, None] * directions * shrinkage.sqrt()).to(features.dtype)
        self.penalties = F.pad(shrinkage, (0, 1)).to(features.dtype)
        """A squared weight times this is its part in the squared norm of the weights on standardised features."""

    def __call__(self, features: Tensor) -> Tensor:
        """Return the conditioned features, with a last column of ones for the bias."""
        return F.pad((features - self._mean) @ self._matrix, (0, 1), value=1)

    def for_plain_features(self, weights: Tensor) -> Tensor:
        """Return weights [width + 1, classes] that give the same logits on plain features. The bias is last."""
        plain = self._matrix.to(weights.dtype) @ weights[:-1]
        return torch.cat([plain, weights[-1:] - self._mean.to(weights.dtype) @ plain])


class LinearProbe:
    def __init__(self, train: Labelled, config: ProbeSettings, seed: int) -> None:
        self._train = train
        self._config = config
        self.condition = Conditioner(train.features)
        self._task = OneLabel(train.labels) if train.labels.ndim == 1 else SeveralLabels(train.labels)
        self._held_out = _held_out(train.labels, config, seed)
        self._weight_decay = 1 / len(train.labels) if config.weight_decay is None else config.weight_decay
        self._rates = train.features.new_tensor(config.lrs)
        # [twin, rate, class, width]: the first twin is kept from the held-out rows.
        self._weights = train.features.new_zeros(2, len(config.lrs), self._task.outputs, train.features.shape[1] + 1)
        self._velocity = torch.zeros_like(self._weights)

    def step(self, rows: np.ndarray, inputs: Tensor, share_done: float) -> None:
        """Take a step of SGD with momentum and a cosine decay, on the conditioned features of these training rows."""
        index = torch.from_numpy(rows).to(inputs.device)
        # With the samples last, softmax is vectorised however few the classes.
        errors = self._task.errors(self._weights @ inputs.T, index)
        errors[0] *= ~self._held_out[index]
        # Denormal numbers would slow a CPU down many times.
        errors = F.hardshrink(errors, 1e-12)
        self._velocity.flatten(0, 2).addmm_(errors.flatten(0, 2), inputs, beta=_MOMENTUM, alpha=1 / len(rows))
        self._velocity.addcmul_(self._weights, self.condition.penalties, value=self._weight_decay)
        decay = cosine(1, 0, share_done)
        self._weights.addcmul_(self._velocity, self._rates[:, None, None], value=-decay)

    def scores(self, test: Labelled) -> dict[str, Any]:
        held_out = self._train.take(self._held_out)
        key = self._task.headline.key
        tried = []
        best = 0
        if len(held_out.labels):
            trials = [self._measure(weights, held_out) for weights in self._weights[0]]
            best = self._best(trials)
            for rate, (scores, loss) in zip(self._config.lrs, trials, strict=True):
                tried.append({"lr": rate, f"held_out_{key}": scores[key], "held_out_loss": loss})
        if not self._weights[1, best].isfinite().all():
            raise UserError("The probe diverged.\nLower eval.lrs or eval.weight_decay.")
        scores, _ = self._measure(self._weights[1, best], test)
        return scores | {"lr": self._config.lrs[best], "held_out_images": len(held_out.labels), "rates": tried}

    def _measure(self, weights: Tensor, images: Labelled) -> _Trial:
        logits = (self.condition(features) @ weights.T for features in images.features.split(_ROWS))
        scores, loss = self._task.measure(zip(logits, images.labels.split(_ROWS), strict=True))
        if not math.isfinite(loss):
            return scores, None
        return scores, loss / len(images.labels)

    def _best(self, trials: list[_Trial]) -> int:
        """Return the rate with the lowest loss among those within a standard error of the best, noisy score."""
        key = self._task.headline.key
        top = max((scores for scores, _ in trials), key=lambda scores: scores[key])
        close = top[key] - self._task.standard_error(top)
        losses = np.full(len(trials), math.inf)
        for number, (scores, loss) in enumerate(trials):
            if scores[key] >= close and loss is not None:
                losses[number] = loss
        return int(losses.argmin())


def _held_out(labels: Tensor, config: ProbeSettings, seed: int) -> Tensor:
    """Return a mask of the training images on which the rate is chosen."""
    chosen = np.zeros(len(labels), bool)
    if len(config.lrs) > 1:
        cure = "Give one rate, as in eval.lrs=0.1, or use eval=knn."
        chosen = held_out_rows(labels.cpu().numpy(), config.held_out, seed, "choose a learning rate", cure)
    return torch.from_numpy(chosen).to(labels.device)


def linear_scores(
    train: Labelled, test: Labelled, config: ProbeSettings, seed: int = 0, advance: Advance = ignore_progress
) -> dict[str, Any]:
    """Train the probe on cached features, and return its scores."""
    probe = LinearProbe(train, config, seed)
    steps = Epochs(np.arange(len(train.labels)), config, seed)
    kept = probe.condition(train.features) if train.features.numel() <= _SMALL_ENOUGH_TO_COPY else None
    for step in range(len(steps)):
        advance(step / len(steps))
        rows = steps[step].indices
        inputs = probe.condition(train.features[rows]) if kept is None else kept[rows]
        probe.step(rows, inputs, step / len(steps))
    return probe.scores(test)


def augmented_scores(
    context: Context, readable: np.ndarray, train: Labelled, test: Labelled, config: ProbeSettings
) -> dict[str, Any]:
    """Train the probe on rank 0, while all ranks encode fresh views of the `readable` images, and return its scores."""
    readable = np.frombuffer(comm.from_first_rank(readable.tobytes), np.int64)
    steps = Epochs(readable, config, context.seed)
    probe = None
    if comm.rank() == 0:
        probe = LinearProbe(train, config, context.seed)
    data = context.encoder.data
    source = cached_if_small(context.splits.train, data.cache_mb * 2**20, data.size, pixel_format=PixelFormat.of(data))
    batches = context.encoder.stream(source, steps, f"Probing for {len(steps):,} steps", context.views)
    for step, (indices, features) in enumerate(batches):
        if probe and len(indices):
            inputs = probe.condition(features.to(train.features.device))
            probe.step(np.searchsorted(readable, indices), inputs, step / len(steps))
    return context.on_first_rank("Scoring", lambda _: probe.scores(test) if probe else {})
