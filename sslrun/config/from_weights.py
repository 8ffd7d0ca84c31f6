"""Lets the model, and what its input looks like, follow `model.weights`.

What the user has chosen always stands. Every other key takes the value that the weights have, and not a default.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from sslrun.config.schema import defaults_of
from sslrun.config.validate import as_number, fill
from sslrun.data.config import DataConfig
from sslrun.data.views.config import ViewsConfig
from sslrun.errors import UserError
from sslrun.launch.environment import found_place
from sslrun.models.config import HEAD_WIDTH, HUB_PREFIX, PRETRAINED, RGB, VIT_WIDTHS, LibraryConfig, in_whole_patches
from sslrun.models.registry import MODEL_CONFIGS, model_schema

if TYPE_CHECKING:  # These import torch, which help and a config without weights do not wait for.
    from sslrun.weights.description import Description
    from sslrun.weights.preprocessing import Preprocessing

Keys = dict[str, Any]

_MISSING = "???"
_TIMM_LAYER_SCALE = 1e-5
"""LayerScale starts at this value in timm's DINOv2 and DINOv3."""

_SET_BY_METHODS = ("registers", "layer_scale", "sincos")
"""The YAML files of the methods set these keys for a new network, so their values are no choice of the user's."""


def follow_weights(values: Mapping[str, Any], chosen: Collection[str], previous: Mapping[str, Any] | None) -> Keys:
    """Return the dotted keys that a training takes from its weights. The key `model` replaces that section.

    `chosen` has the keys and groups that the user or a recipe set. With the config of a `previous` checkpoint,
    the run keeps what it began with, and the weights are not looked at.
    """
    given = values.get("model")
    if not (isinstance(given, dict) and (given.get("weights") or given.get("name") == "timm")):
        return {}
    from sslrun.config.weights_sources import describe_start
    from sslrun.methods.registry import method_class

    loss = values.get("loss")
    needs_vit = isinstance(loss, dict) and method_class(str(loss.get("name"))).needs_vit
    if not (given.get("weights") or needs_vit):
        return {}
    typed = {key.split(".")[1] for key in chosen if key.startswith("model.")}
    # No method has a library's or a user's model as its default.
    is_usual = MODEL_CONFIGS.get(str(given.get("name"))) not in (None, LibraryConfig)
    choices = _choices(given, typed, named="model" in chosen or "name" in typed or not is_usual)
    if needs_vit and values["loss"]["name"] == "ijepa" and "pooling" not in typed:
        choices.pop("pooling", None)  # Only this method's file sets it. Otherwise it is from the user's model file.
    if needs_vit and choices.get("name") == "timm" and "arch" in choices:
        choices = _timm_as_own_vit(choices)
    try:
        description = describe_start(str(choices["weights"]) if choices.get("weights") else None, previous)
        model = _merged(given, choices, description, needs_vit)
    except UserError:
        if found_place() is None:
            raise
        # The weights may lie on rank 0's node alone. It reads them for the plan, and tells all ranks the outcome.
        return {}
    keys = {"model": model}
    if model.keys() == given.keys():  # The others keep their interpolations.
        keys = {f"model.{key}": value for key, value in model.items() if value != given[key]}
    return keys | _input_keys(values, chosen, model, description, previous)


def followed_model(given: Keys, typed: Collection[str] = ()) -> Keys:
    """Return the whole section for the `given` keys, among which are `weights`, and perhaps no `name`.

    With a name, a key counts as chosen if it is in `typed` or differs from its default.
    """
    from sslrun.config.weights_sources import describe_source

    named = given.get("name") is not None
    defaults = defaults_of(model_schema(str(given["name"]))) if named else {"name": None}
    changed = {key for key, value in given.items() if value != defaults.get(key, _MISSING)}
    choices = _choices(given, changed | set(typed), named)
    description = describe_source(str(given["weights"]), needs_model=not named)
    if description.model is None and not named:
        raise _unknown_model(description)
    return _merged(given, choices, description, needs_vit=False)


