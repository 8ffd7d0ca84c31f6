"""Soft assignments of samples to prototypes, and the loss of predicting them from another view."""

import torch
from torch import Tensor

from sslrun import comm


@torch.no_grad()
def sinkhorn(logits: Tensor, iterations: int, counted: Tensor | None = None) -> Tensor:
    """Assignments [n, prototypes] that spread the samples of all ranks evenly (Sinkhorn-Knopp).

    Rows sum to 1. Ranks may hold unequal numbers of them, and rows that are not `counted` affect no other.
    It works on logarithms, so that no temperature overflows.
    """
    for _ in range(iterations):
        real = logits if counted is None else logits.masked_fill(~counted[:, None], -torch.inf)
        mass = comm.stack(real.logsumexp(dim=0)).logsumexp(dim=0)
        logits = (logits - mass.nan_to_num(nan=torch.nan, neginf=0)).log_softmax(dim=1)
    return logits.exp()


def cross_view_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    """The mean cross-entropy of each global view's `targets` with the `logits` of every other view.

    Both are [n, views, prototypes], and the targets' views are the first of the logits'.
    """
    count, global_views, _ = targets.shape
    entropies = -(targets @ logits.log_softmax(dim=2).transpose(1, 2)).sum(dim=0)
    return (entropies.sum() - entropies.diagonal().sum()) / (count * global_views * (logits.shape[1] - 1))
