"""The gradient of the global batch's loss, in as many forward passes as the memory needs."""

import contextlib

import torch
from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.engines.base import Engine
from sslrun.methods.base import EXTRA_LOSS, Method, Outputs, concatenate
from sslrun.models.sync_batchnorm import running_statistics, statistics_kept
from sslrun.runtime import comm
from sslrun.schedules import Progress
from sslrun.seeding import Stream, derive


class Backprop:
    """Runs the forward and backward passes of one step."""

    def __init__(self, method: Method, engine: Engine, pass_size: int, recomputes: bool, seed: int) -> None:
        """`recomputes` tells that backward repeats the forward, as under activation checkpointing."""
        self._method = method
        self._engine = engine
        self._pass_size = pass_size
        self._recomputes = recomputes
        self._seed = seed
        self._statistics = running_statistics(method)

    def __call__(self, batch: Batch, progress: Progress, scale: Tensor | float) -> tuple[Tensor, Outputs]:
        """Leave the gradient of scale * loss in the engine, and return this rank's loss and outputs, detached.

        The outputs that only the loss reads are left out.
        """
        self._engine.zero_grad()
        parts = batch.split(self._pass_size)
        if len(parts) > 1 and self._method.couples_samples:
            return self._with_cached_gradients(parts, progress, scale)
        losses = []
        outputs = []
        for number, part in enumerate(parts):
            with self._engine.backward_pass(last=number == len(parts) - 1):
                output = self._encode(part, progress, number)
                loss = self._loss(output, progress) / len(parts)
                with self._recomputation_guard():
                    (loss * scale).backward()
            losses.append(loss.detach())
            outputs.append(self._lasting(output))
            del output  # Or it would be held during the next pass.
        return torch.stack(losses).sum(), concatenate(outputs)

    def rehearse(self, batch: Batch, progress: Progress) -> None:
        """Run the throw-away passes that the engine needs before the first step. They leave no trace."""
        for _ in range(self._engine.rehearsals):
            with statistics_kept(self._statistics):
                self(batch[: self._pass_size], progress, 1.0)

    def _loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        if EXTRA_LOSS not in outputs:
            return self._method.loss(outputs, progress)
        own_outputs = {key: value for key, value in outputs.items() if key != EXTRA_LOSS}
        return self._method.loss(own_outputs, progress) + outputs[EXTRA_LOSS].mean()

    def _recomputation_guard(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for backward, in which a repeated forward does not update BatchNorm's statistics again."""
        if self._recomputes:
            return statistics_kept(self._statistics)
        return contextlib.nullcontext()

    def _with_cached_gradients(
        self, parts: list[Batch], progress: Progress, scale: Tensor | float
    ) -> tuple[Tensor, Outputs]:
        """Differentiate the loss by the outputs, then encode again, part by part (Gao et al., 2021)."""
        loss, outputs, gradients = self._differentiate_by_outputs(parts, progress, scale)
        with statistics_kept(self._statistics):
            for number, (part, cached) in enumerate(zip(parts, gradients, strict=True)):
                with self._engine.backward_pass(last=number == len(parts) - 1):
                    output = self._encode(part, progress, number)
                    output = {key: output[key] for key in cached if output[key].requires_grad}
                    torch.autograd.backward(list(output.values()), [cached[key] for key in output])
                del output
        return loss, outputs

    def _differentiate_by_outputs(
        self, parts: list[Batch], progress: Progress, scale: Tensor | float
    ) -> tuple[Tensor, Outputs, list[Outputs]]:
        """Return the loss, the lasting outputs, and for each part the gradients of its outputs."""
        shared = self._method.shared_outputs
        with torch.no_grad():
            outputs = concatenate((self._encode(part, progress, number) for number, part in enumerate(parts)), shared)
        leaves = {key: value.detach().requires_grad_(value.is_floating_point()) for key, value in outputs.items()}
        loss = self._loss(leaves, progress)
        (loss * scale).backward()
        gradients: list[Outputs] = [{} for _ in parts]
        for key, leaf in leaves.items():
            if leaf.grad is None:
                continue
            if key in shared:
                # Each pass takes an equal part, because DDP expects the same parameters in every pass.
                portion = leaf.grad / len(parts)
                for of_part in gradients:
                    of_part[key] = portion
            else:
                for of_part, rows in zip(gradients, leaf.grad.split(self._pass_size), strict=True):
                    of_part[key] = rows
        return loss.detach(), self._lasting(outputs), gradients

    def _lasting(self, outputs: Outputs) -> Outputs:
        """Return the outputs that are still needed after the loss, detached."""
        freed = (EXTRA_LOSS, *self._method.loss_only_outputs, *self._method.shared_outputs)
        return {key: value.detach() for key, value in outputs.items() if key not in freed}

    def _encode(self, part: Batch, progress: Progress, number: int) -> Outputs:
        # For dropout that draws from torch: both passes, and a resumed run, get the same numbers.
        seed = int(derive(self._seed, Stream.TORCH, progress.step, comm.rank(), number))
        torch.default_generator.manual_seed(seed)
        if self._engine.precision.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        return self._engine(part)
