"""From `model.weights` to a backbone that holds them. Every tensor must fit, or nothing is loaded."""

import contextlib
import io
import os
import sys
from pathlib import Path

import torch

from sslrun.models.backbone import Backbone
from sslrun.models.build import build_backbone
from sslrun.models.config import HUB_PREFIX, PRETRAINED, LibraryConfig, ModelConfig, ResNetConfig, ViTConfig
from sslrun.models.vit import VisionTransformer
from sslrun.settings import frozen_copy
from sslrun.weights.channels import fit_channels, require_channels
from sslrun.weights.description import describe_folder, describe_without_tensors, no_weights_file
from sslrun.weights.download import download, tagged_preprocessing
from sslrun.weights.from_run import is_run, read_run
from sslrun.weights.hub import open_repository
from sslrun.weights.key_maps import HEADS, Found, find_backbone, patch_size_of, stem_of
from sslrun.weights.mismatch import doubts, misfits, require_fit, require_heads
from sslrun.weights.model_folder import ModelFolder, read_file_or_shards, weights_file
from sslrun.weights.position_embedding import fit_positions
from sslrun.weights.sidecar import export_warnings
from sslrun.weights.tensor_names import Tensors
from sslrun.weights.weights import Weights

_MASK_TOKENS = ("mask_token", "masked_embed", "patch_masking.masked_embed")
"""These are the token's names in the files of DINOv2, iBOT and VISSL."""

FOLLOWING_KEYS = {"stem": "auto", "patch_size": None}
"""With these values, a key follows the tensors, also in a config that `config.from_weights` has not completed."""


def read_weights(model: ModelConfig, image_size: int | None) -> Weights:
    source = str(model.weights)
    if source == PRETRAINED:
        return download(model, image_size)
    folder: ModelFolder
    if source.startswith(HUB_PREFIX):
        folder = open_repository(source)
        description = describe_folder(folder, str(folder))
        file = weights_file(folder)
    elif os.path.isdir(source):
        folder = Path(source)
        if is_run(folder):
            return read_run(folder, key="model.weights")
        description = describe_without_tensors(folder)
        description.warnings += export_warnings(folder, image_size)
        file = weights_file(folder)
    else:
        file = Path(source)
        folder = file.parent
        description = describe_without_tensors(file)
        description.warnings += export_warnings(file, image_size)
    if file is None:
        raise no_weights_file(folder)
    return Weights(
        read_file_or_shards(file, folder),
        description.weights,
        preprocessing=description.preprocessing or tagged_preprocessing(model),
        warnings=description.warnings,
        stated=description.model,
    )


def backbone_with(weights: Weights, model: ModelConfig, image_size: int) -> tuple[Backbone, str]:
    """Return the backbone, and a report of what was loaded. Any doubt about it joins the warnings of the `weights`."""
    as_given = model
    model = following_weights(model, weights.tensors)
    settled = [key for key in FOLLOWING_KEYS if getattr(model, key, None) != getattr(as_given, key, None)]
    backbone = build_backbone(model, image_size)
    state = backbone.plain().state_dict()
    found = find_backbone(weights.tensors, state)

    def fitted(tensors: Tensors) -> tuple[Tensors, list[str]]:
        tensors, notes = _fitted(tensors, backbone)
        return tensors, notes + fit_channels(tensors, backbone, weights, model, image_size)

    tensors, notes = fitted(found.tensors)
    if misfits(tensors, state) and isinstance(model, LibraryConfig) and model.name == "timm":
        converted, converted_notes = fitted(_converted_by_timm(found, model, backbone))
        if not misfits(converted, state):
            tensors, notes = converted, converted_notes
    what = f"{weights.kind or found.place} from {weights.path}"
    require_channels(tensors, state, model, what)
    require_fit(tensors, state, weights, model, what)
    require_heads(backbone, found, weights, what)
    weights.warnings += doubts(found, weights, model)
    with torch.no_grad():
        for name, target in state.items():
            target.copy_(tensors[name])
    _keep_mask_token(found.tensors, backbone)
    notes += [f"They have model.{key}={getattr(model, key)}." for key in settled]
    if isinstance(model, ViTConfig) and model.position_grid and model.rope_base is None:
        side = image_size // backbone.smallest_side
        if side != model.position_grid:
            grid = model.position_grid
            notes.append(f"The positions are resized from {grid} x {grid} to {side} x {side} patches in each pass.")
    count = sum(weight.numel() for weight in backbone.parameters())
    return backbone, " ".join([f"Loaded {what}: {len(state)} tensors, {count / 1e6:.1f}M parameters.", *notes])


