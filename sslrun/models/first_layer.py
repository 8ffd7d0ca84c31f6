"""Finds the layers of a backbone that read the images, whose weights have a slice for each channel."""

import torch
from torch import Tensor, nn

from sslrun.models.backbone import Backbone
from sslrun.models.vit import VisionTransformer


def first_layers(backbone: Backbone, image_size: int) -> list[nn.Conv2d]:
    """Return the convolutions that get the images' channels. A stem with several branches, as RepVGG's, has several."""
    fitting = [
        layer
        for layer in backbone.modules()
        if isinstance(layer, nn.Conv2d) and layer.in_channels == backbone.in_channels and layer.groups == 1
    ]
    # Without storage there is no trial, and an inner layer may have as many channels by chance.
    if len(fitting) < 2 or isinstance(backbone, VisionTransformer) or fitting[0].weight.is_meta:
        return fitting[:1]
    return _reached_without_weights(fitting, backbone, image_size)


def _reached_without_weights(layers: list[nn.Conv2d], backbone: Backbone, image_size: int) -> list[nn.Conv2d]:
    """Return the layers whose input in a trial depends on none of the parameters that train."""
    reached: set[nn.Module] = set()

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if not inputs[0].requires_grad:
            reached.add(layer)

    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    was_training = backbone.training
    with torch.enable_grad():
        backbone.eval()(torch.zeros(1, backbone.in_channels, image_size, image_size))
    backbone.train(was_training)
    for hook in hooks:
        hook.remove()
    return [layer for layer in layers if layer in reached]
