"""Measures and clips the gradient, of which each rank may hold only a part."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from sslrun.optim.config import OptimConfig
from sslrun.optim.norms import squared_norms

Reduce = Callable[[Tensor], Tensor]


class Clipper:
    """Clips the gradient as a whole, for each module or for each tensor. It never waits for the device."""

    def __init__(self, config: OptimConfig, modules: Mapping[str, str], add_shards: Reduce, add_parts: Reduce) -> None:
        """`modules` names the module of each of the whole model's parameters. The two functions are the engine's."""
        self._limit = config.clip_norm
        self._per_tensor = config.clip_scope == "tensor"
        self._add_shards = add_shards
        self._add_parts = add_parts
        if config.clip_scope != "module":
            modules = dict.fromkeys(modules, "")
        # All ranks number the groups alike, whichever shards they hold.
        names = sorted(set(modules.values()))
        self._group_count = max(1, len(names))
        self._group_of = {parameter: names.index(module) for parameter, module in modules.items()}

    def __call__(self, gradients: Mapping[str, Tensor], zero: Tensor) -> Tensor:
        """Clip this rank's `gradients`, and return the norm that the whole model's had. All ranks call this together.

        `zero` is a scalar of their type and device, for a rank that holds none.
        """
        groups: list[list[Tensor]] = [[] for _ in range(self._group_count)]
        for name, gradient in gradients.items():
            groups[self._group_of[name]].append(gradient)
        own_squares = [squared_norms(group) if group else zero for group in groups]
        squares = self._add_shards(torch.stack([of_group.sum() for of_group in own_squares]))
        for group, of_tensors, of_group in zip(groups, own_squares, squares, strict=True):
            if not (self._limit and group):
                continue
            if self._per_tensor:
                torch._foreach_mul_(group, _factors(self._limit, self._add_parts(of_tensors)).unbind())
            else:
                torch._foreach_mul_(group, _factors(self._limit, of_group))
        return squares.sum().sqrt()


def _factors(limit: float, squares: Tensor) -> Tensor:
    """Return the factors that shorten gradients with these squared norms to the limit."""
    return (limit / (squares.sqrt() + 1e-6)).clamp(max=1)
