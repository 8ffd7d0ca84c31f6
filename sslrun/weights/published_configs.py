"""Translates the config.json of transformers and timm into the keys of `model`, without importing transformers."""

from typing import Any

from sslrun.errors import UserError
from sslrun.models.config import RGB
from sslrun.weights.architectures import (
    CONVNEXT,
    CONVNEXT_V2,
    DINOV3_CONVNEXT,
    Keys,
    channel_keys,
    convnext_keys,
    resnet_keys,
    vit_name,
)

_SET_BY_SSLRUN = ("num_classes", "img_size", "in_chans")


class Unsupported(UserError):
    """The config describes a network that sslrun cannot build. The message is the end of a sentence."""


def model_keys(config: dict[str, Any]) -> Keys:
    """Return the keys of `model`. A key that the config leaves out has the default of its class in transformers."""
    kind = config.get("model_type", "timm_wrapper" if "architecture" in config else None)
    if kind not in _TRANSLATIONS:
        known = ", ".join(name for name in _TRANSLATIONS if name != "timm_wrapper")
        raise Unsupported(f"its model_type is {kind!r}, and sslrun reads timm's models and transformers' {known}")
    return _TRANSLATIONS[kind](config) | channel_keys(_channel_count(config, kind))


def _channel_count(config: dict[str, Any], kind: str) -> int:
    if kind != "timm_wrapper":
        return int(config.get("num_channels", RGB))
    input_size = config.get("pretrained_cfg", config).get("input_size")
    usual = input_size[0] if isinstance(input_size, list) and len(input_size) == 3 else RGB
    arguments: dict[str, Any] = config.get("model_args") or {}
    count: Any = arguments.get("in_chans", usual)
    return int(count)


def _require(config: dict[str, Any], **values: Any) -> None:
    for key, value in values.items():
        if config.get(key, value) != value:
            raise Unsupported(f"it has {key}={config[key]!r}, and sslrun builds only {value!r}")


def square_side(value: Any, key: str) -> int:
    sides = value if isinstance(value, list) else [value]
    if len(set(sides)) != 1:
        raise Unsupported(f"its {key} {value} is not square")
    return int(sides[0])


def _any_vit(config: dict[str, Any], width: int, heads: int, patch_size: int, norm_eps: float) -> Keys:
    """Return the keys that all ViTs state alike. The arguments are the defaults that differ among them."""
    width = config.get("hidden_size", width)
    patch_size = square_side(config.get("patch_size", patch_size), "patch_size")
    return {
        "name": vit_name(width),
        "width": width,
        "depth": config.get("num_hidden_layers", 12),
        "heads": config.get("num_attention_heads", heads),
        "patch_size": patch_size,
        "registers": 0,
        "layer_scale": None,
        "sincos": False,
        "swiglu": False,
        "qkv_bias": "all" if config.get("qkv_bias", True) else "none",
        "norm_eps": config.get("layer_norm_eps", norm_eps),
        "position_grid": square_side(config.get("image_size", 224), "image_size") // patch_size,
        "position_antialias": False,
    }


def _vit(config: dict[str, Any]) -> Keys:
    _require(config, hidden_act="gelu")
    keys = _any_vit(config, width=768, heads=12, patch_size=16, norm_eps=1e-12)
    return keys | {"mlp_width": config.get("intermediate_size", 3072), "sincos": config["model_type"] == "vit_mae"}


