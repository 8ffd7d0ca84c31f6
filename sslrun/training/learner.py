"""One optimizer step, and all the state that steps carry."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sslrun.checkpoint.tensors import TensorReader
from sslrun.data.batch import Batch
from sslrun.engines.base import Engine
from sslrun.methods.base import Method, Outputs
from sslrun.methods.parts.frozen_teacher import teacher_prefixes
from sslrun.models.sync_batchnorm import average_statistics, running_statistics
from sslrun.optim.build import apply_schedules, build_optimizer
from sslrun.optim.clipping import Clipper
from sslrun.optim.config import OptimConfig
from sslrun.optim.groups import Treatment, modules_of
from sslrun.optim.loss_scale import LossScale
from sslrun.runtime.tensor_shard import TensorShard
from sslrun.schedules import Progress
from sslrun.training.backprop import Backprop


class StepResult(NamedTuple):
    """What a step gives. Its tensors stay on the device, so reading one waits for the step."""

    loss: Tensor
    """The loss on this rank's images."""
    lr: float
    grad_norm: Tensor | None
    """The norm of the whole gradient before clipping, if it was measured."""
    outputs: Outputs
    """This rank's outputs, detached, without those that only the loss reads."""


class Learner:
    """Holds a method with its engine and optimizer, and trains it on one batch at a time."""

    def __init__(
        self,
        method: Method,
        engine: Engine,
        backprop: Backprop,
        optim: OptimConfig,
        batch_size: int,
        treatments: dict[str, Treatment],
    ) -> None:
        self.method = method
        self.engine = engine
        self.backprop = backprop
        self._optim = optim
        self._batch_size = batch_size
        self.optimizer = build_optimizer(optim, engine.shards, treatments, engine.add_parts)
        self._clipper = Clipper(optim, modules_of(method, treatments), engine.add_shards, engine.add_parts)
        # With offload the optimizer is not where the network runs.
        self._shard_device = next((shard.device for shard in engine.shards.values()), engine.precision.device)
        self.loss_scale: LossScale | None = None
        if engine.precision.name == "fp16":
            self.loss_scale = LossScale(self._shard_device)
        self._drifting_statistics: list[Tensor] = []
        if not engine.config.sync_batchnorm:
            self._drifting_statistics = running_statistics(method)

    def step(self, batch: Batch, progress: Progress, measure_norm: bool = False) -> StepResult:
        """Take one optimizer step on this rank's share of a batch. All ranks call this together."""
        batch = self.method.before_step(batch)
        scale = self.loss_scale.scale if self.loss_scale else 1.0
        loss, outputs = self.backprop(batch, progress, scale)
        with torch.no_grad():
            self._drop_frozen_gradients(progress)
            norm = None
            if measure_norm or self.loss_scale or self._optim.clip_norm:
                norm = self._unscale_and_clip()
            lr = apply_schedules(self.optimizer, self._optim, self._batch_size, progress)
            with self._frozen_weights_kept(progress):
                self.optimizer.step()
            self.engine.share_update()
            average_statistics(self._drifting_statistics)
            self.method.after_step(outputs, progress)
        return StepResult(loss, lr, norm, outputs)

    def _drop_frozen_gradients(self, progress: Progress) -> None:
        for group in self.optimizer.param_groups:
            if progress.step < group["treatment"].first_step(progress.total_steps):
                for shard in group["params"]:
                    shard.grad = None
        if not self._optim.keep_frozen_gradients:
            for shard in self._frozen_shards(progress):
                shard.grad = None

    def _frozen_shards(self, progress: Progress) -> list[Tensor]:
        prefixes = self.method.frozen(progress)
        if not prefixes:
            return []
        return [shard for name, shard in self.engine.shards.items() if name.startswith(prefixes)]

    @contextlib.contextmanager
    def _frozen_weights_kept(self, progress: Progress) -> Iterator[None]:
        """Undo the update of frozen parameters that have kept their gradients. The optimizer's averages stay."""
        shards = [shard for shard in self._frozen_shards(progress) if shard.grad is not None]
        before = [shard.clone() for shard in shards]
        yield
        for shard, value in zip(shards, before, strict=True):
            shard.copy_(value)

    def _unscale_and_clip(self) -> Tensor:
        """Undo the loss scale, clip the gradient, and return the norm that it had over the whole model."""
        gradients = {name: shard.grad for name, shard in self.engine.shards.items() if shard.grad is not None}
        if self.loss_scale and gradients:
            torch._foreach_div_(list(gradients.values()), self.loss_scale.scale)
        norm = self._clipper(gradients, torch.zeros((), dtype=self.engine.precision.dtype, device=self._shard_device))
        if self.loss_scale:
            overflow = ~norm.isfinite()
            # As GradScaler tells a fused optimizer to skip the step. The norm is global, so all ranks do.
            self.optimizer.found_inf = overflow.float()  # type: ignore[attr-defined]
            self.loss_scale.update(overflow)
        return norm

    def is_finite(self) -> bool:
        """Return whether all of the state that this rank would save is finite. It waits for the GPU once."""
        # With offload the state lies on two devices.
        extremes: dict[torch.device, list[Tensor]] = defaultdict(list)
        for tensor_shard in self.state().values():
            tensor = tensor_shard.tensor
            if tensor_shard.write and tensor.numel() and tensor.is_floating_point():
                # An infinite or NaN value shows in the extremes, which need no temporary.
                extremes[tensor.device].extend(tensor.aminmax())
        return all(bool(torch.stack(values).isfinite().all()) for values in extremes.values())

    def state(self) -> dict[str, TensorShard]:
        """Return this rank's live tensors, under their names in a checkpoint."""
        # A frozen teacher is read from its own weights again.
        left_out = teacher_prefixes(self.method)
        model = self.engine.model_state()
        tensor_shards = {f"model/{name}": model[name] for name in model if not name.startswith(left_out)}
        for name, shard in self.engine.shards.items():
            for key, tensor in self.optimizer.state.get(shard, {}).items():
                tensor_shards[f"optim/{self._optim.name}/{name}/{key}"] = self.engine.optimizer_state(name, tensor)
        if self.loss_scale:
            for key in ("scale", "good_steps"):
                tensor_shards[f"loss_scale/{key}"] = TensorShard.replicated(getattr(self.loss_scale, key))
        return tensor_shards

    def load(self, reader: TensorReader) -> None:
        """Restore the state from a checkpoint.

        Optimizer state and a loss scale that the checkpoint lacks start afresh, as for a layer that is still frozen.
        """
        self._allocate_optimizer_state(reader)
        state = self.state()
        reader.require_no_other("model/", state)
        for name, tensor_shard in state.items():
            if name.startswith("model/") or name in reader.shapes:
                reader.fill(name, tensor_shard)

    def _allocate_optimizer_state(self, reader: TensorReader) -> None:
        """Make room for the checkpoint's optimizer state, which an optimizer creates only in its first step."""
        for full_name in reader.shapes:
            name, _, key = full_name.removeprefix(f"optim/{self._optim.name}/").rpartition("/")
            shard = self.engine.shards.get(name)
            if shard is None or key in self.optimizer.state[shard]:
                continue
            if key == "step":
                self.optimizer.state[shard][key] = shard.new_empty((), dtype=torch.float32)
            else:
                self.optimizer.state[shard][key] = torch.empty_like(shard)
