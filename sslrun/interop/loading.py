"""From `model.weights` to a backbone that holds them. Every tensor must fit, or nothing is loaded."""

import dataclasses
import re
from pathlib import Path

import torch
from torch import Tensor

from sslrun.errors import UserError
from sslrun.interop.files import read_tensors
from sslrun.interop.layouts import HEADS, MOCO_V3, Tensors, find_backbone
from sslrun.interop.positions import fit_positions
from sslrun.interop.published import download, tagged_preprocessing
from sslrun.interop.runs import is_run, read_run
from sslrun.interop.sidecar import read_sidecar
from sslrun.interop.weights import Weights
from sslrun.models.backbone import Backbone
from sslrun.models.build import build_backbone
from sslrun.models.config import PRETRAINED, ModelConfig, ResNetConfig, ViTConfig

FOLLOWING_KEYS = {"stem": "auto", "patch_size": None}
"""With these values, a key follows the weights."""

FILES_OF_A_MODEL_FOLDER = ("model.safetensors", "pytorch_model.bin")
_LISTED = 3


def read_weights(model: ModelConfig, image_size: int | None) -> Weights:
    if model.weights == PRETRAINED:
        return download(model, image_size)
    path = Path(str(model.weights))
    if path.is_dir():
        files = [path / name for name in FILES_OF_A_MODEL_FOLDER if (path / name).is_file()]
        if is_run(path) or not files:
            return read_run(path, key="model.weights")
        path = files[0]
    if path.name.lower() == PRETRAINED and not path.exists():
        raise UserError(f"model.weights={path.name} is no file.\nFor a download, write model.weights={PRETRAINED}.")
    return Weights(read_tensors(path), str(path), preprocessing=read_sidecar(path) or tagged_preprocessing(model))


def backbone_with(weights: Weights, model: ModelConfig, image_size: int) -> tuple[Backbone, str]:
    """Also returns the report, and settles the FOLLOWING_KEYS in `model`."""
    notes = _follow(weights.tensors, model)
    backbone = build_backbone(model, image_size)
    state = backbone.plain().state_dict()
    place, found = find_backbone(weights.tensors, state)
    heads = tuple(f"{head}." for head in (*HEADS, *getattr(backbone, "classifiers", ())))
    left_out = [name for name in found if name not in state and f"{name}.".startswith(heads)]
    tensors = {name: tensor for name, tensor in found.items() if name not in left_out}
    for name in ("pos_embed", "encoder.pos_embedding"):
        if name in tensors and name in state and (note := fit_positions(tensors, name, state[name].shape)):
            notes.append(note)
    # Older files lack this counter, and some hold tables that the model computes.
    tensors = {name: value for name, value in state.items() if name.endswith(".num_batches_tracked")} | tensors
    for name in dict(backbone.plain().named_buffers()).keys() - state.keys():
        tensors.pop(name, None)
    what = f"{weights.kind or place} from {weights.path}"
    _require_fit(tensors, state, weights, model, what)
    if place == MOCO_V3:
        _require_heads_of_moco(backbone, what)
    with torch.no_grad():
        for name, target in state.items():
            target.copy_(tensors[name])
    if left_out:
        notes.insert(0, f"Left out: {', '.join(dict.fromkeys(name.split('.')[0] for name in left_out))}.")
    count = sum(weight.numel() for weight in backbone.parameters())
    return backbone, " ".join([f"Loaded {what}: {len(state)} tensors, {count / 1e6:.1f}M parameters.", *notes])


def _follow(tensors: Tensors, model: ModelConfig) -> list[str]:
    if isinstance(model, ResNetConfig) and model.stem == "auto":
        key, value = "stem", {3: "small", 7: "standard"}.get(_kernel(tensors, r"(?<!\d\.)conv1"))
    elif isinstance(model, ViTConfig) and model.patch_size is None:
        key, value = "patch_size", _kernel(tensors, r"(patch_embed\.proj|patch_embeddings\.projection)")  # type: ignore[assignment]
    else:
        return []
    if not value:
        return []
    setattr(model, key, value)
    return [f"They have model.{key}={value}."]


