"""Shows feature maps as pictures, with their first three principal components as red, green and blue."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

_SPREAD = 2.0
"""A component is black or at full strength at this many standard deviations from its mean."""
_NOISE = 1e-10
"""A component with less than this share of the features' mean square is only rounding."""


def principal_colours(maps: Tensor, like: Tensor | None = None) -> Tensor:
    """Return uint8 [n, 3, rows, columns] on the CPU for maps [n, width, rows, columns].

    All images share the components, so like things have like colours. A component's sign is arbitrary, and two may
    swap places during a training. `like`, an earlier result for the same images, settles both, so that a colour keeps
    its meaning. Features that are constant or not finite are grey.
    """
    count, _, rows, columns = maps.shape
    components = _components(maps.detach().cpu().double().permute(0, 2, 3, 1).flatten(0, 2))
    if like is not None and like.shape == (count, 3, rows, columns):
        components = _aligned(components, like.cpu().double().permute(0, 2, 3, 1).flatten(0, 2))
    levels = (127.5 * (1 + components / _SPREAD)).clamp(0, 255).round().to(torch.uint8)
    return levels.view(count, rows, columns, 3).permute(0, 3, 1, 2)


def _components(patches: Tensor) -> Tensor:
    """Return the first three components [patches, 3], each with a variance of 1 and its longer tail upwards."""
    if not patches.isfinite().all():
        return patches.new_zeros(len(patches), 3)
    centered = patches - patches.mean(dim=0)
    # Both Gram matrices give the same components, and the smaller one is much faster.
    if len(centered) < centered.shape[1]:
        squares, vectors = torch.linalg.eigh(centered @ centered.T)
        components = vectors[:, -3:]
    else:
        squares, vectors = torch.linalg.eigh(centered.T @ centered)
        components = F.normalize(centered @ vectors[:, -3:], dim=0)
    components = components * (squares[-3:] > _NOISE * patches.square().sum())
    components = F.pad(components.flip(1), (0, 3 - components.shape[1])) * len(patches) ** 0.5
    return torch.where(components.pow(3).sum(dim=0) < 0, -components, components)


def _aligned(components: Tensor, earlier: Tensor) -> Tensor:
    """Return the components in the order and with the signs that agree best with the `earlier` ones."""
    agreement = components.T @ (earlier - earlier.mean(dim=0))  # [component, colour]
    colours = [0, 1, 2]
    order = list(max(itertools.permutations(colours), key=lambda order: agreement[list(order), colours].abs().sum()))
    return torch.where(agreement[order, colours] < 0, -components[:, order], components[:, order])
