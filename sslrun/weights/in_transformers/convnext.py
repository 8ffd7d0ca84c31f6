"""timm's ConvNeXts as transformers' ConvNeXt, ConvNeXt V2 and DINOv3 ConvNeXt."""

from typing import Any

import torch
from torch import Tensor, nn

from sslrun.models.config import LibraryConfig
from sslrun.models.libraries import create_in_timm
from sslrun.weights.architectures import CONVNEXT, CONVNEXT_V2, DINOV3_CONVNEXT, convnext_keys
from sslrun.weights.in_transformers.model import TransformersModel, renamed

_CONVNEXT = {
    r"^stem\.0\.": "embeddings.patch_embeddings.",
    r"^stem\.1\.": "embeddings.layernorm.",
    r"^stages\.": "encoder.stages.",
    r"\.downsample\.": ".downsampling_layer.",
    r"\.blocks\.": ".layers.",
    r"\.conv_dw\.": ".dwconv.",
    r"^head\.norm\.": "layernorm.",
    r"\.norm\.": ".layernorm.",
    r"\.mlp\.fc([12])\.": r".pwconv\1.",
    r"\.mlp\.grn\.": ".grn.",
    r"\.gamma$": ".layer_scale_parameter",
}
_DINOV3 = {
    r"^stem\.": "stages.0.downsample_layers.",
    r"\.downsample\.": ".downsample_layers.",
    r"\.blocks\.": ".layers.",
    r"\.conv_dw\.": ".depthwise_conv.",
    r"^head\.norm\.": "layer_norm.",
    r"\.norm\.": ".layer_norm.",
    r"\.mlp\.fc([12])\.": r".pointwise_conv\1.",
}

_CLASSES = {
    CONVNEXT: ("ConvNextModel", "convnext", _CONVNEXT),
    CONVNEXT_V2: ("ConvNextV2Model", "convnextv2", _CONVNEXT),
    DINOV3_CONVNEXT: ("DINOv3ConvNextModel", "dinov3_convnext", _DINOV3),
}

_WITHOUT_EFFECT_IN_EVALUATION = ("Identity", "Dropout", "DropPath", "KeyedDrop")
_STAGES = 4


def native_convnext(network: Any, model: LibraryConfig) -> TransformersModel | None:
    """Return timm's network in the class that computes the same, or None if it is no plain ConvNeXt."""
    if type(network).__name__ != "ConvNeXt" or len(network.stages) != _STAGES:
        return None
    tensors = dict(network.state_dict())
    arch = CONVNEXT
    if "stages.0.blocks.0.mlp.grn.weight" in tensors:
        arch = CONVNEXT_V2
    elif "dinov3" in model.arch:
        arch = DINOV3_CONVNEXT  # It computes the same, but whoever began with DINOv3 expects that class's outputs.
    depths = [len(stage.blocks) for stage in network.stages]
    widths = [stage.blocks[0].conv_dw.out_channels for stage in network.stages]
    plain = LibraryConfig(**convnext_keys(depths, widths, arch), in_channels=model.in_channels)
    with torch.device("meta"):
        reference, _ = create_in_timm(plain, 0, num_classes=0, conv_mlp=network.stages[0].blocks[0].use_conv_mlp)
    if _layers(network) != _layers(reference) or tensors.keys() != reference.state_dict().keys():
        return None
    class_name, kind, names = _CLASSES[arch]
    config = {"model_type": kind, "depths": depths, "hidden_sizes": widths, "layer_norm_eps": 1e-6}
    tensors = {name: _in_their_shape(name, tensor) for name, tensor in tensors.items()}
    return TransformersModel(class_name, config, renamed(tensors, names), plain)


def _layers(network: nn.Module) -> dict[str, str]:
    """Return each innermost layer's class and arguments."""
    return {
        name: repr(layer)
        for name, layer in network.named_modules()
        if not list(layer.children()) and type(layer).__name__ not in _WITHOUT_EFFECT_IN_EVALUATION
    }


def _in_their_shape(name: str, tensor: Tensor) -> Tensor:
    if ".grn." in name:
        return tensor.reshape(1, 1, 1, -1)
    if ".mlp." in name and tensor.ndim == 4:  # timm's smallest ConvNeXts have convolutions of 1 x 1 here.
        return tensor.flatten(1)
    return tensor
