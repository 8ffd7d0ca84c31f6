"""BatchNorm over the samples of all ranks. torch's SyncBatchNorm refuses the CPU and waits for the GPU."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.runtime import comm

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d


def batch_norms(root: nn.Module) -> list[BatchNorm]:
    """Return the layers that use a batch's statistics in training, which those with frozen statistics do not."""
    layers = [module for module in root.modules() if isinstance(module, BatchNorm)]
    return [layer for layer in layers if not getattr(layer, "has_frozen_statistics", False)]


def freeze_statistics(layer: Any) -> None:
    """Keep a BatchNorm in eval mode for good, so that it uses its stored statistics and never changes them."""
    if layer.running_mean is None:
        return
    layer.has_frozen_statistics = True
    layer.train = functools.partial(_stay_in_eval_mode, layer)
    layer.train()


def _stay_in_eval_mode(layer: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(layer, False)


def synchronize_batch_norms(root: nn.Module) -> None:
    """Make each BatchNorm use all ranks' samples. In training, every rank must then pass it equally many."""
    for layer in batch_norms(root):
        layer.forward = functools.partial(_synchronized_forward, layer)  # type: ignore[method-assign]


def running_statistics(root: nn.Module) -> list[Tensor]:
    return [buffer for layer in batch_norms(root) for buffer in layer.buffers(recurse=False)]


@contextlib.contextmanager
def statistics_kept(statistics: list[Tensor]) -> Iterator[None]:
    """Undo what a repeated forward pass does to the running statistics."""
    before = [buffer.clone() for buffer in statistics]
    yield
    for buffer, value in zip(statistics, before, strict=True):
        buffer.data.copy_(value)


def average_statistics(statistics: list[Tensor]) -> None:
    """Keep the running statistics of unsynchronised layers equal on all ranks."""
    floats = [buffer for buffer in statistics if buffer.is_floating_point()]
    if floats:
        means = comm.mean(torch.cat(floats)).split([len(buffer) for buffer in floats])
        for buffer, mean in zip(floats, means, strict=True):
            buffer.copy_(mean)


def _synchronized_forward(layer: BatchNorm, inputs: Tensor) -> Tensor:
    if not layer.training or comm.world_size() == 1:
        return type(layer).forward(layer, inputs)
    return _normalize_together(layer, inputs)


@torch.compiler.disable
def _normalize_together(layer: BatchNorm, inputs: Tensor) -> Tensor:
    count = inputs.numel() // inputs.shape[1] * comm.world_size()
    with torch.no_grad():
        statistics = comm.stack(torch.stack(_local_statistics(inputs)))  # [ranks, mean or variance, channels]
        between_ranks, averages = torch.var_mean(statistics, dim=0, correction=0)
        mean = averages[0]
        variance = averages[1] + between_ranks[0]
        if layer.running_mean is not None:
            assert layer.running_var is not None and layer.num_batches_tracked is not None
            batches = layer.num_batches_tracked.add_(1)
            momentum: Any = layer.momentum
            if momentum is None:
                momentum = 1 / batches.to(mean.dtype)
            layer.running_mean.lerp_(mean, momentum)
            layer.running_var.lerp_(variance * (count / (count - 1)), momentum)
    weight = torch.ones_like(mean) if layer.weight is None else layer.weight
    return _Normalize.apply(inputs, weight, layer.bias, mean, variance, layer.eps, count)


def _local_statistics(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and biased variance, in at least fp32, from BatchNorm's own fast kernel."""
    zeros = inputs.new_zeros(inputs.shape[1], dtype=torch.promote_types(inputs.dtype, torch.float32))
    # The running statistics only choose the type of the result, so one tensor serves as both.
    return torch.batch_norm_update_stats(inputs, zeros, zeros, 0.0)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        count: int,
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight, mean, variance)
        ctx.eps = eps
        ctx.count = count
        return F.batch_norm(inputs, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, mean, variance = ctx.saved_tensors
        inverse_std = (variance + ctx.eps).rsqrt()
        # First as if the statistics were constants.
        grad_inputs, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad, inputs, weight, mean, variance, mean, inverse_std, False, ctx.eps, [True] * 3
        )
        # Their part is affine in the normalised input, with the global sums as its coefficients.
        slope, offset = comm.sum_(torch.stack([grad_weight, grad_bias])) * (weight * inverse_std / -ctx.count)
        grad_inputs += F.batch_norm(inputs, mean, variance, slope, offset, eps=ctx.eps)
        _, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        return (
            grad_inputs,
            grad_weight if needs_weight else None,
            grad_bias if needs_bias else None,
            *[None] * 4,
        )
