"""Tries a library's or a user's backbone on two images, to find what would stop or bend a run."""

import numpy as np
import torch
from torch import Tensor, nn

from sslrun.errors import UserError, brief
from sslrun.models.backbone import Backbone
from sslrun.models.config import RGB
from sslrun.models.sync_batchnorm import batch_norms

_REFUSALS = (RuntimeError, AssertionError, ValueError, IndexError)


def try_side(backbone: Backbone, side: int, source: str, cure: str) -> None:
    """Raise a UserError unless the backbone takes images of this side, which the setting `source` asks for."""
    try:
        features = _features(backbone, backbone.in_channels, side)
    except _REFUSALS as error:
        if backbone.in_channels != RGB and _takes_rgb(backbone, side):
            raise UserError(
                f"The backbone takes {RGB} channels, and the images give it {backbone.in_channels}: {brief(error)}\n"
                "Build its first layer with config.in_channels, or choose three bands with data.channels=[...]."
            ) from None
        raise UserError(
            f"The backbone cannot take images of {side} pixels ({source}): {brief(error)}\n{cure}"
        ) from None
    wanted = getattr(backbone, "feature_dim", None)
    if not (isinstance(features, Tensor) and features.shape == (2, wanted)):
        found = list(features.shape) if isinstance(features, Tensor) else f"a {type(features).__name__}"
        raise UserError(
            f"The backbone turns 2 images into {found}, and its feature_dim is {wanted}.\n"
            "It must return [images, feature_dim]."
        )


def _features(backbone: Backbone, channels: int, side: int) -> object:
    images = torch.rand(2, channels, side, side, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return backbone(images, np.arange(2, dtype=np.uint64))


def _takes_rgb(backbone: Backbone, side: int) -> bool:
    try:
        _features(backbone, RGB, side)
    except _REFUSALS:
        return False
    return True


def try_training(backbone: Backbone, sides: dict[int, str], synchronized: bool) -> list[str]:
    """Refuse a backbone that cannot be trained, and return the names of the blocks that it never calls.

    `sides` has the setting behind each side, `data.size` first. The backbone's statistics are spoilt afterwards.
    """
    names = {module: name for name, module in backbone.plain().named_modules()}
    called: set[nn.Module] = set()
    for unit in backbone.units():
        unit.register_forward_pre_hook(lambda unit, _: called.add(unit))
    generator = torch.get_rng_state()
    for side, source in sides.items():
        cure = "Choose another data.size, or another model."
        if source != "data.size":
            cure = "Choose another size, or use one size alone: views.local_count=0 views.stages=null."
        try_side(backbone.train(), side, source, cure)
    if not torch.equal(generator, torch.get_rng_state()):
        raise UserError(
            "The backbone draws from torch's random generator, so its training would depend on the ranks.\n"
            "Switch off the option that does, such as dropout inside attention. In a backbone of your own, "
            "draw from the keys, or extend Wrapped, which does that for nn.Dropout and stochastic depth."
        )
    for layer in batch_norms(backbone) if synchronized else ():
        if type(layer).forward is not nn.BatchNorm2d.forward:
            raise UserError(
                f"{names.get(layer)} is a {type(layer).__name__}, whose own forward cannot be synchronised.\n"
                "Use a plain BatchNorm, or distributed.sync_batchnorm=false."
            )
    return [str(names.get(unit)) for unit in backbone.units() if unit not in called]
