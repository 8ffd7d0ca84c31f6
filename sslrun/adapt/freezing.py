"""Decides which of a backbone's tensors train."""

import itertools
import math
from typing import Any

import torch
from torch import nn

from sslrun.adapt.config import AdaptConfig
from sslrun.adapt.first_layer import let_train, required_first_layers
from sslrun.errors import UserError
from sslrun.models.backbone import Backbone
from sslrun.models.lora import add_adapter, takes_adapter
from sslrun.models.sync_batchnorm import batch_norms, freeze_statistics
from sslrun.models.vit import VisionTransformer


def trained_blocks(config: AdaptConfig, backbone: Backbone) -> int:
    """Return how many of the backbone's last blocks train, or get adapters."""
    count = len(backbone.units())
    if config.name == "full":
        return count
    if count == 0:
        raise UserError(f"adapt={config.name} needs a backbone with blocks, and its units() has none.\nUse adapt=full.")
    if config.blocks is not None and config.blocks > count:
        raise UserError(f"adapt.blocks={config.blocks}, and the backbone has {count} blocks.\nLower adapt.blocks.")
    if config.blocks is not None:
        return config.blocks
    if config.name == "lora":
        return count
    return math.ceil(count / 4)


def choose_what_trains(config: AdaptConfig, backbone: Backbone, image_size: int) -> None:
    """Freeze the backbone's other tensors. Autograd then keeps nothing of the layers before the first that trains."""
    blocks = backbone.units()[-trained_blocks(config, backbone) :]
    first = required_first_layers(backbone, image_size) if config.first_layer else []
    if config.name == "last_blocks":
        # What follows the blocks, such as the last norm, trains with them.
        for weight in _weights_before(blocks, backbone, image_size):
            weight.requires_grad_(False)
    if config.name == "lora":
        backbone.requires_grad_(False)
        for layer in _layers_for_adapters(backbone, blocks, image_size):
            add_adapter(layer, config.rank, config.alpha / config.rank)
        for module in backbone.modules():
            if isinstance(module, nn.TransformerEncoderLayer):
                # Unless it has a hook, it reads its layers' weights directly in eval mode, and skips their adapters.
                module.register_forward_pre_hook(lambda *_: None)
    for layer in first:
        let_train(layer)
    for norm in batch_norms(backbone):
        trains = any(weight.requires_grad for weight in norm.parameters())
        if not (trains and config.update_batch_norm):
            freeze_statistics(norm)


def _weights_before(blocks: list[nn.Module], backbone: Backbone, image_size: int) -> list[torch.Tensor]:
    """Return the weights that are defined before the blocks, and those that the blocks' input is computed from."""
    in_blocks = {id(weight) for block in blocks for weight in block.parameters()}
    weights: list[torch.Tensor] = []
    weights += itertools.takewhile(lambda weight: id(weight) not in in_blocks, backbone.parameters())
    if not _needs_a_trial(backbone):
        return weights
    inputs: list[Any] = []
    with blocks[0].register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)), torch.enable_grad():
        _try_forward(backbone, image_size)
    nodes = [tensor.grad_fn for tensor in inputs if isinstance(tensor, torch.Tensor)]
    seen: set[Any] = {None}
    while nodes:
        node: Any = nodes.pop()
        if node in seen:
            continue
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
        if hasattr(node, "variable"):
            weights.append(node.variable)
    return weights


def _needs_a_trial(backbone: Backbone) -> bool:
    """Return whether only a forward pass tells how the backbone uses its layers, and one is possible."""
    return type(backbone) is not VisionTransformer and not next(backbone.parameters()).is_meta


def _try_forward(backbone: Backbone, image_size: int) -> None:
    backbone.eval()(torch.zeros(1, backbone.in_channels, image_size, image_size))
    backbone.train()


def _layers_for_adapters(backbone: Backbone, blocks: list[nn.Module], image_size: int) -> list[nn.Module]:
    layers = [layer for block in blocks for layer in block.modules() if takes_adapter(layer)]
    if _needs_a_trial(backbone):
        layers = _called(layers, backbone, image_size)
    if not layers:
        raise UserError(
            "adapt=lora found no plain linear layer or convolution in the backbone's blocks.\nUse adapt=last_blocks."
        )
    return layers


def _called(layers: list[nn.Module], backbone: Backbone, image_size: int) -> list[nn.Module]:
    """Return the layers that a forward calls. Some models only read a layer's weight, and would skip its adapter."""
    called: set[nn.Module] = set()
    hooks = [layer.register_forward_pre_hook(lambda layer, _: called.add(layer)) for layer in layers]
    with torch.no_grad():
        _try_forward(backbone, image_size)
    for hook in hooks:
        hook.remove()
    return [layer for layer in layers if layer in called]
