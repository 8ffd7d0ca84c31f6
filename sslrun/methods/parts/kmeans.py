"""Spherical k-means on the rows of a memory bank."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.methods.parts.memory_bank import MemoryBank
from sslrun.runtime import comm
from sslrun.runtime.processes import control

BLOCK_ELEMENTS = 2**22


def kmeans(bank: MemoryBank, centroids: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    """Improve the unit vectors `centroids` [k, dim], and return them with each row's cluster [images].

    All ranks call this together, and share the work. A cluster that has no rows keeps its centroid.
    """
    for _ in range(iterations):
        _, sums = _assign(bank, centroids)
        has_rows = (sums != 0).any(dim=1, keepdim=True)
        centroids = torch.where(has_rows, F.normalize(sums.to(centroids.dtype), dim=1), centroids)
    clusters, _ = _assign(bank, centroids)
    return centroids, comm.sum_(clusters)


def _assign(bank: MemoryBank, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nearest centroid of this rank's rows, with 0 for the others, and each cluster's sum over all ranks.

    The blocks are the same on any number of ranks and the sums are whole numbers, so the ranks change no bit.
    """
    rows = bank.integers()
    clusters = torch.zeros(len(rows), dtype=torch.int64, device=rows.device)
    sums = torch.zeros_like(centroids, dtype=torch.int64)
    size = max(1, BLOCK_ELEMENTS // max(centroids.shape))
    for start in range(comm.rank() * size, len(rows), comm.world_size() * size):
        block = rows[start : start + size]
        nearest = (block.to(centroids.dtype) @ centroids.T).argmax(dim=1)
        clusters[start : start + size] = nearest
        sums.index_add_(0, nearest, block.long())
        control.beat()
    return clusters, comm.sum_(sums)
