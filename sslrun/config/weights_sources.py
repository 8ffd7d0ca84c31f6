"""Describes each kind of `model.weights`: to the published kinds it adds our own runs and exports."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sslrun.config.exports import read_export_settings
from sslrun.config.parse import absolute_path
from sslrun.config.schema import defaults_of
from sslrun.errors import UserError
from sslrun.launch.environment import is_first_process
from sslrun.models.config import HUB_PREFIX, PRETRAINED, TRAINING_ONLY_KEYS
from sslrun.models.registry import model_schema
from sslrun.weights.architectures import Keys
from sslrun.weights.description import Description, describe
from sslrun.weights.from_run import is_run, read_run, stored_config, stored_model
from sslrun.weights.hub import parse_address
from sslrun.weights.preprocessing import Preprocessing
from sslrun.weights.sidecar import LaterSidecar, sidecar_path

_OF_A_TRAINING = ("weights", "drop_path", "zero_init_residual", "rgb_channels", *TRAINING_ONLY_KEYS)
"""These keys of an earlier run say how it was trained, and not what its network computes."""


def describe_start(weights: str | None, previous: Mapping[str, Any] | None) -> Description:
    """Describe what a training starts from. A run with the config of a `previous` checkpoint goes by that alone."""
    if previous is not None and previous["model"].get("weights") and weights:
        return _of_a_run(previous, _as_begun(previous["model"]["weights"], weights))
    if previous is not None or not weights:
        return Description(weights or "")
    return describe_source(weights, needs_model=False)


def _as_begun(began_with: str, weights: str) -> str:
    """Return `weights`, or the commit that a run began with if they name a branch or tag of the same model."""
    if not (began_with.startswith(HUB_PREFIX) and weights.startswith(HUB_PREFIX)):
        return weights
    now = parse_address(weights)
    return began_with if now.name == parse_address(began_with).name and not now.is_commit else weights


def _of_a_run(config: Mapping[str, Any], weights: str) -> Description:
    preprocessing = Preprocessing.of(config["data"])
    return Description(weights, _architecture(config["model"]), stated=True, preprocessing=preprocessing)


def _architecture(model: Keys) -> Keys:
    """Return the keys of a run's or an export's model. One that is newer than they are had its default."""
    model = defaults_of(model_schema(model["name"])) | model
    return {key: value for key, value in model.items() if key not in _OF_A_TRAINING}


def describe_source(weights: str, needs_model: bool) -> Description:
    """Describe any value of `model.weights`. Unless the caller `needs_model`, an unreadable sidecar is passed over."""
    if weights.startswith(HUB_PREFIX):
        # Of the hundreds of ranks that srun may start, only the first asks for the newest commit.
        return describe(weights, ask_hub=is_first_process())
    if weights == PRETRAINED:
        return Description(weights, problem="`pretrained` stands for the weights of the model that you choose")
    path = Path(str(absolute_path("model.weights", weights)))
    if os.path.isdir(path) and is_run(path):
        config = stored_config(path)
        if config is None:
            read_run(path, key="model.weights")  # It says why there is no checkpoint, unless one has just come.
            return describe_source(weights, needs_model)
        stored_model(config["model"], path)  # It refuses the keys of a later version.
        return _of_a_run(config, str(path))
    if os.path.exists(path) and os.path.exists(sidecar_path(path)):
        try:
            return _of_an_export(path)
        except UserError as error:
            if needs_model or isinstance(error, LaterSidecar):
                raise
    return describe(str(path))


def _of_an_export(path: Path) -> Description:
    export = read_export_settings(path)
    if export.model is None:
        raise UserError(
            f"model.weights={str(path)!r} is an ONNX graph, which only sslrun.load opens.\n"
            "Give the run, or an export to .safetensors or .pt."
        )
    model = _architecture(dataclasses.asdict(export.model))
    return Description(str(path), model, stated=True, preprocessing=export.preprocessing)
