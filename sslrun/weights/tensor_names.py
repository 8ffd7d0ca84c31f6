"""Gives other programs' tensors the names that our backbones have, which are those of timm and torchvision.

timm's converters are tried too, for its own models. Those of transformers lead only into its own classes, and importing
it would add seconds to every command.
"""

import re
from collections.abc import Collection

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

_RENAMINGS = {
    # A wrapper around the network: transformers' task models, and lightly's masked ViT.
    r"^(?:vit|dinov2|dinov2_with_registers|resnet|timm_model)\.": "",
    r"^model\.(?=layer\.|stages\.|embeddings\.|norm\.)": "",
    # torchvision's published DenseNets and ViTs.
    r"(denselayer\d+\.(?:norm|conv))\.([12])\.": r"\1\2.",
    r"mlp\.linear_1\.": "mlp.0.",
    r"mlp\.linear_2\.": "mlp.3.",
    # Meta's DINOv2 and DINOv3.
    r"^(?:register|storage)_tokens$": "reg_token",
    r"^blocks\.\d+\.(\d+)\.": r"blocks.\1.",  # Blocks in chunks.
    r"\.mlp\.w12\.": ".mlp.fc1.",
    r"\.mlp\.w1\.": ".mlp.fc1_g.",
    r"\.mlp\.w2\.": ".mlp.fc1_x.",
    r"\.mlp\.w3\.": ".mlp.fc2.",
    # timm's DINOv3.
    r"\.gamma_([12])$": r".ls\1.gamma",
    # transformers' ViTs, as its files and as its classes name them.
    r"^embeddings\.(cls|mask)_token$": r"\1_token",
    r"^embeddings\.register_tokens$": "reg_token",
    r"^embeddings\.position_embeddings$": "pos_embed",
    r"^embeddings\.patch_embeddings\.(?:projection\.)?": "patch_embed.proj.",
    r"^(?:encoder\.layer|layers?)\.(\d+)\.(?=attention|intermediate|output|mlp|norm|layer)": r"blocks.\1.",
    r"\.attention\.(?:attention\.query|q_proj)\.": ".attn.query.",
    r"\.attention\.(?:attention\.key|k_proj)\.": ".attn.key.",
    r"\.attention\.(?:attention\.value|v_proj)\.": ".attn.value.",
    r"\.attention\.(?:output\.dense|o_proj)\.": ".attn.proj.",
    r"\.(?:intermediate\.dense|mlp\.weights_in)\.": ".mlp.fc1.",
    r"\.(?:output\.dense|mlp\.weights_out|mlp\.down_proj)\.": ".mlp.fc2.",
    r"\.mlp\.gate_proj\.": ".mlp.fc1_g.",
    r"\.mlp\.up_proj\.": ".mlp.fc1_x.",
    r"\.layer_scale([12])\.lambda1$": r".ls\1.gamma",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"^layernorm\.": "norm.",
    # transformers' ResNet.
    r"^embedder\.embedder\.convolution\.": "conv1.",
    r"^embedder\.embedder\.normalization\.": "bn1.",
    **{rf"^encoder\.stages\.{stage}\.layers\.": f"layer{stage + 1}." for stage in range(4)},
    **{rf"\.layer\.{layer}\.convolution\.": f".conv{layer + 1}." for layer in range(3)},
    **{rf"\.layer\.{layer}\.normalization\.": f".bn{layer + 1}." for layer in range(3)},
    r"\.shortcut\.convolution\.": ".downsample.0.",
    r"\.shortcut\.normalization\.": ".downsample.1.",
    # transformers' DINOv3 ConvNeXt.
    r"^stages\.0\.downsample_layers\.": "stem.",
    r"^(stages\.\d)\.downsample_layers\.": r"\1.downsample.",
    r"^(stages\.\d)\.layers\.": r"\1.blocks.",
    r"\.depthwise_conv\.": ".conv_dw.",
    r"\.pointwise_conv([12])\.": r".mlp.fc\1.",
    r"\.layer_norm\.": ".norm.",
    r"^layer_norm\.": "head.norm.",
}

_CONVNEXT_RENAMINGS = {
    r"^convnext(?:v2)?\.": "",
    r"^embeddings\.patch_embeddings\.": "stem.0.",
    r"^embeddings\.layernorm\.": "stem.1.",
    r"^encoder\.": "",
    r"\.downsampling_layer\.": ".downsample.",
    r"\.layers\.": ".blocks.",
    r"\.dwconv\.": ".conv_dw.",
    r"\.layernorm\.": ".norm.",
    r"\.pwconv([12])\.": r".mlp.fc\1.",
    r"\.grn\.": ".mlp.grn.",
    r"\.layer_scale_parameter$": ".gamma",
    r"^layernorm\.": "head.norm.",
}
"""transformers' ConvNeXt uses names of its ViTs and its ResNet for other layers, so it has a table of its own."""


