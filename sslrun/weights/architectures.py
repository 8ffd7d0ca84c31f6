"""Tells from the names and shapes of a bare file's tensors which network they belong to."""

import math
import re
from collections.abc import Sequence
from typing import Any

from sslrun.models.config import RGB, VIT_WIDTHS
from sslrun.weights.key_maps import MOCO_V3, SOLO_LEARN, Found, stem_of
from sslrun.weights.tensor_names import Tensors

Keys = dict[str, Any]
"""Keys of the `model` section, `name` among them."""

PUBLISHED_HEADS = {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16, 1408: 16, 1536: 24, 1664: 16}
"""The attention heads of ViT-Ti, -S, -B, -L, -H, -g, DINOv2's -g and -G, by width. No shape tells them."""

_DINOV3_HEADS = {384: 6, 768: 12, 1024: 16, 1280: 20, 4096: 32}
MOCO_V3_HEADS = 12

# In timm, these build a ConvNeXt of any depths and widths. A tag changes no layer.
CONVNEXT = "convnext_tiny"
CONVNEXT_V2 = "convnextv2_tiny"
DINOV3_CONVNEXT = "convnext_tiny.dinov3_lvd1689m"

_FIRST_KERNELS = (
    "patch_embed.proj.weight",
    "conv1.weight",
    "stem.0.weight",  # timm's ConvNeXt
    "downsample_layers.0.0.weight",  # Meta's ConvNeXt
    "layers.0.conv.weight",
)

_TORCHVISION_RESNETS: dict[tuple[bool, tuple[int, ...]], str] = {
    (False, (2, 2, 2, 2)): "resnet18",
    (False, (3, 4, 6, 3)): "resnet34",
    (True, (3, 4, 6, 3)): "resnet50",
    (True, (3, 4, 23, 3)): "resnet101",
    (True, (3, 8, 36, 3)): "resnet152",
}


def architecture(found: Found) -> Keys | None:
    """Return the keys of the ViT, ResNet, ConvNeXt or convnet that the tensors look like. Unknown `heads` are None."""
    for recognise in (_vit, _resnet, _convnext, _convnet):
        try:
            return recognise(found) | channel_keys(_channel_count(found.tensors))
        except (LookupError, ValueError, ZeroDivisionError):  # A tensor of that network is missing, or misshapen.
            continue
    return None


def channel_keys(count: int) -> Keys:
    """Return the key that says how many channels a network takes, unless they are the usual three."""
    return {} if count == RGB else {"in_channels": count}


def _channel_count(tensors: Tensors) -> int:
    return next((tensors[name].shape[1] for name in _FIRST_KERNELS if name in tensors), RGB)


def vit_name(width: int) -> str:
    return min(VIT_WIDTHS, key=lambda name: abs(VIT_WIDTHS[name] - width))


def _count(tensors: Tensors, pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in tensors)


def _vit(found: Found) -> Keys:
    tensors = found.tensors
    width = tensors["cls_token"].shape[-1]
    _, mlp_width = tensors["blocks.0.mlp.fc2.weight"].shape
    keys: Keys = {
        "name": vit_name(width),
        "width": width,
        "depth": _count(tensors, r"blocks\.\d+\.attn\.qkv\.weight"),
        "patch_size": tensors["patch_embed.proj.weight"].shape[3],
        "registers": tensors["reg_token"].shape[-2] if "reg_token" in tensors else 0,
        "layer_scale": 1.0 if "blocks.0.ls1.gamma" in tensors else None,
        "mlp_width": mlp_width,
        "swiglu": tensors["blocks.0.mlp.fc1.weight"].shape[0] == 2 * mlp_width,
        "qkv_bias": "none",
    }
    if "blocks.0.attn.qkv.bias" in tensors:
        keys["qkv_bias"] = "all"
    if "blocks.0.attn.q_bias" in tensors:
        keys["qkv_bias"] = "query_value"
    if "pos_embed" not in tensors:
        return keys | _dinov3(found, width)
    keys["position_grid"] = math.isqrt(tensors["pos_embed"].shape[1])
    keys["heads"] = MOCO_V3_HEADS if found.place == MOCO_V3 else PUBLISHED_HEADS.get(width)
    from_transformers = any("embeddings.position_embeddings" in name for name in found.as_saved)
    is_dinov2 = bool(keys["layer_scale"]) and (from_transformers or "mask_token" in tensors)
    if is_dinov2:
        keys |= {"sincos": False, "position_antialias": keys["registers"] > 0}
    elif from_transformers:
        keys |= {"norm_eps": 1e-12, "position_antialias": False}
    return keys