def _kernel(tensors: Tensors, layer: str) -> int:
    """The side of the convolution's kernel, or 0 if there is none."""
    kernels = (tensor for name, tensor in tensors.items() if re.search(rf"\b{layer}\.weight$", name))
    return next((kernel.shape[-1] for kernel in kernels if kernel.ndim == 4), 0)


def _require_fit(tensors: Tensors, state: Tensors, weights: Weights, model: ModelConfig, what: str) -> None:
    problems = {
        "missing": [name for name in state if name not in tensors],
        "without a place in the model": [name for name in tensors if name not in state],
        "of another shape": [
            f"{name} is {list(tensors[name].shape)}, not {list(target.shape)}"
            for name, target in state.items()
            if name in tensors and tensors[name].shape != target.shape
        ],
    }
    lines = [
        f"  {len(names)} {problem}: {'; '.join(names[:_LISTED])}{'; ...' * (len(names) > _LISTED)}"
        for problem, names in problems.items()
        if names
    ]
    if lines:
        chosen = f"model={model.name}" + (f" model.arch={model.arch}" if hasattr(model, "arch") else "")
        raise UserError("\n".join([f"{chosen} does not fit {what}:", *lines, _cure(tensors, weights)]))
    if spoilt := next((name for name, tensor in tensors.items() if not _usable(tensor, state[name])), None):
        raise UserError(
            f"{spoilt} in {weights.path} does not hold finite, plain numbers.\n"
            "Use weights that are not quantised, from before any divergence."
        )


def _usable(tensor: Tensor, target: Tensor) -> bool:
    if tensor.is_meta or tensor.is_sparse or (target.is_floating_point() and not tensor.is_floating_point()):
        return False
    return bool((tensor.float().isfinite() | ~target.isfinite()).all())  # A model's own mask may be infinite.


def _cure(tensors: Tensors, weights: Weights) -> str:
    if weights.model is not None:
        defaults = {field.name: field.default for field in dataclasses.fields(weights.model)}
        values = {key: value for key, value in vars(weights.model).items() if value != defaults[key]}
        keys = [f"model.{key}={value}" for key, value in values.items() if key not in ("name", "weights")]
        return f"That run has {' '.join([f'model={weights.model.name}', *keys])}."
    if {"cls_token", "patch_embed.proj.weight", "blocks.0.attn.qkv.weight"} <= tensors.keys():
        width, *_, patch = tensors["patch_embed.proj.weight"].shape
        depth = sum(name.endswith("attn.qkv.weight") for name in tensors)
        keys = [f"model.width={width} model.depth={depth} model.patch_size={patch}"]
        keys += [f"model.registers={tensors['reg_token'].shape[-2]}"] if "reg_token" in tensors else []
        keys += ["model.layer_scale=1"] if "blocks.0.ls1.gamma" in tensors else []
        return f"They look like model=vit_small {' '.join(keys)}."
    if any(name.startswith("block1.block1-0.") for name in tensors):
        return "This is VISSL's RegNet, which sslrun cannot read."
    if kernel := _kernel(tensors, r"(?<!\d\.)conv1"):
        stem = "small" if kernel == 3 else "standard"
        return f"Choose the model that they were trained as. If that is a ResNet, it has model.stem={stem}."
    return "Choose the model that they were trained as."


def _require_heads_of_moco(backbone: Backbone, what: str) -> None:
    """No shape tells the number of attention heads, and MoCo v3's ViT-S has twice the usual."""
    attention = dict(backbone.plain().named_modules()).get("blocks.0.attn")
    if attention is not None and getattr(attention, "num_heads", backbone.feature_dim // 64) != 12:
        raise UserError(
            f"The model has other attention heads than the 12 of {what}.\n"
            "Use model=timm model.arch=vit_small_patch16_224 model.options.num_heads=12."
        )
