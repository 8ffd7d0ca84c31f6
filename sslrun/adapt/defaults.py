"""The defaults of a run that adapts. They replace the method's, which are meant for random weights.

docs/adapting.md has the measurements behind them. They do not depend on `data.size`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sslrun.adapt.config import NONE

Keys = dict[str, Any]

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
    "lora": {"optim.base_lr": 1.4e-3},
}

_WITH_BATCH_NORM: Keys = {
    "optim.base_lr": 2e-3,
    "optim.layer_decay": 1.0,
    "adapt.update_batch_norm": True,
    "adapt.anchor_feature_weight": 0.1,
}

_VIEWS: Keys = {
    "views.global_scale": [0.3, 1.0],
    "views.local_count": 0,
    "views.brightness": 0.4,
    "views.contrast": 0.4,
    "views.saturation": 0.4,
    "views.hue": 0.1,
    "views.grayscale_p": 0.2,
    "views.blur_p": [0.0],
    "views.solarize_p": [0.0],
}

_SELF_DISTILLATION: Keys = {
    "adapt.anchor_feature_weight": 0.1,
    "loss.projector": False,
    # With DINO's running centre, good features gain little, and often lose.
    "loss.sinkhorn_iterations": 3,
    "loss.prototypes": 2048,
    "loss.momentum": 0.9,
    "loss.final_momentum": 0.99,
    "loss.temperature": 0.1,
    "loss.teacher_temperature": 0.04,
    "loss.final_teacher_temperature": 0.04,
    "loss.freeze_epochs": 0.0,
}

_BYOL: Keys = {
    "adapt.anchor_feature_weight": 0.3,
    "loss.hidden_dim": 512,
    "loss.output_dim": 128,
    "loss.momentum": 0.9,
}

_VICREG: Keys = {
    # VICReg's own terms have weights of 25, which the anchor has to match.
    "adapt.anchor": 25.0,
    "adapt.anchor_feature_weight": 0.4,
    "loss.hidden_dim": 512,
    "loss.output_dim": 512,
}

# Random rows would pull good features apart for a whole epoch.
_BANK: Keys = {"loss.encoded_start": True, "loss.nce": False}

_OF_METHOD: dict[str, Keys] = {
    "simclr": _VIEWS | {"loss.projector": False, "loss.temperature": 0.2},
    "byol": _VIEWS | _BYOL,
    "vicreg": _VIEWS | _VICREG,
    "dino": _VIEWS | _SELF_DISTILLATION,
    "dinov2": _VIEWS | _SELF_DISTILLATION,
    "ibot": _VIEWS | _SELF_DISTILLATION,
    "npid": _BANK,
    "pirl": _BANK,
    **dict.fromkeys(("barlow_twins", "deepcluster_v2", "lejepa", "moco_v2", "moco_v3", "simsiam", "swav"), _VIEWS),
}

_HEAD_BASE_LR = 2.8e-3
_PROTOTYPE_BASE_LR = 2.8e-2
"""A head that has only prototypes gets this rate, since they have to travel far from their random start."""

_FOLLOWS_THE_CHOICE_OF = {
    "loss.projector": ("loss.hidden_dim", "loss.output_dim"),
    "views.local_count": ("views.local_size", "views.local_scale"),
}
"""These keys keep the method's value if the user sets one that they would switch off."""


class Architecture(NamedTuple):
    """Holds what the defaults need to know of a backbone."""

    has_blocks: bool = True
    has_batch_norm: bool = False


def adapts(values: Mapping[str, Any], previous: Mapping[str, Any] | None) -> bool:
    """Return whether the run adapts. `previous` is the config that it began with, if any."""
    return settled_name(values, previous, Architecture()) in _OF_MODE


def settled_name(values: Mapping[str, Any], previous: Mapping[str, Any] | None, architecture: Architecture) -> str:
    """Return the run's `adapt.name`, with `auto` decided."""
    name = values["adapt"]["name"]
    if name != "auto":
        return name
    if previous is not None:
        return previous.get("adapt", {}).get("name", NONE)
    if not values["model"].get("weights") or values["loss"].get("name") == "supervised":
        return NONE
    if values["adapt"].get("blocks") is not None:
        return "last_blocks"
    # A ResNet gains little from its last blocks alone, and a teacher's student has another network to match.
    if architecture.has_batch_norm or not architecture.has_blocks or _has_teacher(values):
        return "full"
    return "last_blocks"


def _has_teacher(values: Mapping[str, Any]) -> bool:
    return bool(values["teacher"].get("weights"))


def adaptation_keys(
    values: Mapping[str, Any], chosen: set[str], previous: Mapping[str, Any] | None, architecture: Architecture
) -> Keys:
    """Return the keys that an adaptation sets: those that the config has, and that the user has not `chosen`."""
    name = settled_name(values, previous, architecture)
    closed = chosen | {key for key, causes in _FOLLOWS_THE_CHOICE_OF.items() if not chosen.isdisjoint(causes)}
    if "optim.name" in chosen and values["optim"].get("name") != _COMMON["optim.name"]:
        closed.add("optim")  # Our rates are AdamW's.
    began_with: Mapping[str, Any] = {}
    if previous is not None and previous.get("adapt", {}).get("name") == name:
        # A run keeps these, even where a later version has other defaults.
        began_with = previous
    keys = {"adapt.name": name}
    for key, value in _defaults(name, values, closed, architecture).items():
        section, _, field = key.partition(".")
        is_closed = key in closed or (section in closed and section != "adapt")
        if field in values[section] and not is_closed:
            keys[key] = began_with.get(section, {}).get(field, value)
    return keys


def mode_keys(name: str, architecture: Architecture) -> Keys:
    """Return the defaults of `adapt=name` that are the same for every method."""
    keys = _COMMON | _OF_MODE[name]
    if architecture.has_batch_norm and name != "lora":
        keys |= _WITH_BATCH_NORM
    return keys


def _defaults(name: str, values: Mapping[str, Any], closed: set[str], architecture: Architecture) -> Keys:
    keys = _OF_METHOD.get(str(values["loss"].get("name")), {}) | mode_keys(name, architecture)
    if _has_teacher(values):
        keys["adapt.anchor"] = 0.0  # It would pull against the teacher.
    if closed.isdisjoint(("train.epochs", "train.steps")):
        keys |= _LENGTH
    if values["model"].get("name") == "timm":
        # It is 0 there anyway, and many of timm's constructors refuse the argument.
        del keys["model.drop_path"]
    keeps_projector = "loss.projector" in closed and values["loss"].get("projector")
    head_lr = _HEAD_BASE_LR
    if "loss.prototypes" in keys and not keeps_projector:
        head_lr = _PROTOTYPE_BASE_LR
    keys["adapt.head_lr_factor"] = round(head_lr / keys["optim.base_lr"], 1)
    if "optim" in closed:
        keys["adapt.head_lr_factor"] = 1.0  # That group's rate is one for random weights already.
    return keys
