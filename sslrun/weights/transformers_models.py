"""Restates a network as one of transformers' classes: its config, and its tensors under the names on the hub.

transformers ships no converter into its classes, and timm's lead only into timm. The names are those of the published
files, which every version of transformers reads, whatever it calls its modules.
"""

import dataclasses
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sslrun.models.config import LibraryConfig, ModelConfig, ViTConfig
from sslrun.models.libraries import TimmBackbone
from sslrun.models.registry import MODEL_CONFIGS
from sslrun.models.vit import VisionTransformer
from sslrun.weights.export_vit import ViT, vit_in_timm
from sslrun.weights.load import backbone_with
from sslrun.weights.network import Network
from sslrun.weights.own_vit import timm_as_own_vit
from sslrun.weights.weights import Weights

_POOLED = "pooler_output.flatten(1)"

# Each table is applied from top to bottom.
_ANY_VIT = {
    r"^cls_token$": "embeddings.cls_token",
    r"^mask_token$": "embeddings.mask_token",
    r"^reg_token$": "embeddings.register_tokens",
    r"\.ls([12])\.gamma$": r".layer_scale\1.lambda1",
}
_STORED_POSITIONS = _ANY_VIT | {
    r"^pos_embed$": "embeddings.position_embeddings",
    r"^patch_embed\.proj\.": "embeddings.patch_embeddings.projection.",
    r"^blocks\.": "encoder.layer.",
    r"\.attn\.proj\.": ".attention.output.dense.",
    r"\.attn\.": ".attention.attention.",
    r"^norm\.": "layernorm.",
}
_VIT = _STORED_POSITIONS | {
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
}
_DINOV2_SWIGLU = _STORED_POSITIONS | {r"\.mlp\.fc1\.": ".mlp.weights_in.", r"\.mlp\.fc2\.": ".mlp.weights_out."}
_DINOV3 = _ANY_VIT | {
    r"^patch_embed\.proj\.": "embeddings.patch_embeddings.",
    r"^blocks\.": "layer.",
    r"\.attn\.(q|k|v)(?:uery|ey|alue)\.": r".attention.\1_proj.",
    r"\.attn\.(q|v)_bias$": r".attention.\1_proj.bias",
    r"\.attn\.proj\.": ".attention.o_proj.",
    r"\.mlp\.fc1\.": ".mlp.up_proj.",
    r"\.mlp\.fc2\.": ".mlp.down_proj.",
}
_RESNET = {
    r"^conv1\.": "embedder.embedder.convolution.",
    r"^bn1\.": "embedder.embedder.normalization.",
    **{rf"^layer{stage + 1}\.": f"encoder.stages.{stage}.layers." for stage in range(4)},
    **{rf"\.conv{layer + 1}\.": f".layer.{layer}.convolution." for layer in range(3)},
    **{rf"\.bn{layer + 1}\.": f".layer.{layer}.normalization." for layer in range(3)},
    r"\.downsample\.0\.": ".shortcut.convolution.",
    r"\.downsample\.1\.": ".shortcut.normalization.",
}

_PARTS_OF_A_PLAIN_RESNET = {
    *("ResNet", "Sequential", "BasicBlock", "Bottleneck", "Conv2d", "BatchNorm2d", "ReLU", "MaxPool2d"),
    *("Identity", "DropPath", "SelectAdaptivePool2d", "AdaptiveAvgPool2d", "Flatten"),
}
"""These name the classes in torchvision's and in timm's. Any other makes a variant that transformers lacks."""


class TransformersModel(NamedTuple):
    class_name: str
    config: dict[str, Any]
    """These are the keys of config.json, with `model_type`."""
    tensors: dict[str, Tensor]
    model: ModelConfig
    """These keys build a backbone of sslrun that takes the tensors back."""
    features: str = _POOLED
    """This part of the model's output is the backbone's."""