def _choices(given: Keys, typed: Collection[str], named: bool) -> Keys:
    """Return the user's own keys: `weights`, the `typed` ones, and if the model is `named` those of its file."""
    keys = {"weights", *typed}
    if named:
        defaults = defaults_of(model_schema(str(given.get("name"))))
        keys |= {key for key in given if given[key] != defaults.get(key, _MISSING) and key not in _SET_BY_METHODS}
    return {key: value for key, value in given.items() if key in keys and value != _MISSING}


def _unknown_model(description: Description) -> UserError:
    cure = f"Add model={'|'.join(MODEL_CONFIGS)}."
    if description.stated:
        cure = "If timm has the same model, take it from there: model.weights=hf://timm/NAME."
    return UserError(
        f"model.weights={description.weights} needs the model that it belongs to: {description.problem}.\n{cure}"
    )


def _merged(given: Keys, choices: Keys, description: Description, needs_vit: bool) -> Keys:
    """Return the whole section: the `choices`, else the keys of the weights, else those `given` for such a model."""
    found = description.model
    if found is None and description.stated and "name" not in choices:
        raise _unknown_model(description)
    if found and found["name"] == "timm" and (needs_vit or choices.get("name") in VIT_WIDTHS):
        size = description.preprocessing.size if description.preprocessing else None
        own = _own_vit_keys(found, size)
        if own is None and choices.get("name") in VIT_WIDTHS:
            raise UserError(
                f"model={choices['name']} does not compute what timm's {found['arch']} does.\n"
                "Leave out `model=`, and the architecture follows from the weights."
            )
        found = own or found
    if found is None or not _agrees(choices, found):
        found = {}
    name = choices.get("name") or found.get("name") or given["name"]
    if not _is_same_kind(name, given.get("name")):
        given = defaults_of(model_schema(name))
    model = given | found | choices | {"name": name, "weights": description.weights or None}
    if name in VIT_WIDTHS and "name" in choices:
        model["width"] = choices.get("width")
    if isinstance(found.get("options"), dict) and isinstance(choices.get("options"), dict):
        model["options"] = found["options"] | choices["options"]
    if "heads" in found and not (description.stated or model["heads"]):
        _require_usual_heads(given, found["width"], description.weights)
    return model


def _is_same_kind(name: str, other: Any) -> bool:
    return name == other or (name in VIT_WIDTHS and other in VIT_WIDTHS)


def _width(model: Keys) -> Any:
    return as_number(model.get("width")) or VIT_WIDTHS.get(model.get("name", ""))


def _agrees(choices: Keys, found: Keys) -> bool:
    """Return whether the weights are of the model that the user named. If not, loading them will say what differs."""
    if "name" not in choices:
        return True
    if choices["name"] in VIT_WIDTHS:
        return found["name"] in VIT_WIDTHS and _width(choices) == _width(found)
    if choices["name"] == found["name"] and "arch" in choices and "arch" in found:
        return str(choices["arch"]).partition(".")[0] == found["arch"].partition(".")[0]
    return choices["name"] == found["name"]


def _require_usual_heads(given: Keys, width: int, weights: str) -> None:
    """Ask for the heads of an unknown ViT, unless the model at hand has its width, and so has heads of its own."""
    if given.get("name") not in VIT_WIDTHS or _width(given) != width or width % HEAD_WIDTH:
        raise UserError(
            f"{weights} holds a ViT of width {width}, and its tensors do not tell how many attention heads it has.\n"
            "Look that up where the weights come from, and add model.heads=NUMBER."
        )


def _own_vit_keys(timm_keys: Keys, size: int | None = None) -> Keys | None:
    from sslrun.weights.own_vit import timm_as_own_vit

    return timm_as_own_vit(fill(LibraryConfig, timm_keys, "model"), size)


