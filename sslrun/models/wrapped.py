"""Makes a backbone of a network that was written without sslrun in mind."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from sslrun.errors import UserError
from sslrun.models.backbone import Backbone, no_feature_maps, overrides
from sslrun.models.keyed_dropout import key_random_layers
from sslrun.models.library_maps import network_features_and_map, network_maps


class Wrapped(Backbone):
    def __init__(self, network: nn.Module, feature_dim: int, units: list[nn.Module] | None = None) -> None:
        """Wrap a `network` from images to [n, feature_dim]. Without `units`, its blocks are found by its structure."""
        super().__init__()
        self.network = network
        self.feature_dim = feature_dim
        _separate_activations(network)
        self._units = list(_blocks(network)) if units is None else units
        self._draws = key_random_layers(network, self._units)
        for unit in self._units:
            unit.register_forward_hook(_copy_view)

    def forward(self, images: Tensor, keys: np.ndarray | None = None, *, with_map: bool = False) -> Any:
        """Return the features, or `with_map` the result of `features_and_map`."""
        if self.training and self._draws.layers:
            self._draws.start_pass(keys, images.device)
        if with_map:
            return network_features_and_map(self.network, images, self._units)
        return self.network(images)

    def feature_maps(self, images: Tensor, layers: Sequence[int] | None = None) -> list[Tensor]:
        if type(self).forward is not Wrapped.forward:
            # A subclass's own forward may alter the images, and the network's maps would not show that.
            raise no_feature_maps(self)
        if self.training and self._draws.layers:
            raise UserError("Feature maps are computed without dropout.\nCall the backbone's eval() first.")
        return network_maps(self.network, images, layers)

    def features_and_map(self, images: Tensor, keys: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        if overrides(self, Wrapped):
            return super().features_and_map(images, keys)
        # The pass goes through `__call__`, where an adaptation's anchor listens.
        return self(images, keys, with_map=True)

    def units(self) -> list[nn.Module]:
        return self._units

    def plain(self) -> nn.Module:
        return self.network


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the members of the innermost lists whose members have layers of their own."""
    for child in module.children():
        if _is_stage(child):
            yield from _blocks(child)
        elif _is_list(module) and _has_layers(child) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child


def _is_stage(module: nn.Module) -> bool:
    if _is_list(module):
        return any(_has_layers(child) for child in module.children())
    return any(name in ("blocks", "layers", "stages") and _is_stage(child) for name, child in module.named_children())


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict) or type(module).__name__.endswith("Stage")


def _has_layers(module: nn.Module) -> bool:
    return any(True for child in module.children() for _ in child.parameters())


def _copy_view(unit: nn.Module, inputs: Any, output: Any) -> Any:
    """Copy an output that is a view. FSDP hooks it, and an in-place operation on a view would drop that hook."""
    is_view = unit.training and isinstance(output, Tensor) and output.requires_grad and output._base is not None
    if is_view:
        return output.clone()
    return output


def _separate_activations(network: nn.Module) -> None:
    """Move the activation of timm's BatchNormAct2d to a hook, because synchronisation replaces its `forward`."""
    for layer in network.modules():
        if type(layer).__name__ == "BatchNormAct2d":
            layer.__class__ = nn.BatchNorm2d
            layer.register_forward_hook(_activate)


def _activate(layer: Any, inputs: Any, normalized: Tensor) -> Tensor:
    return layer.act(layer.drop(normalized))
