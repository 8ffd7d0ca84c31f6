"""The KoLeo term (Sablayrolles et al., 2019), which spreads features over the sphere."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.runtime.comm import gather, own_rows

_EPS = 1e-8


def koleo(features: Tensor, group_size: int | None = None) -> Tensor:
    """Return the mean of -log(distance to the nearest other sample), between unit vectors.

    The neighbour comes from the global batch, or with `group_size` from the sample's run of so many consecutive ones.
    The last run also takes the samples that are left over.
    """
    x = F.normalize(features, dim=1)  # [n, width]
    x_global = gather(x)  # [global batch, width]
    global_indices = torch.arange(len(x_global), device=x.device)
    with torch.no_grad():
        # Not from dot products, which round to 1 for an untrained network's nearly equal features.
        distances = torch.cdist(x, x_global, compute_mode="donot_use_mm_for_euclid_dist")
        excluded = own_rows(global_indices)[:, None] == global_indices
        if group_size:
            last_group = max(1, len(x_global) // group_size) - 1
            groups = (global_indices // group_size).clamp(max=last_group)
            excluded |= own_rows(groups)[:, None] != groups
        nearest = distances.masked_fill(excluded, torch.inf).argmin(dim=1)
    differences = x - x_global[nearest]
    if group_size:
        differences = differences + _EPS  # As in the authors' distance. It counts while the features are nearly equal.
    return -(differences.norm(dim=1) + _EPS).log().mean()