def _timm_as_own_vit(choices: Keys) -> Keys:
    """Return the choice of our ViT in place of the same one in timm, or else the choice as it is."""
    from sslrun.models.libraries import timm_defaults

    timm_keys = {key: value for key, value in choices.items() if key in ("name", "arch", "options")}
    keys = _own_vit_keys(timm_keys)
    if keys is None:
        return choices
    keys.pop("position_grid", None)  # It follows the weights, or without any `data.size`.
    if keys["layer_scale"] and not choices.get("weights"):
        keys["layer_scale"] = (choices.get("options") or {}).get("init_values", _TIMM_LAYER_SCALE)
    defaults = defaults_of(LibraryConfig)  # The config.yaml of a run has them all.
    keys |= {key: value for key, value in choices.items() if key not in timm_keys and value != defaults.get(key)}
    published = timm_defaults(fill(LibraryConfig, timm_keys, "model"))
    if keys.get("weights") == PRETRAINED and published is not None and published.hf_hub_id:
        keys["weights"] = HUB_PREFIX + published.hf_hub_id
    return keys


def _input_keys(
    values: Mapping[str, Any],
    chosen: Collection[str],
    model: Keys,
    description: Description,
    previous: Mapping[str, Any] | None,
) -> Keys:
    """Return the normalisation that the weights expect, and sides that their patches divide, where none is chosen."""
    data, views = values.get("data"), values.get("views")
    if not (isinstance(data, dict) and isinstance(views, dict) and isinstance(data.get("size"), int)):
        return {}  # Parsing will refuse them.
    keys: Keys = {}
    own = description.preprocessing or _of_the_library(model)
    defaults = defaults_of(DataConfig)
    if own is not None:
        wanted = {"size": own.size} | _value_keys(own, data, chosen, resumed=previous is not None)
        keys = {f"data.{key}": value for key, value in wanted.items() if data.get(key) == defaults[key]}
    keys = {key: value for key, value in keys.items() if key not in chosen}
    if "data.size" in keys:
        keys["data.size"] = _training_size(model, keys["data.size"])
    patch = model.get("patch_size")
    if not (model["name"] in VIT_WIDTHS and isinstance(patch, int) and patch > 0):
        return keys
    size: Any = keys.get("data.size", data["size"])
    if "data.size" not in chosen:
        size = keys["data.size"] = in_whole_patches(size, patch)
    if views.get("local_size") is None and views.get("local_count") != 0 and "views.local_size" not in chosen:
        usual = ViewsConfig(local_count=1).sizes(size)[-1]
        if previous is not None:
            keys["views.local_size"] = previous["views"]["local_size"]
        elif usual % patch:
            keys["views.local_size"] = in_whole_patches(usual, patch)
    return keys


def _value_keys(own: Preprocessing, data: Keys, chosen: Collection[str], resumed: bool) -> Keys:
    """Return the keys of `data` that turn a file's values into the weights' input. The plan estimates the rest."""
    statistics = {"mean": own.mean, "std": own.std}
    if own.pixel_format is None:
        return statistics if own.channel_count == RGB else {}
    if resumed:
        return {}  # The plan takes them from the checkpoint.
    stored = own.pixel_format.keys()
    changed = {key for key, value in stored.items() if f"data.{key}" in chosen and data.get(key) != value}
    if changed & {"channels", "band_count"}:
        return {}  # These are other bands.
    if changed & {"scaling", "window"}:
        return {key: value for key, value in stored.items() if key not in ("low", "high")}
    if changed & {"low", "high"}:
        return stored
    return stored | statistics


def _training_size(model: Keys, published: int) -> int:
    """Return at most the default size, since a larger one costs more than anyone expects, unless the model needs it."""
    if model["name"] != "timm" or published <= DataConfig.size:
        return min(published, DataConfig.size)
    from sslrun.models.libraries import takes_size

    with contextlib.suppress(UserError):  # Parsing reports it, in its turn.
        if not takes_size(fill(LibraryConfig, model, "model"), DataConfig.size, published):
            return published
    return DataConfig.size


def _of_the_library(model: Keys) -> Any:
    """Return the preprocessing that timm or torchvision records for the model's published weights, if any."""
    from sslrun.weights.download import published_preprocessing

    with contextlib.suppress(UserError):  # Parsing and loading report it, in their turn.
        if model["weights"] and model["name"] in MODEL_CONFIGS:
            return published_preprocessing(fill(MODEL_CONFIGS[model["name"]], model, "model"))
    return None
