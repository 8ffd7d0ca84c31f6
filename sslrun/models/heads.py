from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp(
    widths: list[int],
    batch_norm: bool,
    last_bias: bool = True,
    last_norm: bool = False,
    activation: Callable[[], nn.Module] = lambda: nn.ReLU(inplace=True),
) -> nn.Sequential:
    """Return linear layers from widths[0] to widths[-1]. With `batch_norm`, `last_norm` standardises the output."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers.append(nn.Linear(inputs, outputs, bias=not batch_norm))
        if batch_norm:
            layers.append(nn.BatchNorm1d(outputs))
        layers.append(activation())
    last_norm = last_norm and batch_norm
    layers.append(nn.Linear(widths[-2], widths[-1], bias=last_bias and not last_norm))
    if last_norm:
        layers.append(nn.BatchNorm1d(widths[-1], affine=False))
    return nn.Sequential(*layers)


def initialize_linears(module: nn.Module) -> None:
    """Initialise the linear layers as is usual in transformers, with small normal weights and zero biases."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class Prototypes(nn.Module):
    """Computes the cosine similarities of embeddings to `count` learned directions."""

    def __init__(self, dim: int, count: int, length: float = 1.0, gain: bool = False) -> None:
        """The weights start as vectors of this `length`. With `gain`, each prototype's scores get a learned factor."""
        super().__init__()
        self.weight = nn.Parameter(length * F.normalize(torch.randn(count, dim), dim=1))
        self.gain = nn.Parameter(torch.ones(count, 1)) if gain else None

    def directions(self) -> Tensor:
        """Return the prototypes [count, dim] as unit vectors, times their gains if they have any."""
        if self.weight.is_cpu:
            # The kernel behind torch's weight_norm takes a fifth of the time, which counts with DINO's 65,536 rows.
            gain = self.weight.new_ones(len(self.weight), 1) if self.gain is None else self.gain
            return torch._weight_norm(self.weight, gain)
        directions = F.normalize(self.weight, dim=1)
        if self.gain is None:
            return directions
        return directions * self.gain

    def forward(self, embeddings: Tensor) -> Tensor:
        return F.linear(F.normalize(embeddings, dim=-1), self.directions())
