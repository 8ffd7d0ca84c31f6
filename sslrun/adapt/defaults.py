"""The defaults of a run that adapts. They replace the method's, which are meant for random weights.

docs/adapting.md has the measurements behind them. They do not depend on `data.size`.
"""

from collections.abc import Mapping
from typing import Any

from sslrun.adapt.config import NONE

Keys = dict[str, Any]

AUTO = "last_blocks"
"""This is what `adapt=auto` means for a run that adapts."""

_LENGTH: Keys = {"train.epochs": 10, "adapt.least_steps": 300, "adapt.most_steps": 50_000}

_COMMON: Keys = {
    "train.batch_size": 32,
    "model.drop_path": 0.0,
    "optim.name": "adamw",
    "optim.base_lr": 2.8e-4,
    "optim.lr_scaling": "sqrt",
    "optim.warmup_fraction": 0.1,
    "optim.final_lr_fraction": 0.0,
    # Decay would pull good weights toward zero.
    "optim.weight_decay": 0.0,
    "optim.final_weight_decay": None,
    "optim.layer_decay": 1.0,
    "optim.constant_lr": [],
}

_OF_MODE: dict[str, Keys] = {
    "last_blocks": {},
    "full": {"optim.layer_decay": 0.8},
    "lora": {"optim.base_lr": 1.4e-3, "adapt.head_lr_factor": 2.0},
}

_MILD_VIEWS: Keys = {
    "views.global_scale": [0.3, 1.0],
    "views.local_count": 0,
    "views.brightness": 0.2,
    "views.contrast": 0.2,
    "views.saturation": 0.2,
    "views.hue": 0.05,
    "views.grayscale_p": 0.0,
    "views.blur_p": [0.0],
    "views.solarize_p": [0.0],
}

_SELF_DISTILLATION: Keys = {
    "loss.hidden_dim": 512,
    "loss.output_dim": 256,
    "loss.batch_norm": True,
    "loss.output_norm": True,
    "loss.prototypes": 2048,
    "loss.momentum": 0.9,
    "loss.final_momentum": 0.99,
    "loss.temperature": 0.1,
    "loss.teacher_temperature": 0.04,
    "loss.final_teacher_temperature": 0.04,
    "loss.freeze_epochs": 1e6,
}

_OF_METHOD: dict[str, Keys] = {
    "simclr": _MILD_VIEWS | {"loss.projector": False, "loss.temperature": 0.2},
    "byol": _MILD_VIEWS | {"loss.hidden_dim": 512, "loss.output_dim": 128, "loss.momentum": 0.9},
    "vicreg": _MILD_VIEWS | {"loss.hidden_dim": 512, "loss.output_dim": 512},
    "dino": _MILD_VIEWS | _SELF_DISTILLATION,
    "dinov2": _MILD_VIEWS | _SELF_DISTILLATION,
    **dict.fromkeys(("barlow_twins", "lejepa", "moco_v2", "moco_v3", "simsiam", "swav"), _MILD_VIEWS),
}


def settled_name(values: Mapping[str, Any], previous: Mapping[str, Any] | None) -> str:
    """Return the run's `adapt.name`, with `auto` decided. `previous` is the config that it began with, if any."""
    name = values["adapt"]["name"]
    if name != "auto":
        return name
    if previous is not None:
        return previous.get("adapt", {}).get("name", NONE)
    if not values["model"].get("weights") or values["loss"].get("name") == "supervised":
        return NONE
    return AUTO


def adaptation_defaults(name: str, values: Mapping[str, Any], chosen: set[str]) -> Keys:
    """Return the keys that `adapt=name` sets: those that the config has, and that the user has not `chosen`."""
    if name not in _OF_MODE:
        return {}
    keys = _COMMON | _OF_METHOD.get(str(values["loss"].get("name")), {}) | _OF_MODE[name]
    if chosen.isdisjoint(("train.epochs", "train.steps")):
        keys |= _LENGTH
    if "optim.name" in chosen and values["optim"].get("name") != keys["optim.name"]:
        # These rates are AdamW's.
        chosen = chosen | {"optim"}
    if "loss.hidden_dim" in chosen or "loss.output_dim" in chosen:
        chosen = chosen | {"loss.projector"}

    def is_open(key: str) -> bool:
        section, _, field = key.partition(".")
        if key in chosen or field not in values[section]:
            return False
        return section == "adapt" or section not in chosen

    return {key: value for key, value in keys.items() if is_open(key)}