def _dinov2(config: dict[str, Any]) -> Keys:
    with_registers = config["model_type"] == "dinov2_with_registers"
    keys = _any_vit(config, width=768, heads=12, patch_size=16 if with_registers else 14, norm_eps=1e-6)
    keys["layer_scale"] = 1.0
    keys["mlp_width"] = int(keys["width"] * config.get("mlp_ratio", 4))
    if config.get("use_swiglu_ffn"):
        # Two thirds keep the number of parameters, and are rounded up to a multiple of 8.
        keys |= {"swiglu": True, "mlp_width": -(-int(keys["mlp_width"] * 2 / 3) // 8) * 8}
    else:
        _require(config, hidden_act="gelu")
    if with_registers:
        keys |= {"registers": config.get("num_register_tokens", 4), "position_antialias": True}
    return keys


def _dinov3(config: dict[str, Any]) -> Keys:
    gated = bool(config.get("use_gated_mlp"))
    if config.get("hidden_act", "gelu") != ("silu" if gated else "gelu"):
        raise Unsupported("its MLP has neither GELU alone nor SiLU with a gate")
    _require(config, proj_bias=True, mlp_bias=True)
    biases = (config.get("query_bias", True), config.get("key_bias", False), config.get("value_bias", True))
    known_biases = {(True, True, True): "all", (True, False, True): "query_value", (False, False, False): "none"}
    if biases not in known_biases:
        raise Unsupported("its query_bias, key_bias and value_bias are in an unknown combination")
    return _any_vit(config, width=384, heads=6, patch_size=16, norm_eps=1e-5) | {
        "registers": config.get("num_register_tokens", 0),
        "layer_scale": 1.0,
        "mlp_width": config.get("intermediate_size", 1536),
        "swiglu": gated,
        "qkv_bias": known_biases[biases],
        "position_grid": None,
        "rope_base": config.get("rope_theta", 100.0),
        "rope_rescale": config.get("pos_embed_rescale", 2.0),
    }


def _dinov3_convnext(config: dict[str, Any]) -> Keys:
    _require(config, hidden_act="gelu", layer_norm_eps=1e-6)
    return _any_convnext(config, DINOV3_CONVNEXT)


def _convnext(config: dict[str, Any]) -> Keys:
    _require(config, hidden_act="gelu", patch_size=4)
    # It is that of the last norm alone. The published files have transformers' 1e-12 in place of their authors' 1e-6.
    if config.get("layer_norm_eps", 1e-12) != 1e-12:
        _require(config, layer_norm_eps=1e-6)
    return _any_convnext(config, CONVNEXT_V2 if config["model_type"] == "convnextv2" else CONVNEXT)


def _any_convnext(config: dict[str, Any], arch: str) -> Keys:
    depths = config.get("depths") or [3, 3, 9, 3]
    widths = config.get("hidden_sizes") or [96, 192, 384, 768]
    if not len(depths) == len(widths) == 4:
        raise Unsupported("it has not four stages")
    return convnext_keys(depths, widths, arch)


def _resnet(config: dict[str, Any]) -> Keys:
    _require(
        config, hidden_act="relu", embedding_size=64, downsample_in_first_stage=False, downsample_in_bottleneck=False
    )
    bottleneck = config.get("layer_type", "bottleneck") == "bottleneck"
    depths = list(config.get("depths", [3, 4, 6, 3]))
    widths = list(config.get("hidden_sizes", [256, 512, 1024, 2048]))
    if not len(depths) == len(widths) == 4:
        raise Unsupported("it has not four stages")
    return resnet_keys(depths, widths, bottleneck, stem="standard")


def _timm(config: dict[str, Any]) -> Keys:
    from sslrun.models.libraries import import_timm

    timm = import_timm("A model of timm")
    arch = config["architecture"]
    if not timm.is_model(arch):
        raise Unsupported(f"timm {timm.__version__} has no {arch!r}, which a later version may have")
    tagged = f"{arch}.{config.get('pretrained_cfg', config).get('tag')}"
    if tagged in timm.list_pretrained(f"{arch}.*"):
        arch = tagged
    options = dict(config.get("model_args") or {})
    if config.get("global_pool"):
        options.setdefault("global_pool", config["global_pool"])
    options = {name: value for name, value in options.items() if name not in _SET_BY_SSLRUN}
    return {"name": "timm", "arch": arch, "stem": "standard", "options": options or None}


_TRANSLATIONS = {
    "dinov2": _dinov2,
    "dinov2_with_registers": _dinov2,
    "dinov3_vit": _dinov3,
    "dinov3_convnext": _dinov3_convnext,
    "vit": _vit,
    "vit_mae": _vit,
    "resnet": _resnet,
    "convnext": _convnext,
    "convnextv2": _convnext,
    "timm_wrapper": _timm,
}
