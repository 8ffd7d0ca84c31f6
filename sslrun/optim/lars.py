from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sslrun.optim.norms import squared_norms


class LARS(torch.optim.SGD):
    """Implements layer-wise adaptive rate scaling (You et al., 2017), as SimCLR's successors use it.

    In a group with `adapt`, SGD with momentum is given u = g + decay * w, scaled by trust * |w| / |u|.
    Other groups get plain SGD. The gradients are overwritten.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        momentum: float,
        trust: float,
        add_parts: Callable[[Tensor], Tensor],
        clip: bool = False,
        nesterov: bool = False,
    ) -> None:
        """`add_parts` sums per-tensor values over the ranks that hold parts of the same tensors."""
        groups = [{**group, "weight_decay": 0.0, "decay": group["weight_decay"]} for group in groups]
        super().__init__(groups, momentum=momentum, nesterov=nesterov, fused=True)
        self._trust = trust
        self._add_parts = add_parts
        self._clip = clip

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not (group["adapt"] and weights):
                continue
            self._adapt(weights, [weight.grad for weight in weights], group)
        super().step()

    def _adapt(self, weights: list[Tensor], updates: list[Tensor], group: dict[str, Any]) -> None:
        """Turn the gradients in `updates` into what SGD is given."""
        torch._foreach_add_(updates, weights, alpha=group["decay"])
        weight_norms, update_norms = self._norms(weights, updates)
        usable = (weight_norms > 0) & (update_norms > 0)
        ratios = torch.where(usable, self._trust * weight_norms / update_norms, 1.0)
        torch._foreach_mul_(updates, self._capped(ratios, group["lr"]).unbind())

    def _norms(self, weights: list[Tensor], updates: list[Tensor]) -> tuple[Tensor, ...]:
        """Return the norms of the whole weights, and those of the whole updates."""
        return self._add_parts(squared_norms(weights + updates)).sqrt().chunk(2)

    def _capped(self, ratios: Tensor, lr: float) -> Tensor:
        if not self._clip:
            return ratios
        return (ratios / lr).clamp(max=1)


class LARC(LARS):
    """Implements LARS as NVIDIA's apex does, where the scale is trust * |w| / (|g| + decay * |w| + 1e-8).

    A tensor whose weight or gradient is zero gets plain SGD, without decay.
    """

    def _adapt(self, weights: list[Tensor], updates: list[Tensor], group: dict[str, Any]) -> None:
        weight_norms, gradient_norms = self._norms(weights, updates)
        usable = (weight_norms > 0) & (gradient_norms > 0)
        ratios = self._trust * weight_norms / (gradient_norms + group["decay"] * weight_norms + 1e-8)
        ratios = torch.where(usable, self._capped(ratios, group["lr"]), 1.0)
        torch._foreach_add_(updates, weights, alpha=group["decay"])
        # Without a gradient, the update now consists of the decay alone, which this takes back.
        torch._foreach_mul_(updates, (ratios * (gradient_norms > 0)).unbind())
