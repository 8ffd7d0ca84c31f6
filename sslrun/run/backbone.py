"""The backbone that a run starts from."""

import torch

from sslrun.config.schema import Config
from sslrun.errors import UserError
from sslrun.models.backbone import Backbone
from sslrun.models.build import build_backbone


def outline_backbone(config: Config, resumed: bool) -> Backbone:
    """Without storage, for the checks before any rank starts."""
    with torch.device("meta"):
        backbone = build_backbone(config.model, config.data.size)
    if (side := min(config.views.all_sizes(config.data.size))) < backbone.smallest_side:
        key = "views.local_size" if config.views.local_count else "a side in views.stages"
        raise UserError(f"{key}={side} is below model.patch_size={backbone.smallest_side}.")
    return backbone


def starting_backbone(config: Config, resumed: bool) -> Backbone:
    return build_backbone(config.model, config.data.size)
