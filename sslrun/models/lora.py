"""Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", 2021: a weight W acts as W + scale * B A."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.runtime import comm

_A = "lora_a"
_B = "lora_b"


class LoRA(nn.Module):
    """A layer with an adapter. It keeps its own tensors under their names, so the network stays the same network."""

    lora_a: nn.Parameter
    """A is [rank, inputs], and for a convolution [rank, inputs, height, width]."""
    lora_b: nn.Parameter
    """B is [outputs, rank]."""
    lora_scale: float


class _LoRALinear(LoRA, nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        change = F.linear(F.linear(inputs, self.lora_a), self.lora_b)
        return F.linear(inputs, self.weight, self.bias).add(change, alpha=self.lora_scale)


class _LoRAConv2d(LoRA, nn.Conv2d):
    def forward(self, inputs: Tensor) -> Tensor:
        narrow = F.conv2d(inputs, self.lora_a, None, self.stride, self.padding, self.dilation)
        change = F.conv2d(narrow, self.lora_b[:, :, None, None])
        return nn.Conv2d.forward(self, inputs).add(change, alpha=self.lora_scale)


_WITH_ADAPTER: dict[type, type] = {nn.Linear: _LoRALinear, nn.Conv2d: _LoRAConv2d}


def takes_adapter(layer: nn.Module) -> bool:
    """Return whether the layer is a plain linear layer or convolution. A subclass may compute anything."""
    if type(layer) is nn.Conv2d:
        return layer.groups == 1 and layer.padding_mode == "zeros"
    return type(layer) is nn.Linear


def add_adapter(layer: Any, rank: int, scale: float) -> None:
    """Give a layer its adapter. B starts at zero, so the layer computes what it did."""
    weight = layer.weight
    layer.__class__ = _WITH_ADAPTER[type(layer)]
    layer.lora_scale = scale
    a = weight.new_empty(rank, *weight.shape[1:])
    layer.lora_a = nn.Parameter(nn.init.kaiming_uniform_(a, a=math.sqrt(5)))
    layer.lora_b = nn.Parameter(weight.new_zeros(len(weight), rank))


def remove_adapters(root: nn.Module) -> None:
    """Make the layers plain again. Their weights stay as they are, which is right until the adapters have trained."""
    plain = {adapted: kind for kind, adapted in _WITH_ADAPTER.items()}
    for layer in root.modules():
        if isinstance(layer, LoRA):
            del layer.lora_a, layer.lora_b, layer.lora_scale
            layer.__class__ = plain[type(layer)]


def merged_weight(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Return W + scale * B A. `weight` and `b` may be the same few rows of the whole matrices."""
    return weight + scale * (b @ a.flatten(1)).view(weight.shape)


def merged_tensors(tensors: Mapping[str, Tensor], scale: float) -> dict[str, Tensor]:
    """Return the state dict of the plain network that computes what this one does."""
    plain = {name: tensor for name, tensor in tensors.items() if not name.endswith((f".{_A}", f".{_B}"))}
    for name in tensors:
        if name.endswith(f".{_A}"):
            layer = name.removesuffix(_A)
            plain[f"{layer}weight"] = merged_weight(plain[f"{layer}weight"], tensors[name], tensors[layer + _B], scale)
    return plain


def acting_parameters(root: nn.Module) -> list[Tensor]:
    """Return the parameters of the plain network that computes what `root` does, in its order.

    Of parameters that FSDP has split by rows, the result has the same rows. All ranks call this together.
    """
    layers: list[Any] = [layer for layer in root.modules() if isinstance(layer, LoRA)]
    if not layers:
        return list(root.parameters())
    if type(layers[0].weight) is nn.Parameter:
        acting = [merged_weight(layer.weight, layer.lora_a, layer.lora_b, layer.lora_scale) for layer in layers]
    else:
        acting = _merged_shards(layers)
    merged = {id(layer.weight): weight for layer, weight in zip(layers, acting, strict=True)}
    adapters = {id(weight) for layer in layers for weight in (layer.lora_a, layer.lora_b)}
    return [merged.get(id(weight), weight) for weight in root.parameters() if id(weight) not in adapters]


def _merged_shards(layers: list[Any]) -> list[Tensor]:
    """Return the merged weights of layers whose tensors FSDP has split. Each row of one needs the whole of its A."""
    merged = []
    for layer, a in zip(layers, _gathered([layer.lora_a for layer in layers]), strict=True):
        weight: Any = torch.empty_like(layer.weight)
        weight.to_local().copy_(merged_weight(layer.weight.to_local(), a, layer.lora_b.to_local(), layer.lora_scale))
        merged.append(weight)
    return merged


def _gathered(matrices: list[Any]) -> list[Tensor]:
    """Return all rows of split matrices that have equally many, with one collective."""
    mesh = matrices[0].device_mesh
    group = mesh.get_group("shard")
    count = len(matrices[0])
    rows = torch.cat([matrix.to_local().flatten(1) for matrix in matrices], dim=1)
    padded = F.pad(rows, (0, 0, 0, math.ceil(count / group.size()) - len(rows)))
    # With offload the rows lie on the host, and only the device can gather them.
    whole = comm.stack(padded.to(mesh.device_type), group).flatten(0, 1)[:count].to(rows.device)
    return list(whole.split([math.prod(matrix.shape[1:]) for matrix in matrices], dim=1))