def with_our_names(tensors: Tensors, wanted: Collection[str]) -> Tensors:
    """Return the tensors renamed and joined. One that has a `wanted` name is left as it is."""
    if any(name.endswith("encoder.stages.0.layers.0.dwconv.weight") and name not in wanted for name in tensors):
        return _from_convnext(tensors)
    tensors = {_renamed(name, _RENAMINGS, wanted): tensor for name, tensor in _from_sequential(tensors, wanted).items()}
    for name in [name for name in tensors if name not in wanted]:
        if name.endswith(".attn.query.weight"):
            _join_attention(tensors, name.removesuffix("query.weight"))
        elif name.endswith(".attn.qkv.bias_mask"):
            _mask_key_bias(tensors, name.removesuffix("qkv.bias_mask"))
        elif ".mlp.fc1_x." in name:
            _join_gate(tensors, name)
    if "reg_token" in tensors and not tensors["reg_token"].numel():
        del tensors["reg_token"]
    return tensors


def _renamed(name: str, renamings: dict[str, str], wanted: Collection[str] = ()) -> str:
    for pattern, replacement in renamings.items():
        if name in wanted:
            break
        name = re.sub(pattern, replacement, name)
    return name


def _from_convnext(tensors: Tensors) -> Tensors:
    """Rename the tensors of transformers' ConvNeXt. Its response normalisation has vectors with four dimensions."""
    return {
        _renamed(name, _CONVNEXT_RENAMINGS): tensor.flatten() if ".grn." in name else tensor
        for name, tensor in tensors.items()
    }


def _from_sequential(tensors: Tensors, wanted: Collection[str]) -> Tensors:
    """Name the layers of a ResNet whose children were put in an nn.Sequential, as lightly's examples do."""
    stages = sorted(int(name.split(".")[0]) for name in tensors if re.fullmatch(r"\d+\.0\.conv1\.weight", name))
    if len(stages) != 4 or "0.weight" in wanted:
        return tensors
    layers = {"0": "conv1", "1": "bn1"} | {str(index): f"layer{number}" for number, index in enumerate(stages, 1)}
    renamed = {}
    for name, tensor in tensors.items():
        index, dot, rest = name.partition(".")
        renamed[layers.get(index, index) + dot + rest] = tensor
    return renamed


def _join(tensors: Tensors, parts: list[str], whole: str) -> None:
    """Replace the parts with their rows one after the other, unless one is missing or has another shape."""
    if all(part in tensors and tensors[part].ndim and tensors[part].shape == tensors[parts[0]].shape for part in parts):
        pieces = [tensors.pop(part) for part in parts]
        if pieces[0].is_meta:  # There `cat` would import torch's compiler, which takes seconds.
            tensors[whole] = pieces[0].new_empty(len(pieces) * len(pieces[0]), *pieces[0].shape[1:])
        else:
            tensors[whole] = torch.cat(pieces)


def _join_attention(tensors: Tensors, attention: str) -> None:
    """Join the three layers that transformers has for query, key and value."""
    for kind in ("weight", "bias"):
        _join(tensors, [f"{attention}{part}.{kind}" for part in ("query", "key", "value")], f"{attention}qkv.{kind}")
    for theirs, ours in (("query.bias", "q_bias"), ("value.bias", "v_bias")):  # They are left if the keys have none.
        if attention + theirs in tensors:
            tensors[attention + ours] = tensors.pop(attention + theirs)


def _mask_key_bias(tensors: Tensors, attention: str) -> None:
    """Drop the third of DINOv3's bias that belongs to the keys, which its mask sets to zero."""
    del tensors[f"{attention}qkv.bias_mask"]
    bias = tensors.pop(f"{attention}qkv.bias", None)
    if bias is not None:
        tensors[f"{attention}q_bias"], _, tensors[f"{attention}v_bias"] = bias.flatten().tensor_split(3)


def _join_gate(tensors: Tensors, name: str) -> None:
    """Put SwiGLU's gate in front of the layer `name`. Without a gate, that layer is the MLP's first."""
    gate = name.replace(".fc1_x.", ".fc1_g.")
    parts = [gate, name] if gate in tensors else [name]
    _join(tensors, parts, name.replace(".fc1_x.", ".fc1."))
