"""Passes over images during training. Batches are fixed by index and whole on one rank, so ranks change no figure."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sslrun import comm
from sslrun.data.batch import Batch
from sslrun.data.loader import Loader
from sslrun.data.sampler import Samples, samples_at
from sslrun.engines.base import Engine
from sslrun.methods.base import Outputs, concatenate

_VALIDATION_EPOCH = -1
"""Validation always draws the same views."""

BetweenBatches = Callable[[], object]
"""All ranks call it equally often. It may raise to abandon the pass."""


@dataclass(frozen=True)
class FixedBatches:
    indices: np.ndarray
    """Rising."""
    batch_size: int
    seed: int

    @property
    def largest(self) -> int:
        return min(self.batch_size, len(self.indices))

    def __len__(self) -> int:
        return math.ceil(len(self.indices) / self.batch_size)

    def __getitem__(self, number: int) -> Samples:
        start = number * self.batch_size
        return samples_at(self.indices[start : start + self.batch_size], self.seed, _VALIDATION_EPOCH)


@dataclass(frozen=True)
class Encoder:
    """For use within `engine.evaluation()`, by all ranks together."""

    engine: Engine
    pass_size: int

    def outputs(
        self, loader: Loader, plan: FixedBatches, features_only: bool, between_batches: BetweenBatches
    ) -> Iterator[tuple[int, Batch, Outputs]]:
        """This rank's batches, by number, with the network's outputs."""
        numbers = range(comm.rank(), len(plan), comm.world_size())
        batches = loader.centered(plan, numbers) if features_only else loader.augmented(plan, numbers, replace=False)
        filler = loader.blank(centered=features_only)
        # Under FSDP a forward is a collective, so every rank makes this many for every batch.
        forwards = math.ceil(plan.largest / self.pass_size)
        with contextlib.closing(batches):
            for turn in range(math.ceil(len(plan) / comm.world_size())):
                between_batches()
                batch = next(batches, filler[:0])
                parts = [self.engine(part, features_only) for part in batch.split(self.pass_size)]
                for _ in range(forwards - len(parts) if comm.world_size() > 1 else 0):
                    self.engine(filler, features_only)
                if parts:
                    yield numbers[turn], batch, concatenate(parts)

    def tables(
        self,
        loader: Loader,
        plan: FixedBatches,
        between_batches: BetweenBatches,
        tables: list[Tensor],
        rows_of: Callable[[Batch, Tensor], list[Tensor]],
    ) -> tuple[np.ndarray, list[Tensor]]:
        """Fills tables of zeros, a row an image, with what `rows_of` makes of a batch and its features.

        Every rank gets the indices of the readable images, and their rows.
        """
        readable = torch.zeros(len(plan.indices), dtype=torch.int32)
        for _, batch, outputs in self.outputs(loader, plan, True, between_batches):
            places = torch.from_numpy(np.searchsorted(plan.indices, batch.indices))
            readable[places] = 1
            for table, rows in zip(tables, rows_of(batch, outputs["features"]), strict=True):
                table[places] = rows
        keep = comm.sum_(readable).bool()
        # Each row comes from one rank, so adding over the ranks is exact.
        return plan.indices[keep.numpy()], [comm.sum_(table)[keep] for table in tables]

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        precision = self.engine.precision
        return torch.zeros(shape, dtype=dtype or precision.dtype, device=precision.device)
