"""Our ViTs as transformers' ViT, DINOv2 and DINOv3."""

from typing import Any

import torch
from torch import Tensor

from sslrun.weights.export_vit import ViT
from sslrun.weights.in_transformers.model import TransformersModel, renamed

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


def native_vit(vit: ViT) -> TransformersModel | None:
    """Return the ViT in the class that computes the same, or None if no config can state it."""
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
    return TransformersModel(class_name, config, renamed(tensors, names), vit.config, features)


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
