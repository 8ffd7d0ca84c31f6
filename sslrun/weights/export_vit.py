"""Restates the built-in ViT for other libraries, and names it in the terms of timm."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sslrun.models.config import RGB, ViTConfig
from sslrun.models.positions import resized_positions
from sslrun.settings import editable_copy
from sslrun.weights.network import Network
from sslrun.weights.position_embedding import fit_positions


class ViT:
    """Holds a ViT's keys and tensors. Its methods change both, and keep the features at the export's size."""

    def __init__(self, network: Network) -> None:
        assert isinstance(network.model, ViTConfig)
        self.config = editable_copy(network.model)
        self.tensors = dict(network.backbone.state_dict())
        self.width = self.config.token_width
        self.mlp_width = self.config.mlp_width or 4 * self.width
        self.patch_size = network.backbone.smallest_side
        self._size = network.preprocessing.size

    @property
    def image_size(self) -> int:
        """Return the side of the images for which the positions are stored."""
        if "pos_embed" not in self.tensors:
            return self._size
        return math.isqrt(self.tensors["pos_embed"].shape[1]) * self.patch_size

    def fix_positions(self) -> None:
        """Store the positions for the export's size, for a library that would resize them otherwise, or not at all."""
        side = self._size // self.patch_size
        antialias = self.config.position_antialias
        self.tensors["pos_embed"] = resized_positions(self.tensors["pos_embed"], side, side, antialias)
        self.config.position_grid = None

    def add_layer_scale(self) -> None:
        """Multiply each branch by one, for a library that cannot leave LayerScale out."""
        if self.config.layer_scale is not None:
            return
        self.config.layer_scale = 1.0
        for block in range(self.config.depth):
            self.tensors[f"blocks.{block}.ls1.gamma"] = torch.ones(self.width)
            self.tensors[f"blocks.{block}.ls2.gamma"] = torch.ones(self.width)

    def add_key_bias(self) -> None:
        """Give the keys a bias of zero, for a library in which queries, keys and values all have one, or none has."""
        if self.config.qkv_bias != "query_value":
            return
        self.config.qkv_bias = "all"
        for block in range(self.config.depth):
            query = self.tensors.pop(f"blocks.{block}.attn.q_bias")
            value = self.tensors.pop(f"blocks.{block}.attn.v_bias")
            self.tensors[f"blocks.{block}.attn.qkv.bias"] = torch.cat([query, torch.zeros_like(query), value])


class TimmViT(NamedTuple):
    arch: str
    arguments: dict[str, Any]
    norm_eps: float | None
    """The layer norms need this in place of their own. timm has no plain argument for it."""
    config: ViTConfig
    tensors: dict[str, Tensor]


def vit_in_timm(network: Network) -> TimmViT:
    vit = ViT(network)
    if vit.config.rope_base is not None:
        return _with_rotary_positions(vit)
    return _with_stored_positions(vit)


def _with_stored_positions(vit: ViT) -> TimmViT:
    config = vit.config
    vit.add_key_bias()
    if not config.position_antialias:
        vit.fix_positions()
    arch = f"{config.name}_patch16_224"
    arguments = _shape(vit)
    if config.swiglu:
        # Only this model's name brings the gated MLP, whose ratio counts the gates too.
        arch = "vit_giant_patch14_dinov2"
        arguments["mlp_ratio"] = _ratio(2 * vit.mlp_width, vit.width)
        vit.add_layer_scale()
    elif vit.mlp_width != 4 * vit.width:
        arguments["mlp_ratio"] = _ratio(vit.mlp_width, vit.width)
    if config.layer_scale is not None:
        arguments["init_values"] = config.layer_scale
    if config.qkv_bias == "none":
        arguments["qkv_bias"] = False
    if config.pooling == "mean":
        arguments |= {"global_pool": "avg", "fc_norm": False}
    if config.registers:
        # timm gives a position either to all the leading tokens or to none.
        arguments |= {"reg_tokens": config.registers, "no_embed_class": True}
        fit_positions(vit.tensors, "pos_embed", vit.tensors["pos_embed"][:, 1:].shape)
    return TimmViT(arch, arguments, _unless(config.norm_eps, 1e-6), config, vit.tensors)


def _with_rotary_positions(vit: ViT) -> TimmViT:
    config = vit.config
    vit.add_layer_scale()
    arguments = _shape(vit) | {
        "mlp_ratio": _ratio(vit.mlp_width, vit.width),
        "swiglu_mlp": config.swiglu,
        "qkv_bias": config.qkv_bias != "none",
        "init_values": config.layer_scale,
        "num_reg_tokens": config.registers,
        "rope_temperature": config.rope_base,
        "global_pool": "avg" if config.pooling == "mean" else "token",
    }
    if config.qkv_bias == "all":
        arguments["attn_type"] = "rope"  # The default attention has no bias for the keys.
    tensors = {
        name.replace(".ls1.gamma", ".gamma_1").replace(".ls2.gamma", ".gamma_2"): tensor
        for name, tensor in vit.tensors.items()
    }
    return TimmViT("vit_small_patch16_dinov3", arguments, _unless(config.norm_eps, 1e-5), config, tensors)


def _shape(vit: ViT) -> dict[str, Any]:
    return {
        "num_classes": 0,
        "img_size": vit.image_size,
        "dynamic_img_size": True,
        "patch_size": vit.patch_size,
        "depth": vit.config.depth,
        "embed_dim": vit.width,
        "num_heads": vit.config.head_count,
    } | timm_channels(vit.config.in_channels)


def timm_channels(count: int) -> dict[str, int]:
    """Return the argument with which timm builds a model for this many channels, unless they are the usual three."""
    return {} if count == RGB else {"in_chans": count}


def _ratio(hidden: int, width: int) -> float:
    """Return a ratio from which timm gets `hidden` back, although it rounds the product down."""
    if int(hidden / width * width) == hidden:
        return hidden / width
    return (hidden + 0.5) / width


def _unless(value: float, default: float) -> float | None:
    return None if value == default else value