def _keep_mask_token(found: Tensors, backbone: Backbone) -> None:
    """Leave a ViT the token that stood in for its masked patches. MAE's token belongs to its decoder instead."""
    token = next((found[name] for name in _MASK_TOKENS if name in found), None)
    if token is None or "decoder_embed.weight" in found:
        return
    if isinstance(backbone, VisionTransformer) and token.numel() == backbone.feature_dim:
        backbone.loaded_mask_token = token.flatten().clone()


def _fitted(found: Tensors, backbone: Backbone) -> tuple[Tensors, list[str]]:
    """Return the tensors without those of heads, and in the backbone's conventions, with notes for the report."""
    state = backbone.plain().state_dict()
    heads = tuple(f"{head}." for head in (*HEADS, *getattr(backbone, "classifiers", ())))
    left_out = [name for name in found if name not in state and f"{name}.".startswith(heads)]
    tensors = {name: tensor for name, tensor in found.items() if name not in left_out}
    notes = []
    if left_out:
        notes.append(f"Left out: {', '.join(dict.fromkeys(name.split('.')[0] for name in left_out))}.")
    for name in ("pos_embed", "encoder.pos_embedding"):
        if name in tensors and name in state:
            note = fit_positions(tensors, name, state[name].shape)
            if note:
                notes.append(note)
    # Older files lack this counter, and some hold tables that the model computes.
    tensors = {name: value for name, value in state.items() if name.endswith(".num_batches_tracked")} | tensors
    for name in dict(backbone.plain().named_buffers()).keys() - state.keys():
        tensors.pop(name, None)
    for name in _biases_without_place(tensors, state):
        if not tensors[name].any():  # timm leaves out the biases of DINOv3, where they are all zero.
            del tensors[name]
    return tensors, notes


def _biases_without_place(tensors: Tensors, state: Tensors) -> list[str]:
    return [name for name in tensors if name.endswith((".attn.q_bias", ".attn.v_bias")) and name not in state]


def _converted_by_timm(found: Found, model: LibraryConfig, backbone: Backbone) -> Tensors:
    """Return the tensors as timm converts its authors' files, or none if that fails or would change the network."""
    import timm

    state = backbone.plain().state_dict()
    if patch_size_of(found.tensors) not in (None, patch_size_of(state)):
        return {}  # timm would resample the kernel.
    if any(found.tensors[name].any() for name in _biases_without_place(found.tensors, state)):
        return {}  # timm would drop them.
    module = sys.modules[timm.models.model_entrypoint(model.arch.partition(".")[0]).__module__]
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return module.checkpoint_filter_fn(dict(found.as_saved), backbone.plain())
    except Exception:  # Not every family has a converter, and none expects another network's tensors.
        return {}


def following_weights(model: ModelConfig, tensors: Tensors) -> ModelConfig:
    """Return the model's config with those of the FOLLOWING_KEYS that the tensors settle."""
    if isinstance(model, ResNetConfig) and model.stem == "auto":
        return frozen_copy(model, stem=stem_of(tensors) or "auto")
    if isinstance(model, ViTConfig) and model.patch_size is None:
        return frozen_copy(model, patch_size=patch_size_of(tensors))
    return model