def in_transformers(network: Network) -> TransformersModel | None:
    """Return the network as a native class, else in the wrapper around timm, or None if neither can hold it."""
    if network.model.name not in MODEL_CONFIGS:  # A user's class may compute anything, whichever it extends.
        return None
    if isinstance(network.backbone, VisionTransformer):
        return _native_vit(ViT(network)) or _wrapped_vit(network)
    plain = network.backbone.plain()
    if _is_plain_resnet(plain):
        return _resnet(plain, network.model)
    if isinstance(network.backbone, TimmBackbone) and not network.backbone.small_stem:
        assert isinstance(network.model, LibraryConfig)
        own = _as_own_vit(network, network.model)
        native = own and _native_vit(ViT(own))
        tensors = dict(plain.state_dict())
        return native or _wrapped(network.model.arch, network.backbone.arguments, tensors, network.model)
    return None


def _as_own_vit(network: Network, model: LibraryConfig) -> Network | None:
    """Return timm's ViT as one of ours, if it computes the same."""
    size = network.preprocessing.size
    keys = timm_as_own_vit(model, size)
    if keys is None or size % keys["patch_size"]:
        return None
    own = ViTConfig(**keys)
    backbone, _ = backbone_with(Weights(dict(network.backbone.plain().state_dict()), model.arch), own, size)
    return dataclasses.replace(network, backbone=backbone.eval(), model=own)


def _wrapped(arch: str, arguments: dict[str, Any], tensors: dict[str, Tensor], model: ModelConfig) -> TransformersModel:
    arguments = {name: value for name, value in arguments.items() if name != "num_classes"}  # The wrapper sets it.
    config = {"model_type": "timm_wrapper", "architecture": arch, "model_args": arguments}
    return TransformersModel("TimmWrapperModel", config, tensors, model)


def _wrapped_vit(network: Network) -> TransformersModel | None:
    vit = vit_in_timm(network)
    if vit.norm_eps is not None:
        return None
    return _wrapped(vit.arch, vit.arguments, vit.tensors, vit.config)


def _native_vit(vit: ViT) -> TransformersModel | None:
    config = vit.config
    if config.rope_base is not None:
        return _dinov3(vit)
    vit.add_key_bias()
    if config.registers or config.swiglu or config.layer_scale is not None:
        return _dinov2(vit)
    vit.fix_positions()
    # AutoModel always builds the pooler. As the identity, it gives the class token like DINOv2's, and not noise.
    vit.tensors |= {"pooler.dense.weight": torch.eye(vit.width), "pooler.dense.bias": torch.zeros(vit.width)}
    keys = {"intermediate_size": vit.mlp_width, "qkv_bias": config.qkv_bias == "all", "pooler_act": "linear"}
    return _any_vit(vit, "ViTModel", "vit", keys, _VIT)


