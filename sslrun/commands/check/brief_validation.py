"""Runs a validation and health check that needs the memory of the real one, but encodes hardly any images."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.data.loading.loader import Loader
from sslrun.diagnostics.diagnostics import Diagnostics
from sslrun.engines.base import Engine
from sslrun.evaluation.batches import BetweenBatches, FixedBatches
from sslrun.evaluation.features import Encoder, Keep
from sslrun.methods.base import Outputs
from sslrun.runtime import comm
from sslrun.runtime.rank_sync import agree
from sslrun.schedules import Progress


def validate_briefly(diagnostics: Diagnostics, engine: Engine, pass_size: int, progress: Progress) -> None:
    """Run a validation step without its masks on all ranks. Its figures mean nothing, now and afterwards."""
    encoder = _BriefEncoder(engine, pass_size)
    if diagnostics.validator:
        diagnostics.validator.encoder = encoder
        diagnostics.validator(progress, agree, diagnostics.probe)
    if diagnostics.leave_one_out:
        diagnostics.leave_one_out.encoder = encoder
        diagnostics.leave_one_out(agree)
    if diagnostics.feature_sampler:
        diagnostics.feature_sampler.encoder = encoder
        diagnostics.feature_sampler(agree)
    if diagnostics.patch_sampler:
        diagnostics.patch_sampler()


class _BriefEncoder(Encoder):
    def outputs(
        self,
        loader: Loader,
        plan: FixedBatches,
        features_only: bool,
        between_batches: BetweenBatches,
        keep: Keep,
        shared: Sequence[str] = (),
    ) -> Iterator[tuple[int, Outputs]]:
        """Yield one batch of the full size on every rank, made by repeating the rows of a single pass."""
        first = plan.indices[: min(plan.largest, self.pass_size)]
        one_pass_each = FixedBatches(np.tile(first, comm.world_size()), len(first), plan.seed)
        for _, outputs in super().outputs(loader, one_pass_each, features_only, between_batches, keep, shared):
            for key in outputs.keys() - set(shared):
                outputs[key] = outputs[key][torch.arange(plan.largest) % len(outputs[key])]
            yield 0, outputs

    def tables(
        self,
        loader: Loader,
        plan: FixedBatches,
        between_batches: BetweenBatches,
        tables: list[Tensor],
        rows_of: Callable[[Batch, Tensor], list[Tensor]],
    ) -> tuple[np.ndarray, list[Tensor]]:
        """Return the tables at their full size, with zeros for the images that were not encoded."""
        super().tables(loader, plan, between_batches, tables, rows_of)
        return plan.indices, tables
