"""Finds out whether another library's ViT is exactly one of ours, as the methods that mask patches need it to be."""

import dataclasses
from typing import Any

import torch
from torch import nn

from sslrun.errors import UserError
from sslrun.models.config import LibraryConfig, ViTConfig
from sslrun.models.vit import VisionTransformer
from sslrun.weights.architectures import Keys, architecture
from sslrun.weights.key_maps import HEADS, places
from sslrun.weights.tensor_names import Tensors

_DINOV3_ROTATION = {"normalize_coords": "separate", "grid_offset": 0, "grid_indexing": "ij", "rotate_half": True}


def has_our_layers(keys: Keys, tensors: Tensors) -> bool:
    """Return whether our ViT with these keys has the very layers that the tensors have."""
    config = dataclasses.replace(ViTConfig(**keys), heads=1)  # They may be unknown, and change no shape.
    try:
        with torch.device("meta"):
            ours = VisionTransformer(config, keys["patch_size"]).state_dict()
    except UserError:
        return False
    names = {name for name in tensors if name.partition(".")[0] not in HEADS}
    if names != ours.keys():
        return False
    positions = tensors.get("pos_embed")
    if positions is not None and positions.shape[1] - keys["position_grid"] ** 2 > 1:  # The registers have some too.
        return False
    return all(tensors[name].shape == ours[name].shape for name in names - {"pos_embed"})


def timm_as_own_vit(config: LibraryConfig, size: int | None = None) -> Keys | None:
    """Return the keys with which our ViT computes what timm's model does, or None if there are none.

    The positions are those for images of `size`, by default for the model's own.
    """
    from sslrun.models.libraries import create_in_timm, timm_defaults

    defaults = timm_defaults(config)
    size = size or (defaults.input_size[-1] if defaults else 224)
    with torch.device("meta"):
        network, _ = create_in_timm(dataclasses.replace(config, drop_path=None), size, num_classes=0)
    if type(network).__name__ not in ("VisionTransformer", "Eva") or not _computes_as_ours(network):
        return None
    *_, found = places(network.state_dict())
    keys = architecture(found)
    if keys is None or not has_our_layers(keys, found.tensors):
        return None
    keys |= {"heads": network.blocks[0].attn.num_heads, "norm_eps": network.norm.eps, "sincos": False}
    keys["pooling"] = "mean" if network.global_pool == "avg" else "class"
    if "rope_base" in keys:
        keys["rope_base"] = network.rope.temperature
    return keys


def _computes_as_ours(network: Any) -> bool:
    """Check what the names and shapes of the tensors do not show."""
    if network.global_pool not in ("token", "avg") or getattr(network, "pool_include_prefix", False):
        return False
    rope = getattr(network, "rope", None)
    if (rope is None) == (network.pos_embed is None):
        return False
    if rope is not None:
        is_dinov3 = type(rope).__name__ == "RotaryEmbeddingDinoV3" and rope.min_period is None
        if not (is_dinov3 and all(getattr(rope, name) == value for name, value in _DINOV3_ROTATION.items())):
            return False
    return isinstance(network.norm, nn.LayerNorm) and all(map(_is_plain_block, network.blocks))


def _is_plain_block(block: Any) -> bool:
    if type(block).__name__ not in ("Block", "EvaBlock"):
        return False
    activations = {"Mlp": "GELU", "GluMlp": "SiLU", "SwiGLU": "SiLU"}
    if activations.get(type(block.mlp).__name__) != type(block.mlp.act).__name__:
        return False
    if getattr(block.mlp, "gate_last", False) or getattr(block.mlp.act, "approximate", "none") != "none":
        return False
    return type(block.attn).__name__ in ("Attention", "EvaAttention") and isinstance(block.norm1, nn.LayerNorm)