def _dinov2(vit: ViT) -> TransformersModel | None:
    config = vit.config
    # The config states the MLP's width as a whole ratio. SwiGLU takes two thirds of it, rounded up to a multiple of 8.
    ratio_of_width = {ratio * vit.width: ratio for ratio in range(1, 17)}
    if config.swiglu:
        ratio_of_width = {(width * 2 // 3 + 7) // 8 * 8: ratio for width, ratio in ratio_of_width.items()}
    if vit.mlp_width not in ratio_of_width:
        return None
    # Only the class with registers resizes the positions with antialiasing.
    if config.position_antialias != bool(config.registers):
        vit.fix_positions()
    vit.add_layer_scale()
    vit.tensors["mask_token"] = torch.zeros(1, vit.width)
    keys: dict[str, Any] = {
        "mlp_ratio": ratio_of_width[vit.mlp_width],
        "use_swiglu_ffn": config.swiglu,
        "qkv_bias": config.qkv_bias == "all",
    }
    names = _DINOV2_SWIGLU if config.swiglu else _STORED_POSITIONS
    if not config.registers:
        return _any_vit(vit, "Dinov2Model", "dinov2", keys, names)
    keys["num_register_tokens"] = config.registers
    return _any_vit(vit, "Dinov2WithRegistersModel", "dinov2_with_registers", keys, names)


def _dinov3(vit: ViT) -> TransformersModel:
    config = vit.config
    vit.add_layer_scale()
    vit.tensors["mask_token"] = torch.zeros(1, 1, vit.width)
    vit.tensors.setdefault("reg_token", torch.zeros(1, 0, vit.width))
    if config.swiglu:
        vit.tensors = _split(vit.tensors, ".mlp.fc1.", [".mlp.gate_proj.", ".mlp.up_proj."])
    keys = {
        "intermediate_size": vit.mlp_width,
        "use_gated_mlp": config.swiglu,
        "hidden_act": "silu" if config.swiglu else "gelu",
        "query_bias": config.qkv_bias != "none",
        "key_bias": config.qkv_bias == "all",
        "value_bias": config.qkv_bias != "none",
        "num_register_tokens": config.registers,
        "rope_theta": config.rope_base,
        "pos_embed_rescale": config.rope_rescale,
    }
    return _any_vit(vit, "DINOv3ViTModel", "dinov3_vit", keys, _DINOV3)


def _any_vit(vit: ViT, class_name: str, kind: str, keys: dict[str, Any], names: dict[str, str]) -> TransformersModel:
    config = {
        "model_type": kind,
        "hidden_size": vit.width,
        "num_hidden_layers": vit.config.depth,
        "num_attention_heads": vit.config.head_count,
        "layer_norm_eps": vit.config.norm_eps,
        "image_size": vit.image_size,
        "patch_size": vit.patch_size,
        **keys,
    }
    tensors = _split(vit.tensors, ".attn.qkv.", [".attn.query.", ".attn.key.", ".attn.value."])
    features = "pooler_output"
    if vit.config.pooling == "mean":
        features = f"last_hidden_state[:, {1 + vit.config.registers} :].mean(dim=1)"
    return TransformersModel(class_name, config, _renamed(tensors, names), vit.config, features)


def _is_plain_resnet(network: nn.Module) -> bool:
    """Return whether this is a ResNet as He et al. and transformers have it, from whichever library."""
    modules = dict(network.named_modules())
    parts = {type(module).__name__ for module in modules.values()}
    if type(network).__name__ != "ResNet" or not {"MaxPool2d", "AdaptiveAvgPool2d"} <= parts:
        return False
    if not parts <= _PARTS_OF_A_PLAIN_RESNET or not isinstance(modules.get("conv1"), nn.Conv2d):
        return False
    return all(_is_plain_layer(name, module) for name, module in modules.items())


def _is_plain_layer(name: str, layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Conv2d):
        return True
    if name.endswith(".conv3") and layer.out_channels != 4 * layer.in_channels:
        return False
    if ".downsample." in name and layer.kernel_size != (1, 1):
        return False
    return layer.groups == 1 and layer.dilation == (1, 1)


def _resnet(network: nn.Module, model: ModelConfig) -> TransformersModel:
    tensors = dict(network.state_dict())
    last_norm = "bn3" if "layer1.0.bn3.weight" in tensors else "bn2"
    stages = [f"layer{number}" for number in range(1, 5)]
    config = {
        "model_type": "resnet",
        "embedding_size": len(tensors["bn1.weight"]),
        "hidden_sizes": [len(tensors[f"{stage}.0.{last_norm}.weight"]) for stage in stages],
        "depths": [len(list(network.get_submodule(stage).children())) for stage in stages],
        "layer_type": "bottleneck" if last_norm == "bn3" else "basic",
    }
    return TransformersModel("ResNetModel", config, _renamed(tensors, _RESNET), model)


def _split(tensors: dict[str, Tensor], layer: str, parts: list[str]) -> dict[str, Tensor]:
    """Return the tensors with the rows of each whose name contains `layer` shared equally among the `parts`."""
    result = {}
    for name, tensor in tensors.items():
        if layer in name:
            for part, rows in zip(parts, tensor.chunk(len(parts)), strict=True):
                result[name.replace(layer, part)] = rows
        else:
            result[name] = tensor
    return result


def _renamed(tensors: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    result = {}
    for name, tensor in tensors.items():
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        result[name] = tensor
    return result
