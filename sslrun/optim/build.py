import math
from collections.abc import Callable

import torch
from torch import Tensor

from sslrun.optim.config import OptimConfig
from sslrun.optim.groups import Treatment
from sslrun.optim.lars import LARC, LARS
from sslrun.schedules import Progress, cosine, warmup


def build_optimizer(
    config: OptimConfig,
    parameters: dict[str, Tensor],
    treatments: dict[str, Treatment],
    add_parts: Callable[[Tensor], Tensor],
) -> torch.optim.Optimizer:
    """Return the optimizer, with one group for each treatment. `apply_schedules` must precede each of its steps."""
    groups = [
        {
            "params": [tensor for name, tensor in parameters.items() if treatments[name] == treatment],
            "treatment": treatment,
            "weight_decay": config.weight_decay * treatment.decayed,
            "adapt": treatment.decayed,
        }
        for treatment in dict.fromkeys(treatments.values())
    ]
    if config.name == "adamw":
        return torch.optim.AdamW(groups, betas=(config.betas[0], config.betas[1]), eps=config.eps, fused=True)
    nesterov = config.nesterov and config.momentum > 0  # Without momentum, the two kinds are the same.
    if config.name == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=config.momentum, nesterov=nesterov, fused=True)
    else:
        kind = LARC if config.name == "larc" else LARS
        optimizer = kind(groups, config.momentum, config.trust, add_parts, config.trust_clip, nesterov)
    # Fused SGD creates all buffers in its first step or none, which fails once a frozen layer thaws.
    if config.momentum:
        for tensor in parameters.values():
            optimizer.state[tensor]["momentum_buffer"] = torch.zeros_like(tensor)
    return optimizer


def learning_rate(config: OptimConfig, batch_size: int, progress: Progress, first_step: int = 0) -> float:
    """Return this step's rate in a schedule that spans the steps from `first_step` on."""
    if progress.step < first_step:
        return 0.0
    peak = config.peak_lr(batch_size)
    step = progress.step - first_step
    steps = progress.total_steps - first_step
    if config.lr_by_epoch:  # The schedule then counts epochs in place of steps.
        step //= progress.steps_per_epoch
        steps = math.ceil(steps / progress.steps_per_epoch)
    warmup_steps = round(config.warmup_fraction * steps)
    if step < warmup_steps:
        peak_step = warmup_steps - 1 if config.warmup_reaches_peak else warmup_steps
        return warmup(step, peak_step, config.warmup_start, peak)
    if config.lr_drops:
        drops = sum(step >= round(share * steps) for share in config.lr_drops)
        return peak * 0.1**drops
    return cosine(peak, peak * config.final_lr_fraction, (step - warmup_steps) / max(1, steps - warmup_steps))


def apply_schedules(
    optimizer: torch.optim.Optimizer, config: OptimConfig, batch_size: int, progress: Progress
) -> float:
    """Set each group's rate and decay for this step, and return the learning rate before any group's factor."""
    final_decay = config.final_weight_decay
    if final_decay is None:
        final_decay = config.weight_decay
    decay = cosine(config.weight_decay, final_decay, progress.fraction)
    # LARS applies the decay itself, before it scales the update.
    decay_key = "decay" if isinstance(optimizer, LARS) else "weight_decay"
    for group in optimizer.param_groups:
        treatment = group["treatment"]
        if treatment.constant_lr:
            group["lr"] = treatment.lr_factor * config.peak_lr(batch_size)
        else:
            first_step = treatment.first_step(progress.total_steps)
            group["lr"] = treatment.lr_factor * learning_rate(config, batch_size, progress, first_step)
        group[decay_key] = decay * treatment.decayed
    return learning_rate(config, batch_size, progress)
