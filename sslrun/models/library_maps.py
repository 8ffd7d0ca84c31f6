"""The feature maps of networks that were written without sslrun in mind."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.models.backbone import features_and_output, layer_numbers, no_feature_maps

_GLOBAL_POOLS = (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)


def network_maps(network: Any, images: Tensor, layers: Sequence[int] | None) -> list[Tensor]:
    """Return what `Backbone.feature_maps` does, for one of timm's or torchvision's models or for any convnet."""
    if hasattr(network, "forward_intermediates"):
        return _timm_maps(network, images, layers)
    # By name, because importing torchvision takes a second.
    if type(network).__module__ == "torchvision.models.vision_transformer":
        return _torchvision_vit_maps(network, images, layers)
    if type(network).__module__ == "torchvision.models.swin_transformer":
        maps = _torchvision_swin_maps(network, images)
    else:
        maps = _maps_before_pooling(network, images)
    if not maps:
        raise no_feature_maps(network)
    return [maps[number] for number in layer_numbers(layers, len(maps))]


def network_features_and_map(network: Any, images: Tensor, units: list[nn.Module]) -> tuple[Tensor, Tensor]:
    """Return the network's output and the last of its `network_maps`, from one pass."""
    if hasattr(network, "forward_intermediates"):
        unpooled, maps = network.forward_intermediates(images, indices=1, norm=_takes_norm(network), output_fmt="NCHW")
        return network.forward_head(unpooled), maps[-1]
    if type(network).__module__ == "torchvision.models.vision_transformer":
        features, tokens = features_and_output(network, network.encoder, images)
        side = network.image_size // network.patch_size
        return features, tokens[:, 1:].mT.unflatten(2, (side, side))
    # A unit may be compiled, and would not notice a new hook inside it. Its own output is the later map anyway.
    inside_units = {layer for unit in units for layer in unit.modules() if layer is not unit}
    watched = [layer for layer in _outer_layers(network) if layer not in inside_units]
    features, maps = _watch_until_pooling(network, watched, images)
    if not maps:
        raise no_feature_maps(network)
    return features, maps[-1]


def _takes_norm(network: Any) -> bool:
    return type(network).__name__ not in ("Hiera", "HieraDet")


def _timm_maps(network: Any, images: Tensor, layers: Sequence[int] | None) -> list[Tensor]:
    # timm returns the maps in the network's order, and does not say beforehand how many it has. None asks for all.
    indices = 1 if layers is None else None
    norm = _takes_norm(network)
    maps = network.forward_intermediates(images, indices=indices, norm=norm, output_fmt="NCHW", intermediates_only=True)
    return [maps[number] for number in layer_numbers(layers, len(maps))]


def _torchvision_vit_maps(network: Any, images: Tensor, layers: Sequence[int] | None) -> list[Tensor]:
    """Run the ViT's parts one by one, because its own forward takes only the square that it was built for."""
    encoder = network.encoder
    numbers = layer_numbers(layers, len(encoder.layers))
    grid = network.conv_proj(images)  # [n, width, rows, columns]
    shape = grid.shape[2:]
    side = network.image_size // network.patch_size
    positions = encoder.pos_embedding[:, 1:].mT.unflatten(2, (side, side))
    if shape != (side, side):
        positions = F.interpolate(positions, shape, mode="bicubic", align_corners=True)  # As torchvision resizes them.
    class_token = network.class_token + encoder.pos_embedding[:, :1]
    patches = (grid + positions).flatten(2).mT
    tokens = encoder.dropout(torch.cat([class_token.expand(len(images), -1, -1), patches], dim=1))
    maps = {}
    for number, block in enumerate(encoder.layers):
        tokens = block(tokens)
        if number in numbers:
            maps[number] = encoder.ln(tokens)[:, 1:].mT.unflatten(2, shape)
    return [maps[number] for number in numbers]


def _torchvision_swin_maps(network: Any, images: Tensor) -> list[Tensor]:
    """Return each stage's output. Stages alternate with layers that shrink the map, and have their channels last."""
    stages = []
    hidden = images
    for number, layer in enumerate(network.features):
        hidden = layer(hidden)
        if number % 2:
            stages.append(hidden)
    stages[-1] = network.norm(stages[-1])
    return [stage.permute(0, 3, 1, 2) for stage in stages]


def _maps_before_pooling(network: nn.Module, images: Tensor) -> list[Tensor]:
    """Watch a convnet's forward, and return its last map at each resolution."""
    # A block that is already compiled would not notice a new hook.
    with torch.compiler.set_stance("force_eager"):
        _, maps = _watch_until_pooling(network, list(_outer_layers(network)), images)
    return maps


def _watch_until_pooling(network: nn.Module, watched: list[nn.Module], images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the network's output, and at each resolution the last map that one of the `watched` layers gave."""
    maps: dict[torch.Size, Tensor] = {}
    pooled = False

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        nonlocal pooled
        if not isinstance(output, Tensor) or output.ndim != 4:
            return
        if isinstance(layer, _GLOBAL_POOLS):
            pooled = True
        if not pooled:
            maps.pop(output.shape[2:], None)  # So that the order is that of the last maps.
            maps[output.shape[2:]] = output

    hooks = [layer.register_forward_hook(note) for layer in watched]
    try:
        features = network(images)
    finally:
        for hook in hooks:
            hook.remove()
    return features, list(maps.values())


def _outer_layers(network: nn.Module) -> Iterator[nn.Module]:
    for child in network.children():
        yield child
        if isinstance(child, nn.Sequential | nn.ModuleList):
            yield from child
