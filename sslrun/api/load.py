"""`sslrun.load`: the backbone and the preprocessing of a run, a checkpoint, an export or a published model."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from sslrun.config.exports import read_export_settings
from sslrun.config.network import take_network
from sslrun.errors import UserError, not_an_option
from sslrun.models.config import HUB_PREFIX
from sslrun.models.vit import VisionTransformer
from sslrun.weights.config import CHECKPOINTS, NetworkChoice, NetworkRunConfig
from sslrun.weights.description import describe, describe_without_tensors
from sslrun.weights.from_run import is_run
from sslrun.weights.model_folder import weights_file
from sslrun.weights.network import load_network
from sslrun.weights.onnx_backbone import OnnxBackbone
from sslrun.weights.preprocessing import Preprocessing
from sslrun.weights.sidecar import sidecar_path

log = logging.getLogger(__name__)

_MODEL_EXAMPLE = '{"name": "vit_base", "heads": 16}'


def load_backbone(
    source: str | os.PathLike, checkpoint: str, model: Mapping[str, Any] | None
) -> tuple[nn.Module, Preprocessing]:
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"sslrun.load takes a path, and got a {type(source).__name__}.\n"
            "Give a run folder, such as the `dir` of what sslrun.train returns, a checkpoint, an export, "
            f"or {HUB_PREFIX}OWNER/NAME."
        )
    if checkpoint not in CHECKPOINTS:
        raise not_an_option("checkpoint", checkpoint, CHECKPOINTS)
    if not isinstance(model, Mapping | None):
        raise UserError(f"model= takes keys of the model, such as {_MODEL_EXAMPLE}, and got a {type(model).__name__}.")
    weights = os.path.expanduser(source)
    path = Path(weights)
    is_published = weights.startswith(HUB_PREFIX) or (os.path.isdir(path) and weights_file(path) and not is_run(path))
    if not (is_published or os.path.isfile(path) or model):
        return _load(NetworkChoice(NetworkRunConfig(weights, checkpoint)))
    if checkpoint != "newest":
        raise UserError(
            f"checkpoint={checkpoint!r} chooses among a run's checkpoints, and {weights!r} is one network.\n"
            "Leave it out, or give the run's folder."
        )
    if os.path.isfile(path) and not model and not _is_foreign_file(path):
        export = read_export_settings(path)
        if export.model is None:
            return OnnxBackbone(path, export.preprocessing).eval(), export.preprocessing
    return _load(_choice_of(weights, dict(model or {})))


def _is_foreign_file(path: Path) -> bool:
    """Return whether the file has no sidecar, and needs none because its tensors tell the model."""
    if sidecar_path(path).exists() or path.suffix.lower() == ".onnx":
        return False
    model = describe(str(path)).model
    # Only sslrun has the convnet, so that file is an export which has lost its preprocessing.
    return model is not None and model["name"] != "convnet"


def _choice_of(weights: str, model: dict[str, Any]) -> NetworkChoice:
    try:
        choice = take_network({"model": model | {"weights": weights}}, [f"model.{key}" for key in model])
    except UserError as error:
        if not re.search(r"[Aa]dd model[.=]", str(error)):
            raise
        raise UserError(f"{error}\nsslrun.load takes the keys of `model` as in model={_MODEL_EXAMPLE}.") from None
    if os.path.isfile(weights) and describe_without_tensors(Path(weights)).preprocessing is None:
        log.warning(f"{weights} does not tell its preprocessing. Check the size, mean and std of `preprocess`.")
    return choice


def _load(choice: NetworkChoice) -> tuple[nn.Module, Preprocessing]:
    network = load_network(choice)
    for warning in network.warnings:
        log.warning(warning)
    if isinstance(network.backbone, VisionTransformer):
        network.backbone.skips_unused_tokens = False  # Users read patch features with a hook on the last block.
    return network.backbone, network.preprocessing
