"""Fits a linear classifier to the bank's patches. It is BatchNorm and a 1x1 convolution, solved to the optimum."""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.evaluation.linear_probe import Conditioner
from sslrun.evaluation.patches.bank import Bank
from sslrun.runtime import comm
from sslrun.runtime.rank_sync import Advance, on_first_rank

_MOST_ITERATIONS = 300
_ROWS = {"cpu": 2048, "cuda": 65536}
_NEVER = -1e30
"""A class that the bank lacks has this logit. With -inf, resizing the logits would give NaN."""


@dataclass(frozen=True)
class LinearHead:
    weights: Tensor
    """These are float64 [width + 1, classes], with the bias last."""

    def __call__(self, patches: Tensor) -> Tensor:
        """Return the logits [n, classes] for features [n, width]."""
        return _logits(patches, self.weights).to(patches.dtype)


def linear_head(bank: Bank, weight_decay: float) -> LinearHead:
    """Fit the head on rank 0, and return it on every rank."""
    fitted = on_first_rank("Fitting", lambda advance: {"weights": fit(bank, weight_decay, advance)})
    zeros = bank.features.new_zeros(bank.features.shape[1] + 1, bank.shares.shape[1], dtype=torch.float64)
    return LinearHead(comm.sum_(fitted.get("weights", zeros)))


def fit(bank: Bank, weight_decay: float, advance: Advance) -> Tensor:
    """Return the weights of a softmax regression on the shares, with a penalty on standardised features' weights.

    The problem is convex, so L-BFGS needs no learning rate. In float64, the number of threads moves no pixel.
    """
    conditioner = Conditioner(bank.features)
    penalties = weight_decay * conditioner.penalties.double()[:, None]
    learnt = bank.shares.any(dim=0).nonzero()[:, 0]
    conditioned = penalties.new_zeros(len(penalties), len(learnt)).requires_grad_()
    solver = torch.optim.LBFGS(
        [conditioned], max_iter=_MOST_ITERATIONS, tolerance_grad=1e-5, history_size=20, line_search_fn="strong_wolfe"
    )
    rows = _ROWS[bank.features.device.type]
    calls = itertools.count()

    def objective() -> Tensor:
        advance(min(1, next(calls) / _MOST_ITERATIONS))
        solver.zero_grad()
        weights = conditioner.for_plain_features(conditioned)
        # The gradient is added up part by part, so that the bank is never held in float64.
        leaf = weights.detach().requires_grad_()
        total = leaf.new_zeros(())
        for features, shares in zip(bank.features.split(rows), bank.shares.split(rows), strict=True):
            loss = F.cross_entropy(_logits(features, leaf), shares[:, learnt].double(), reduction="sum")
            (loss / len(bank.features)).backward()
            total += loss.detach() / len(bank.features)
        penalty = (penalties * conditioned.square()).sum() / 2
        torch.autograd.backward([weights, penalty], [leaf.grad, None])
        return total + penalty.detach()

    solver.step(objective)
    weights = penalties.new_zeros(len(penalties), bank.shares.shape[1])
    weights[-1] = _NEVER
    weights[:, learnt] = conditioner.for_plain_features(conditioned.detach())
    return weights


def _logits(features: Tensor, weights: Tensor) -> Tensor:
    return torch.addmm(weights[-1], features.double(), weights[:-1])
