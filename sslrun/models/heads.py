from itertools import pairwise

from torch import nn


def mlp(widths: list[int], batch_norm: bool) -> nn.Sequential:
    """Linear layers from widths[0] to widths[-1], with ReLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers.append(nn.Linear(inputs, outputs, bias=not batch_norm))
        if batch_norm:
            layers.append(nn.BatchNorm1d(outputs))
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1]))
