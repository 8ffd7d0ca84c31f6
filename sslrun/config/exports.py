"""Reads an export's settings from the JSON file beside it, with the checks that the command line gets."""

import dataclasses
import typing
from pathlib import Path
from typing import Any, NamedTuple

from sslrun.config.schema import defaults_of
from sslrun.config.validate import checked, fill
from sslrun.data.config import DataConfig
from sslrun.errors import UserError
from sslrun.models.config import RGB, ModelConfig
from sslrun.models.registry import MODEL_CONFIGS
from sslrun.settings import rules_of
from sslrun.weights.preprocessing import Preprocessing
from sslrun.weights.sidecar import RGB_FORMAT, damaged_sidecar, pixel_format_in, read_sidecar


class ExportSettings(NamedTuple):
    model: ModelConfig | None
    """Its `weights` names the export. An ONNX export has None, because its graph is the model."""
    preprocessing: Preprocessing


def read_export_settings(export: Path) -> ExportSettings:
    """Return the model and the preprocessing of an export, or raise a UserError."""
    content = read_sidecar(export)
    pixel_format = pixel_format_in(content, export) if content["sslrun_export"] > RGB_FORMAT else None
    try:
        model = _model(content, export)
        size, mean, std = (_data_key(content, key) for key in ("size", "mean", "std"))
        channels = RGB
        if pixel_format is not None:
            channels = pixel_format.channel_count
            fill(DataConfig, defaults_of(DataConfig) | content["pixel_format"], "pixel_format")
        if not len(mean) == len(std) == channels or (model is not None and model.in_channels != channels):
            raise UserError(f"its mean, std and model are not all for {channels} channels")
        return ExportSettings(model, Preprocessing(size, mean, std, pixel_format))
    except UserError as error:
        cause = str(error).splitlines()[0]
        raise damaged_sidecar(export, cause) from None


def _model(content: dict[str, Any], export: Path) -> ModelConfig | None:
    if content.get("format") == "onnx":
        return None
    values = content.get("model")
    # A user's backbone is exported only to ONNX, so no name in this file ever leads to an import.
    if not isinstance(values, dict) or str(values.get("name")) not in MODEL_CONFIGS:
        raise UserError("it names none of this version's models")
    return fill(MODEL_CONFIGS[values["name"]], values | {"weights": str(export.absolute())}, "model")


def _data_key(content: dict[str, Any], key: str) -> Any:
    if key not in content:
        raise UserError(f"it has no {key}")
    fields = {field.name: field for field in dataclasses.fields(DataConfig)}
    return checked(key, content[key], typing.get_type_hints(DataConfig)[key], rules_of(fields[key]))
