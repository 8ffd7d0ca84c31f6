from collections.abc import Callable

import torch
from torch import Tensor

from sslrun.optim.config import OptimConfig
from sslrun.optim.lars import LARS
from sslrun.schedules import Progress, warmup_cosine


def decays(name: str, parameter: Tensor) -> bool:
    """Norms and biases are vectors; tokens and position embeddings act as biases."""
    return parameter.ndim > 1 and not name.endswith(("_token", "pos_embed"))


def build_optimizer(
    config: OptimConfig, parameters: dict[str, Tensor], add_parts: Callable[[Tensor], Tensor]
) -> torch.optim.Optimizer:
    """The learning rate is set before each step, from `learning_rate`."""
    groups = [
        {
            "params": [tensor for name, tensor in parameters.items() if decays(name, tensor) == decayed],
            "weight_decay": config.weight_decay if decayed else 0.0,
            "adapt": decayed,
        }
        for decayed in (True, False)
    ]
    if config.name == "adamw":
        return torch.optim.AdamW(groups, betas=(config.betas[0], config.betas[1]), eps=config.eps, fused=True)
    if config.name == "lars":
        optimizer: torch.optim.SGD = LARS(groups, config.momentum, config.trust, add_parts)
    else:
        optimizer = torch.optim.SGD(groups, momentum=config.momentum, fused=True)
    # Fused SGD creates all buffers in its first step or none, which fails once a frozen layer thaws.
    for tensor in parameters.values() if config.momentum else ():
        optimizer.state[tensor]["momentum_buffer"] = torch.zeros_like(tensor)
    return optimizer


def learning_rate(config: OptimConfig, batch_size: int, progress: Progress) -> float:
    peak = config.peak_lr(batch_size)
    warmup_steps = round(config.warmup_fraction * progress.total_steps)
    return warmup_cosine(progress.step, progress.total_steps, warmup_steps, peak, peak * config.final_lr_fraction)
