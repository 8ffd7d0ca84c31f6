from collections.abc import Callable

import torch
from torch import Tensor

from sslrun.optim.config import OptimConfig
from sslrun.optim.groups import Treatment
from sslrun.optim.lars import LARS
from sslrun.schedules import Progress, cosine, warmup_cosine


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
    if config.name == "lars":
        optimizer: torch.optim.SGD = LARS(groups, config.momentum, config.trust, add_parts, config.trust_clip)
    else:
        optimizer = torch.optim.SGD(groups, momentum=config.momentum, fused=True)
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
    steps = progress.total_steps - first_step
    warmup_steps = round(config.warmup_fraction * steps)
    return warmup_cosine(progress.step - first_step, steps, warmup_steps, peak, peak * config.final_lr_fraction)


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
