"""Patch kNN (Balažević et al., 2023): the most similar patches of the bank vote with their shares of the classes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sslrun.evaluation.neighbours import nearest
from sslrun.evaluation.patches.bank import Bank

_SHARES_AT_ONCE = 2**24


@dataclass(frozen=True)
class PatchKnn:
    bank: Bank
    k: int
    temperature: float

    def __call__(self, patches: Tensor) -> Tensor:
        """Return each class's share of the votes [n, classes] for features [n, width]."""
        rows = max(1, _SHARES_AT_ONCE // (self.k * self.bank.shares.shape[1]))
        return torch.cat([self._votes(block) for block in patches.split(rows)])

    def _votes(self, patches: Tensor) -> Tensor:
        similarities, neighbours = nearest(patches, self.bank.features, self.k)
        weights = (similarities / self.temperature).softmax(dim=1)
        return (weights[..., None] * self.bank.shares[neighbours]).sum(dim=1)
