"""Decides whether a backbone's first layer trains while it adapts, and how fast."""

import torch
from torch import nn

from sslrun.adapt.config import AdaptConfig
from sslrun.adapt.defaults import Architecture, mode_keys
from sslrun.errors import UserError
from sslrun.models.backbone import Backbone
from sslrun.models.first_layer import first_layers
from sslrun.models.sync_batchnorm import batch_norms
from sslrun.settings import frozen_copy

_RELATIVE_BASE_LR = 0.005
"""By default, the first layer's `optim.base_lr` is this share of the mean magnitude of its weights."""

_MARK = "trains_as_first_layer"


def with_settled_first_layer(
    config: AdaptConfig, backbone: Backbone, image_size: int, has_new_channels: bool
) -> AdaptConfig:
    """Return the config with the keys of the first layer decided. The backbone holds the starting weights."""
    trains = has_new_channels if config.first_layer is None else config.first_layer
    if not (config.enabled and trains):
        return config
    factor = config.first_layer_lr_factor
    if factor is None:
        # Adam moves each weight by about the rate, whatever its size. Neighbouring pixels and bands are alike, so
        # these moves add up, and at the blocks' rate they swamp the small filters of a ViT within a few steps.
        weights = torch.cat([layer.weight.detach().flatten() for layer in required_first_layers(backbone, image_size)])
        architecture = Architecture(has_batch_norm=bool(batch_norms(backbone)))
        base_lr = mode_keys(config.name, architecture)["optim.base_lr"]
        factor = float(f"{min(1, _RELATIVE_BASE_LR * weights.abs().mean().item() / base_lr):.2g}")
    return frozen_copy(config, first_layer=True, first_layer_lr_factor=factor)


def required_first_layers(backbone: Backbone, image_size: int) -> list[nn.Conv2d]:
    layers = first_layers(backbone, image_size)
    if not layers:
        raise UserError("adapt.first_layer=true, and the backbone begins with no convolution of the images.")
    return layers


def let_train(layer: nn.Conv2d) -> None:
    """Let the filters of a first layer train, and mark it, since no trial can find it once an engine has it."""
    layer.weight.requires_grad_(True)
    setattr(layer, _MARK, True)


def trained_first_weights(root: nn.Module) -> set[str]:
    """Return the names of the filters that `let_train` was called for."""
    return {f"{name}.weight" for name, layer in root.named_modules() if hasattr(layer, _MARK)}
