"""Composes a call's overrides and `config=` into the values that the command line would give its command."""

import dataclasses
import importlib.resources
import json
import os
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from sslrun.api.request import Request
from sslrun.config.arguments import hydra_arguments
from sslrun.config.compose import CONFIG_PACKAGE, Composed, compose, composing, forget_other_application, plain_values
from sslrun.config.hydra_folders import place_run
from sslrun.config.schema import Values, defaults_of, escape_interpolations
from sslrun.errors import UserError, brief
from sslrun.methods.registry import METHODS, method_class
from sslrun.models.config import ModelConfig
from sslrun.plugins import is_plugin

_GROUPS = {
    "train": ("recipe", "data", "model", "loss", "views", "optim", "adapt", "distributed"),
    "evaluate": ("eval", "data", "model", "distributed"),
    "embed": ("data", "model", "distributed"),
    "export": ("model",),
}
_PLUGIN_GROUPS = ("model", "loss")


def compose_request(request: Request, defaults: Mapping[str, Any]) -> Composed:
    """Return the values of the call. An override wins over the same key in `config=`."""
    overrides, folders = _split_off_config_dirs(request.overrides)
    keys = dict(request.keys)
    choices = _take_choices(request.command, keys, folders)
    overrides = _take_typed_choices(request.command, overrides, choices, keys)
    typed_keys = [override.partition("=")[0].lstrip("+") for override in overrides]
    if request.dataset is not None:
        _choose_the_dataset(choices, keys)
    if request.command == "train" and is_plugin(str(keys.get("loss.name"))):
        _choose_parent_method(choices, keys["loss.name"])

    arguments = hydra_arguments([f"{group}={option}" for group, option in choices.items()] + overrides)
    if folders:
        arguments.append(f"hydra.searchpath={json.dumps([f'file://{path}' for path in folders], ensure_ascii=False)}")
    forget_other_application()
    with composing(defaults):
        config = compose(request.command, arguments)
        for key, value in keys.items():
            if key not in typed_keys:
                _set(config, key, value)
        if request.command == "train":
            place_run(config, config.hydra)
        values = plain_values(config, [*choices, *typed_keys, *keys]).values

    typed_keys += keys
    if is_plugin(str(keys.get("loss.name"))):
        _drop_other_methods_keys(values, config.hydra.runtime.choices.get("loss"), typed_keys)
    if is_plugin(str(keys.get("model.name"))) and "model" not in choices:
        _drop_other_models_keys(values, typed_keys)
    _refuse_images_given_twice(request, values)
    return Composed(values, typed_keys)


def _split_off_config_dirs(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the overrides, and the folders of `--config-dir`, which is the only flag that a call takes."""
    overrides = []
    folders = []
    remaining = iter(arguments)
    for argument in remaining:
        flag, _, value = argument.partition("=")
        if flag in ("--config-dir", "-cd"):
            folder = value or next(remaining, "")
            if not os.path.isdir(folder):
                raise UserError(f"--config-dir={folder!r} is not a folder.")
            folders.append(os.path.abspath(folder))
        elif argument.startswith("-"):
            raise UserError(f"{flag} is for the command line.\nA call takes key=value, and --config-dir=FOLDER.")
        else:
            overrides.append(argument)
    return overrides, folders


def _take_choices(command: str, keys: dict[str, Any], folders: list[str]) -> dict[str, str]:
    """Remove from `keys` those that choose an option of a group, as "loss" or "loss.name" does, and return these."""
    choices: dict[str, str] = {}
    for group in _GROUPS[command]:
        name = f"{group}.name"
        option = keys.pop(group, None)
        if option is not None:
            _choose(group, str(option), choices, keys)
        elif name in keys and _is_option(group, str(keys[name]), folders):
            choices[group] = keys.pop(name)
    return choices


def _take_typed_choices(command: str, overrides: list[str], choices: dict[str, str], keys: dict[str, Any]) -> list[str]:
    """Move the overrides that choose an option or a class into `choices` and `keys`, and return the others."""
    others = []
    classes = {}
    for override in overrides:
        key, _, value = override.partition("=")
        if key in ("model.name", "loss.name") and is_plugin(value):
            classes[key] = value
        elif key in _GROUPS[command] and value:
            keys.pop(f"{key}.name", None)
            choices.pop(key, None)
            _choose(key, value, choices, keys)
        else:
            others.append(override)
    keys.update(classes)
    return others


def _choose(group: str, option: str, choices: dict[str, str], keys: dict[str, Any]) -> None:
    if group in _PLUGIN_GROUPS and is_plugin(option):
        keys[f"{group}.name"] = option
    else:
        choices[group] = option


def _is_option(group: str, option: str, folders: list[str]) -> bool:
    roots = [str(importlib.resources.files(CONFIG_PACKAGE)), *folders]
    return any(os.path.isfile(os.path.join(root, group, f"{option}.yaml")) for root in roots)


def _choose_the_dataset(choices: dict[str, str], keys: dict[str, Any]) -> None:
    """A Dataset gets the defaults of a folder, and not the size and the schedule of the demo."""
    if choices.setdefault("data", "folder") != "folder":
        raise UserError(f"dataset= and data={choices['data']} both name the training images.\nLeave out one.")
    keys["data.name"] = "python"


def _choose_parent_method(choices: dict[str, str], name: str) -> None:
    """A class that extends a built-in method starts from that method's YAML files."""
    built_in = {method: option for option, method in METHODS.items()}
    for parent in method_class(name).__mro__:
        if parent in built_in:
            choices.setdefault("loss", built_in[parent])
            return


def _set(config: DictConfig, key: str, value: Any) -> None:
    """Unknown keys are added too, since `parse` refuses them with a better message than Hydra's."""
    with open_dict(config):
        try:
            OmegaConf.update(config, key, _as_text(value), merge=False, force_add=True)
        except (TypeError, ValueError) as error:
            raise UserError(f"config= cannot set {key}: {brief(error)}\nGive a list where the key takes one.") from None


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    if isinstance(value, str):
        return escape_interpolations(value)
    return value


def _drop_other_methods_keys(values: Values, option: str | None, typed_keys: list[str]) -> None:
    """Keep of a built-in method's YAML only the keys that the user's class has, and gives no default of its own."""
    if option not in METHODS:
        return
    section = values["loss"]
    schema = method_class(section["name"]).Config
    fields = {field.name for field in dataclasses.fields(schema)}
    inherited = defaults_of(METHODS[option].Config).items()
    own_defaults = {name for name, value in defaults_of(schema).items() if (name, value) not in inherited}
    _keep(values, "loss", fields - own_defaults, typed_keys)


def _drop_other_models_keys(values: Values, typed_keys: list[str]) -> None:
    """Keep of the default model's YAML only the keys that every backbone has."""
    _keep(values, "model", {field.name for field in dataclasses.fields(ModelConfig)}, typed_keys)


def _keep(values: Values, section: str, names: set[str], typed_keys: list[str]) -> None:
    typed = {key.split(".")[1] for key in typed_keys if key.startswith(f"{section}.")}
    values[section] = {name: value for name, value in values[section].items() if name in names | typed}


def _refuse_images_given_twice(request: Request, values: Values) -> None:
    data = values.get("data")
    if not isinstance(data, dict):
        return
    if request.dataset is not None and (data.get("path") is not None or data["name"] != "python"):
        raise UserError("dataset= and data.path or data.name both name the training images.\nLeave out one.")
    if request.val_dataset is not None and data.get("val_path") is not None:
        raise UserError("val_dataset= and data.val_path both name the validation images.\nLeave out one.")
