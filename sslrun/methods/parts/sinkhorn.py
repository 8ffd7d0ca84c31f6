"""Soft assignments of samples to prototypes, and the loss of predicting them.

The scores of all samples for all prototypes can be far larger than the network's activations. So these functions take
the narrow embeddings, and score one block of them at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.methods.parts.blocks import rows_in_a_block, sum_over_blocks
from sslrun.runtime import comm

Assign = Callable[[Tensor], Tensor]
"""Maps embeddings [n, ..., dim] to probabilities [n, ..., prototypes]."""


@dataclass(frozen=True)
class PrototypeScorer:
    """Maps unit embeddings to their cosine similarities with the prototypes, divided by the temperature."""

    directions: Tensor
    """The prototypes as unit vectors [prototypes, dim]."""
    temperature: float
    matmul_dtype: torch.dtype | None = None
    """The type in which the network multiplies matrices. A loss runs outside of autocast."""

    def __call__(self, embeddings: Tensor) -> Tensor:
        cosines = F.linear(embeddings.to(dtype=self.matmul_dtype), self.directions.to(dtype=self.matmul_dtype))
        return cosines.to(embeddings.dtype) / self.temperature

    def row_elements(self, embeddings: Tensor) -> int:
        """Return the number of scores that one row of `embeddings` gets."""
        return embeddings.shape[1:-1].numel() * len(self.directions)


@dataclass(frozen=True)
class TemperedScores:
    """Takes the place of a `PrototypeScorer` where the embeddings are the cosine similarities already."""

    temperature: float

    def __call__(self, cosines: Tensor) -> Tensor:
        return cosines / self.temperature

    def row_elements(self, cosines: Tensor) -> int:
        return cosines.shape[1:].numel()


@torch.no_grad()
def sinkhorn(embeddings: Tensor, score: PrototypeScorer | TemperedScores, iterations: int) -> Assign:
    """Return the assignment that spreads the `embeddings` [n, ..., dim] of all ranks evenly (Sinkhorn-Knopp).

    Ranks may hold unequal numbers of rows, and each place in the middle dimensions is balanced on its own.
    The algorithm scales columns and rows in turn. A softmax does the rows' part, so all that has to be found is one
    factor for each prototype. It works on logarithms, so that no temperature overflows.
    """
    blocks = embeddings.split(rows_in_a_block(score.row_elements(embeddings)))

    def log_column_sums(logits_of: Callable[[Tensor], Tensor]) -> Tensor:
        own = logits_of(blocks[0]).logsumexp(dim=0)
        for block in blocks[1:]:
            own = torch.logaddexp(own, logits_of(block).logsumexp(dim=0))
        return comm.stack(own).logsumexp(dim=0)

    offsets = log_column_sums(score)

    def with_scaled_rows(block: Tensor) -> Tensor:
        return (score(block) - offsets).log_softmax(dim=-1)

    for _ in range(iterations - 1):
        offsets += log_column_sums(with_scaled_rows)

    @torch.no_grad()
    def assign(block: Tensor) -> Tensor:
        return (score(block) - offsets).softmax(dim=-1)

    return assign


def cross_view_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    """Return the mean cross-entropy of each global view's `targets` with the `logits` of every other view.

    Both are [n, views, prototypes], and the targets' views are the first of the logits'.
    """
    count, global_views, _ = targets.shape
    entropies = -(targets @ logits.log_softmax(dim=2).transpose(1, 2)).sum(dim=0)  # [global views, views]
    pairs = global_views * (logits.shape[1] - 1)
    return (entropies.sum() - entropies.diagonal().sum()) / (count * pairs)


def swapped_prediction(assigned: Tensor, assign: Assign, predicting: Tensor, score: PrototypeScorer) -> Tensor:
    """Return `cross_view_entropy(assign(assigned), score(predicting))` for embeddings [n, views, dim]."""

    def total(assigned: Tensor, predicting: Tensor) -> Tensor:
        return cross_view_entropy(assign(assigned), score(predicting)) * len(assigned)

    return sum_over_blocks(total, score.row_elements(predicting), assigned, predicting) / len(assigned)