def _dinov3(found: Found, width: int) -> Keys:
    """Return the keys that set DINOv3 apart, the only known ViT with registers and no position embedding."""
    heads = _DINOV3_HEADS.get(width)
    if "rope_embed.periods" in found.tensors:
        heads = width // (4 * found.tensors["rope_embed.periods"].numel())
    elif "reg_token" not in found.tensors:
        raise LookupError("reg_token")
    return {"heads": heads, "sincos": False, "norm_eps": 1e-5, "rope_base": 100.0, "rope_rescale": 2.0}


def _resnet(found: Found) -> Keys:
    tensors = found.tensors
    bottleneck = "layer1.0.conv3.weight" in tensors
    last = "conv3" if bottleneck else "conv2"
    depths = [_count(tensors, rf"layer{stage}\.\d+\.conv1\.weight") for stage in range(1, 5)]
    widths = [tensors[f"layer{stage}.0.{last}.weight"].shape[0] for stage in range(1, 5)]
    stem = stem_of(tensors)
    if stem is None:
        raise LookupError("conv1.weight")
    if stem == "small" and found.place == SOLO_LEARN:
        stem = "small_padded"
    inner_width, group_width = tensors["layer1.0.conv2.weight"].shape[:2]
    if bottleneck and 4 * inner_width != widths[0]:  # A ResNeXt or a wide ResNet.
        options = {"layers": depths, "cardinality": inner_width // group_width, "base_width": group_width}
        return {"name": "timm", "arch": "resnet50", "stem": stem, "options": options}
    return resnet_keys(depths, widths, bottleneck, stem)


def resnet_keys(depths: Sequence[int], widths: Sequence[int], bottleneck: bool, stem: str) -> Keys:
    """Return the keys of a ResNet whose four stages have these numbers of blocks and of output channels."""
    channels = [width // (4 if bottleneck else 1) for width in widths]
    name = _TORCHVISION_RESNETS.get((bottleneck, tuple(depths)))
    if name is None or channels != [64, 128, 256, 512]:
        options = {"layers": list(depths), "channels": channels}
        return {"name": "timm", "arch": "resnet50" if bottleneck else "resnet18", "stem": stem, "options": options}
    if name in ("resnet18", "resnet50"):
        return {"name": name, "stem": stem}
    return {"name": "torchvision", "arch": name, "stem": stem, "options": None}


def _convnext(found: Found) -> Keys:
    tensors = found.tensors
    block = r"(?:blocks\.)?\d+\.(?:conv_dw|dwconv)\.weight"  # The names of timm, or those of Meta.
    kernels = [[name for name in tensors if re.fullmatch(rf"stages\.{stage}\.{block}", name)] for stage in range(4)]
    widths = [tensors[names[0]].shape[0] for names in kernels]
    arch = CONVNEXT_V2 if any(".grn." in name for name in tensors) else CONVNEXT
    return convnext_keys([len(names) for names in kernels], widths, arch)


def convnext_keys(depths: Sequence[int], widths: Sequence[int], arch: str) -> Keys:
    options = {"depths": list(depths), "dims": list(widths)}
    return {"name": "timm", "arch": arch, "stem": "standard", "options": options}


def _convnet(found: Found) -> Keys:
    return {"name": "convnet", "width": found.tensors["layers.0.conv.weight"].shape[0]}
