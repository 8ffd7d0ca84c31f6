"""Decides where a command takes its network from: `run.dir`, `model.weights`, or an untrained `model`."""

import dataclasses
import os
import typing
from collections.abc import Collection
from pathlib import Path
from typing import Any

from sslrun.config.from_weights import followed_model
from sslrun.config.parse import absolute_path, make_weights_absolute
from sslrun.config.validate import checked, fill
from sslrun.data.config import DataConfig
from sslrun.errors import UserError
from sslrun.models.registry import model_schema
from sslrun.settings import Rules, frozen_copy, rules_of
from sslrun.weights.config import NetworkChoice, NetworkRunConfig

_PREPROCESSING = ("size", "mean", "std")


def take_network(values: dict[str, Any], typed_keys: Collection[str] = ()) -> NetworkChoice:
    """Return the chosen network, and remove the keys of configs/network.yaml but `seed` from the `values`."""
    run = fill(NetworkRunConfig, values.pop("run", {}), "run")
    run.dir = absolute_path("run.dir", run.dir)
    seed = checked("seed", values.get("seed", 0), int, Rules("", at_least=0, below=2**63))
    choice = NetworkChoice(run, seed=seed, **_take_preprocessing(values.get("data")))
    model = values.pop("model", None) or {}
    if not isinstance(model, dict):
        raise UserError("model is a group. Choose one with model=NAME.")
    given = {key for key, value in model.items() if value is not None}
    if run.dir is not None:
        if given:
            raise UserError(
                "run.dir and model both name a network, and a run has its own model.\n"
                "Give either run.dir=DIR, or model.weights=SOURCE."
            )
    elif not given & {"name", "weights"}:
        raise UserError(
            "No network is given.\nAdd run.dir=DIR, or model.weights=FILE, or model.weights=hf://OWNER/NAME."
        )
    elif given == {"weights"} and _is_run(str(model["weights"])):
        run.dir = absolute_path("model.weights", str(model["weights"]))
    else:
        if run.checkpoint != "newest":
            raise UserError(f"run.checkpoint={run.checkpoint} needs run.dir.")
        if "weights" in given:
            typed = [key.split(".")[1] for key in typed_keys if key.startswith("model.")]
            model = followed_model(model, typed)
        choice.model = fill(model_schema(str(model["name"])), model, "model")
        make_weights_absolute(choice.model)
    return frozen_copy(choice)


def _is_run(weights: str) -> bool:
    from sslrun.weights.from_run import is_run  # Imports torch.

    path = os.path.expanduser(weights)
    return os.path.isdir(path) and is_run(Path(path))


def _take_preprocessing(data: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(DataConfig)
    return {
        field.name: checked(f"data.{field.name}", data.pop(field.name, None), hints[field.name] | None, rules_of(field))
        for field in dataclasses.fields(DataConfig)
        if field.name in _PREPROCESSING and isinstance(data, dict)
    }
