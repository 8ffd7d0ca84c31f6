"""Lets BatchNorm see one view at a time, as the code of most methods with two views does."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.methods.base import encode_views, project
from sslrun.methods.config import ProjectorConfig
from sslrun.settings import setting


@dataclass(kw_only=True)  # So that a subclass may add keys without a default.
class PerViewConfig(ProjectorConfig):
    batch_norm_per_view: bool = setting(
        "Each view has a pass of its own, so BatchNorm normalises the views apart; false joins them, which is faster.",
        False,
    )


def encode_and_project(backbone: nn.Module, head: nn.Module, batch: Batch, per_view: bool) -> tuple[Tensor, Tensor]:
    """Return the first view's features [n, width], detached, and all views' projections [n, views, dim]."""
    if per_view:
        features = torch.cat([encode_views(backbone, batch, [view]) for view in range(len(batch.views))])
    else:
        features = encode_views(backbone, batch)
    return features[0].detach(), project_views(head, features, per_view)


def project_views(head: nn.Module, features: Tensor, per_view: bool) -> Tensor:
    """Return the head's outputs [n, views, dim] for features [views, n, width]."""
    if per_view:
        return torch.stack([head(of_view) for of_view in features], dim=1)
    return project(head, features)
