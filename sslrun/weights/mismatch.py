"""Refuses weights that do not fit a backbone, and guesses which model they would fit."""

import dataclasses
import json
import shlex

import torch
from torch import Tensor

from sslrun.errors import UserError
from sslrun.models.backbone import Backbone
from sslrun.models.config import HEAD_WIDTH, VIT_WIDTHS, ModelConfig, ViTConfig
from sslrun.models.vit import VisionTransformer
from sslrun.weights.architectures import MOCO_V3_HEADS, Keys, architecture
from sslrun.weights.key_maps import MOCO_V3, Found, places
from sslrun.weights.own_vit import has_our_layers
from sslrun.weights.tensor_names import Tensors
from sslrun.weights.weights import Weights

_LISTED = 3
_FOLLOW = "Without `model=` and its keys, the architecture follows from the weights."


def misfits(tensors: Tensors, state: Tensors) -> list[str]:
    """Return a line for each way in which the tensors differ from a backbone's `state`."""
    problems = {
        "missing": [name for name in state if name not in tensors],
        "without a place in the model": [name for name in tensors if name not in state],
        "of another shape": [
            f"{name} is {list(tensors[name].shape)}, not {list(target.shape)}"
            for name, target in state.items()
            if name in tensors and tensors[name].shape != target.shape
        ],
    }
    return [
        f"  {len(names)} {problem}: {'; '.join(names[:_LISTED])}{'; ...' * (len(names) > _LISTED)}"
        for problem, names in problems.items()
        if names
    ]


def require_fit(tensors: Tensors, state: Tensors, weights: Weights, model: ModelConfig, what: str) -> None:
    lines = misfits(tensors, state)
    if lines:
        chosen = f"model={model.name}"
        if hasattr(model, "arch"):
            chosen += f" model.arch={model.arch}"
        raise UserError("\n".join([f"{chosen} does not fit {what}:", *lines, _cure(tensors, weights, model)]))
    for name, tensor in tensors.items():
        if not _usable(tensor, state[name]):
            raise UserError(
                f"{name} in {weights.path} does not hold finite, plain numbers.\n"
                "Use weights that are not quantised, from before any divergence."
            )


def _usable(tensor: Tensor, target: Tensor) -> bool:
    if tensor.is_meta or tensor.is_sparse or (target.is_floating_point() and not tensor.is_floating_point()):
        return False
    return bool((tensor.float().isfinite() | ~target.isfinite()).all())  # A model's own mask may be infinite.


def _cure(tensors: Tensors, weights: Weights, model: ModelConfig) -> str:
    if weights.model is not None:
        defaults = {field.name: field.default for field in dataclasses.fields(weights.model)}
        values = {key: value for key, value in vars(weights.model).items() if value != defaults[key]}
        values.pop("weights", None)
        return f"That run has {_as_typed(values)}.\n{_FOLLOW}"
    if any(name.startswith("block1.block1-0.") for name in tensors):
        return "This is VISSL's RegNet, which sslrun cannot read."
    for found in places(weights.tensors):
        keys = architecture(found)
        if keys is not None and keys["name"] in VIT_WIDTHS:
            return _cure_for_a_vit(keys, found, weights, model)
        if keys is not None and any(getattr(model, key, None) != value for key, value in keys.items()):
            return f"They look like {_as_typed(weights.stated or keys)}.\n{_FOLLOW}"
    if weights.stated and weights.stated["name"] != model.name:
        return _FOLLOW
    return (
        "Choose the model that they were trained as, such as model=timm model.arch=NAME, and its data.size.\n"
        "Also check that the file is whole."
    )


def _cure_for_a_vit(keys: Keys, found: Found, weights: Weights, model: ModelConfig) -> str:
    if not has_our_layers(keys, found.tensors):
        return (
            "They are of a ViT with other layers than sslrun's own have, or some are lost.\n"
            "Choose it among timm's, with model=timm model.arch=NAME."
        )
    if weights.stated:
        return f"They are not what this model, or their config.json, describes.\n{_FOLLOW}"
    hint = {"name": "vit_small"} | {key: keys[key] for key in ("width", "depth", "patch_size")}
    for key in ("registers", "layer_scale"):
        if keys[key] or getattr(model, key, None):
            hint[key] = keys[key]
    for key in ("mlp_width", "swiglu", "qkv_bias", "rope_base"):
        if getattr(model, key, getattr(ViTConfig, key)) not in (getattr(ViTConfig, key), keys.get(key)):
            hint[key] = keys.get(key)
    if keys["heads"] is None:
        return (
            f"They look like {_as_typed(hint)}.\n"
            "Add model.heads, the number of their attention heads, which no tensor tells."
        )
    return f"They look like {_as_typed(hint | {'heads': keys['heads']})}.\n{_FOLLOW}"


def _as_typed(keys: Keys) -> str:
    """Return the keys as a command line has them."""
    words = [f"model={keys['name']}"]
    options = {f"options.{name}": value for name, value in (keys.get("options") or {}).items()}
    for key, value in (keys | options).items():
        if key not in ("name", "options"):
            text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            words.append(shlex.quote(f"model.{key}={text}"))
    return " ".join(words)


def require_heads(backbone: Backbone, found: Found, weights: Weights, what: str) -> None:
    """Refuse a ViT with other attention heads than the weights are known to have. No shape would tell."""
    known = (weights.stated or {}).get("heads")
    if isinstance(weights.model, ViTConfig):
        known = weights.model.head_count
    if found.place == MOCO_V3:
        known = MOCO_V3_HEADS
    attention = dict(backbone.plain().named_modules()).get("blocks.0.attn")
    heads = backbone.heads if isinstance(backbone, VisionTransformer) else getattr(attention, "num_heads", known)
    if known is not None and heads != known:
        raise UserError(
            f"The model has other attention heads than the {known} of {what}.\n"
            f"Use model.heads={known}, or with model=timm, model.options.num_heads={known}."
        )


def doubts(found: Found, weights: Weights, model: ModelConfig) -> list[str]:
    """Return warnings about what a bare file leaves open, and the model may have got wrong."""
    if model.name == "timm" and (weights.stated or {}).get("position_antialias") is False:
        return [
            "timm resizes the positions otherwise than these weights' own library, which changes the features by up to "
            "a tenth. Leave out `model=`, and they are that library's."
        ]
    if not isinstance(model, ViTConfig) or weights.stated or weights.model is not None:
        return []
    warnings = []
    usual = (architecture(found) or {}).get("heads")
    if model.heads is None and usual != model.head_count:
        warnings.append(
            f"The model has one attention head for each {HEAD_WIDTH} channels, and the tensors do not tell whether "
            "the weights had. If not, give model.heads."
        )
    periods = found.tensors.get("rope_embed.periods")
    if periods is not None and model.rope_base is not None:
        ours = model.rope_base ** (torch.arange(periods.numel()) / periods.numel())
        if not torch.allclose(periods.float().flatten(), ours, rtol=0.01):  # Meta stores them in bf16.
            warnings.append(f"The file's rope_embed.periods are not those of model.rope_base={model.rope_base}.")
    return warnings
