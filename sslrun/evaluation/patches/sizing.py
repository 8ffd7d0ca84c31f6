"""Finds out whether a backbone gives feature maps, and for which shapes of image."""

import math
from typing import Any

import torch
from torch import Tensor

from sslrun.data.loading.whole_images import Sizing
from sslrun.errors import brief
from sslrun.models.backbone import Backbone, NoFeatureMaps
from sslrun.models.build import build_backbone, is_foreign
from sslrun.models.config import ModelConfig
from sslrun.runtime import comm

_USUAL_STRIDE = 32
"""Networks that join maps of several resolutions need sides that are multiples of this."""
_SHAPE_ERRORS = (RuntimeError, AssertionError, ValueError, TypeError, IndexError)


def map_shape(backbone: Backbone, height: int, width: int) -> torch.Size:
    """Return the width, rows and columns of the last feature map for such an image, or raise NoFeatureMaps.

    The backbone must be in eval mode, and not under an engine.
    """
    like = next(backbone.parameters(), torch.zeros(0))
    name = type(backbone.plain()).__name__
    try:
        with torch.no_grad():
            maps = backbone.feature_maps(like.new_zeros(2, backbone.in_channels, height, width))
    except _SHAPE_ERRORS as error:
        raise NoFeatureMaps(
            f"{name} gives no patch features for images of {width} x {height} pixels: {brief(error)}\n"
            "Choose another data.size, or another model."
        ) from None
    last = maps[-1] if isinstance(maps, list | tuple) and maps else None
    if not (isinstance(last, Tensor) and last.ndim == 4 and len(last) == 2):
        raise NoFeatureMaps(f"{name}'s feature_maps must return a list of tensors [n, width, rows, columns].")
    return last.shape[1:]


def find_sizing(backbone: Backbone, size: int) -> Sizing:
    """Return how the backbone takes whole images, by trying it as `map_shape` does."""
    patch = _patch_size(backbone)
    for step in dict.fromkeys([patch, math.lcm(patch, _USUAL_STRIDE)]):
        side = step * max(1, round(size / step))
        longer = step * math.ceil(1.5 * side / step)
        # Two lengths in a row cannot both suit a backbone that needs a larger step.
        if _takes(backbone, side, longer) and _takes(backbone, longer + step, side):
            return Sizing(size, step)
    map_shape(backbone, size, size)
    return Sizing(size, None)


def sizing_for(model: ModelConfig, size: int) -> Sizing:
    """Do as `find_sizing`, for a backbone that is not built yet. All ranks call this together."""
    if not is_foreign(model):
        with torch.device("meta"):
            return Sizing(size, _patch_size(build_backbone(model, size)))

    def find() -> Sizing | str:
        try:
            with torch.random.fork_rng(devices=[]):
                return find_sizing(build_backbone(model, size).eval(), size)
        except NoFeatureMaps as refusal:  # It would reach the other ranks as a plain UserError.
            return str(refusal)

    found = comm.json_from_first_rank(find)
    if isinstance(found, str):
        raise NoFeatureMaps(found)
    return Sizing(*found)


def _takes(backbone: Backbone, height: int, width: int) -> bool:
    try:
        map_shape(backbone, height, width)
    except NoFeatureMaps:
        return False
    return True


def _patch_size(backbone: Backbone) -> int:
    """Return the side of a transformer's patches, or 1. It would pad or cut an image that has no whole number."""
    network = backbone.plain()
    patch: Any = getattr(getattr(network, "patch_embed", None), "patch_size", None) or getattr(network, "patch_size", 1)
    sides = patch if isinstance(patch, list | tuple) else [patch]
    return math.lcm(backbone.smallest_side, *(side for side in sides if isinstance(side, int)))
