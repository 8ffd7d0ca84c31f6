"""The backbone that a run starts from. Only rank 0 reads `model.weights`: the engine sends its tensors to all."""

import dataclasses
import json
import logging
import os
from pathlib import Path
from typing import Any

import torch

from sslrun.adapt.config import AdaptConfig
from sslrun.adapt.first_layer import with_settled_first_layer
from sslrun.checkpoint.manifest import Manifest
from sslrun.config.schema import Config
from sslrun.data.config import DataConfig
from sslrun.data.images.pixel_format import FORMAT_KEYS, PixelFormat
from sslrun.errors import UserError
from sslrun.methods.registry import method_class
from sslrun.models.backbone import Backbone
from sslrun.models.build import build_backbone, is_foreign
from sslrun.models.dry_run import try_training
from sslrun.models.placeholders import placeholder_weights
from sslrun.models.registry import MODEL_CONFIGS
from sslrun.optim.config import OptimConfig
from sslrun.runtime import comm
from sslrun.settings import frozen_copy
from sslrun.weights.from_run import newest_checkpoint
from sslrun.weights.load import FOLLOWING_KEYS, backbone_with, following_weights, read_weights
from sslrun.weights.preprocessing import Preprocessing

log = logging.getLogger(__name__)

_OF_THE_VALUES = ("channels", "scaling", "low", "high", "window")
"""These keys of a pixel format decide which values a network gets for a pixel."""


def with_settled_model(config: Config, previous: Manifest | None) -> Config:
    """Return the config with the keys that follow the weights' tensors, or the `previous` checkpoint of this run."""
    if not config.model.weights:
        return config
    if previous is None:
        return _as_on_first_rank(config)
    stored = previous["config"]["model"]
    open_keys = [key for key, value in FOLLOWING_KEYS.items() if getattr(config.model, key, ...) == value]
    keys = {f"model.{key}": stored[key] for key in open_keys if key in stored}
    for key in ("first_layer", "first_layer_lr_factor"):
        if getattr(config.adapt, key) is None:
            keys[f"adapt.{key}"] = previous["config"].get("adapt", {}).get(key)
    return config.with_keys(keys)


def meta_backbone(config: Config) -> Backbone:
    """Check the backbone before any rank starts, and return it without storage."""
    device = "cpu" if is_foreign(config.model) else "meta"
    # Under torchrun or srun every rank makes the plan, and only the first needs real weights, for the dry run.
    with torch.device(device), placeholder_weights(enabled=comm.rank() > 0):
        backbone = build_backbone(config.model, config.data.size)
    sides = _sides(config)
    side = min(sides)
    if side < backbone.smallest_side:
        raise UserError(f"{sides[side]}={side} is below model.patch_size={backbone.smallest_side}.")
    if is_foreign(config.model):
        synchronized = config.distributed.sync_batchnorm
        uncalled = comm.json_from_first_rank(lambda: try_training(backbone, sides, synchronized))
        config.distributed.check_uncalled_blocks(uncalled)
    return backbone.to("meta")


def starting_backbone(config: Config, resumed: bool) -> Backbone:
    """Build the backbone. On rank 0 of a new run it holds `model.weights`, if there are any."""
    if resumed or not config.model.weights or comm.rank():
        return build_backbone(config.model, config.data.size)
    weights = read_weights(config.model, config.data.size)
    backbone, report = backbone_with(weights, config.model, config.data.size)
    log.info(report)
    for warning in weights.warnings:
        log.warning(warning)
    if weights.preprocessing is not None:
        _warn_of_other_input(weights.preprocessing, config.data)
    return backbone


def _warn_of_other_input(own: Preprocessing, data: DataConfig) -> None:
    """Warn if the images reach the network otherwise than those that its weights were trained on."""
    pixel_format = PixelFormat.of(data)
    if own.pixel_format is None and pixel_format is not None:
        return  # Weights that know no pixel format have nothing to compare the bands' statistics with.
    wanted: dict[str, Any] = {"mean": own.mean, "std": own.std}
    given = {"mean": data.mean, "std": data.std}
    if own.pixel_format is not None and pixel_format is not None:
        if own.pixel_format.channel_count != pixel_format.channel_count:
            return  # The report has told how the first layer was fitted.
        stored = own.pixel_format.keys()
        wanted |= {key: stored[key] for key in _OF_THE_VALUES if stored[key] != pixel_format.keys()[key]}
    if wanted != given:
        keys = " ".join(f"data.{key}={json.dumps(value, separators=(',', ':'))}" for key, value in wanted.items())
        log.warning(f"These weights were trained on images normalised otherwise, with {keys}.")


def starting_checkpoint(config: Config, previous: Manifest | None) -> str | None:
    """Return the very checkpoint, if `model.weights` is a run. That run may go on, and its path then means another."""
    if previous is not None:
        return previous.get("started_from")
    weights = config.model.weights
    if not weights or not os.path.isdir(weights):
        return None
    checkpoint = newest_checkpoint(Path(weights))
    return str(checkpoint) if checkpoint else None


def _sides(config: Config) -> dict[int, str]:
    """Return each side that a view can have, with the setting behind it."""
    size = config.data.size
    views = config.views
    sides = {size: "data.size"}
    sides.setdefault(views.sizes(size)[-1], "views.local_size")
    for side in sorted(views.all_sizes(size)):
        sides.setdefault(side, "a side in views.stages")
    for stage in (size, *(views.stages or ())):
        for side in method_class(config.loss.name).derived_sides(config.loss, views.sizes(size, stage)):
            sides.setdefault(side, f"the side of a tile of loss={config.loss.name}")
    return sides


def _as_on_first_rank(config: Config) -> Config:
    """Check the weights, and return the config with all that follows from them.

    Only rank 0 reads them: under torchrun or srun every rank makes the plan, and one download is enough. The others
    may not even have seen the file when they composed their config.
    """

    def load() -> dict[str, Any]:
        weights = read_weights(config.model, config.data.size)
        backbone, _ = backbone_with(weights, config.model, config.data.size)  # It refuses weights that do not fit.
        model = following_weights(config.model, weights.tensors)
        adapt = with_settled_first_layer(config.adapt, backbone, config.data.size, weights.has_new_channels)
        return {
            "model": dataclasses.asdict(model) if model.name in MODEL_CONFIGS else None,
            "size": config.data.size,
            # How a run adapts follows from its architecture.
            "adapt": dataclasses.asdict(adapt),
            "optim": dataclasses.asdict(config.optim),
            "input": {
                **{f"data.{key}": getattr(config.data, key) for key in FORMAT_KEYS},
                "data.mean": config.data.mean,
                "data.std": config.data.std,
                "views.local_size": config.views.local_size,
            },
        }

    first = comm.json_from_first_rank(load)
    if first["size"] != config.data.size:  # Too many defaults follow from it to take it over now.
        raise UserError(
            f"Rank {comm.rank()} cannot read model.weights, from which rank 0 has taken the images' size.\n"
            f"Add data.size={first['size']}."
        )
    if first["model"] is not None:
        config = frozen_copy(config, model=MODEL_CONFIGS[first["model"]["name"]](**first["model"]))
    config = frozen_copy(config, adapt=AdaptConfig(**first["adapt"]), optim=OptimConfig(**first["optim"]))
    return config.with_keys(first["input"])
