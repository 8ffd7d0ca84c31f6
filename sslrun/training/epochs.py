"""Runs a method's `before_epoch`, and encodes the whole training set if it asks for that."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from sslrun.data.loading.loader import Loader
from sslrun.data.sampler import Samples, StepSampler
from sslrun.evaluation.batches import BetweenBatches
from sslrun.methods.base import Outputs, concatenate
from sslrun.models.sync_batchnorm import running_statistics, statistics_kept
from sslrun.runtime import comm, rank_sync
from sslrun.schedules import Progress
from sslrun.seeding import Stream, derive, shuffled
from sslrun.training.config import TrainConfig
from sslrun.training.learner import Learner


@dataclass(frozen=True)
class _WholeSet:
    """Plans full batches that hold every image. They are shuffled, since BatchNorm must not see one class at a time."""

    sampler: StepSampler
    step: int

    def __len__(self) -> int:
        return math.ceil(self.sampler.images / self.sampler.batch_size)

    @property
    def numbers(self) -> range:
        """Return the batches' numbers. They count in fractions of a step, from which the loader finds the stage."""
        return range(self.step * len(self), (self.step + 1) * len(self))

    def __getitem__(self, number: int) -> Samples:
        sampler = self.sampler
        key = derive(sampler.seed, Stream.WHOLE_SET, self.step)
        first = (number - self.numbers.start) * sampler.batch_size
        positions = first + np.arange(sampler.rank, sampler.batch_size, sampler.world_size)
        # The last batch is filled up with the first images.
        indices = shuffled(positions % sampler.images, sampler.images, key)
        return Samples(indices, derive(key, Stream.SAMPLE, indices))


@torch.no_grad()
def begin_epoch(
    learner: Learner,
    loader: Loader,
    sampler: StepSampler,
    config: TrainConfig,
    progress: Progress,
    between_batches: BetweenBatches,
) -> None:
    """Let the method prepare for the epoch that starts at `progress`. All ranks call this together."""
    method = learner.method
    pass_size = config.pass_size(comm.world_size())

    def encode_set() -> Iterator[Outputs]:
        plan = _WholeSet(sampler, progress.step)
        batches = loader.augmented(plan, plan.numbers, replace=True, total_steps=progress.total_steps * len(plan))
        # For dropout that draws from torch, so that a resumed run gets the same numbers.
        torch.manual_seed(int(derive(sampler.seed, Stream.WHOLE_SET, progress.step, comm.rank())))
        with contextlib.closing(batches), rank_sync.progress(f"Encoding {sampler.images:,} images") as advance:
            for done, batch in enumerate(batches):
                between_batches()
                advance(done / len(plan))
                with statistics_kept(running_statistics(method)):
                    parts = (lasting(learner.engine(part)) for part in batch.split(pass_size))
                    outputs = concatenate(parts)
                yield outputs

    def lasting(outputs: Outputs) -> Outputs:
        freed = (*method.loss_only_outputs, *method.shared_outputs)
        return {key: value for key, value in outputs.items() if key not in freed}

    method.before_epoch(encode_set, progress)
