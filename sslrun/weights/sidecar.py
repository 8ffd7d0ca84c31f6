"""The JSON file beside an export, which says how to use it. docs/export.md has the format."""

import json
import math
import os
from pathlib import Path
from typing import Any

from sslrun.data.images.pixel_format import PixelFormat
from sslrun.errors import UserError, brief

RGB_FORMAT = 1
FORMAT = 2
"""This layout adds `pixel_format`. An export without one keeps the first layout, which every release reads."""
FOLDER_SIDECAR = "sslrun.json"
"""An export for transformers is a folder, which has the file inside under this name."""


class LaterSidecar(UserError):
    """The file has a layout that this version of sslrun does not know."""


def sidecar_path(export: Path) -> Path:
    if os.path.isdir(export):
        return export / FOLDER_SIDECAR
    if export.name == "model.safetensors" and os.path.exists(export.with_name(FOLDER_SIDECAR)):
        return export.with_name(FOLDER_SIDECAR)
    return export.with_name(f"{export.name}.json")


def read_sidecar(export: Path) -> dict[str, Any]:
    """Return the content of the JSON file beside an export. Only its version is checked."""
    path = sidecar_path(export)
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(
            f"{str(export)!r} has no {path.name} beside it, which tells the model and the preprocessing of an export.\n"
            "Move and rename the two files together. For other weights, run "
            "`sslrun export model=NAME model.weights=FILE out=NEW_FILE` first."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {str(path)!r}: {error.strerror}.\nCheck that file.") from None
    except (ValueError, RecursionError) as error:
        raise damaged_sidecar(export, brief(error)) from None
    if not isinstance(content, dict) or not isinstance(content.get("sslrun_export"), int):
        raise damaged_sidecar(export, "it has no version number in sslrun_export")
    if content["sslrun_export"] > FORMAT:
        raise LaterSidecar(
            f"{str(path)!r} was written by a later sslrun.\n"
            "Upgrade, or move that file away and give the model as model=NAME."
        )
    return content


def pixel_format_in(content: dict[str, Any], export: Path) -> PixelFormat:
    """Return the pixel format in the content of an export's file that has the second layout."""
    try:
        pixel_format = PixelFormat.of(content["pixel_format"])
        if pixel_format is not None and _is_whole(pixel_format):
            return pixel_format
    except (LookupError, TypeError, ValueError, AttributeError):
        pass
    raise damaged_sidecar(export, "its pixel_format lacks a key, or has values that make no sense")


def _is_whole(pixel_format: PixelFormat) -> bool:
    channels = pixel_format.channels
    if not (channels and all(type(band) is int and 0 <= band < pixel_format.band_count for band in channels)):
        return False
    if max(pixel_format.shown_channels) >= len(channels):
        return False
    if pixel_format.scaling == "image":
        return True
    ranges = zip(channels, pixel_format.low or (), pixel_format.high or (), strict=True)
    return all(-math.inf < low < high < math.inf for _, low, high in ranges)


def export_warnings(export: Path, image_size: int | None) -> list[str]:
    """Return the warnings that an export carries, for its use at `image_size`. Other weights have none."""
    try:
        content = read_sidecar(export)
        warnings = [str(warning) for warning in content.get("warnings", [])]
        if content.get("only_at_size") and image_size not in (None, content["size"]):
            warnings.append(fixed_positions_warning(content["size"]))
    except (UserError, KeyError, TypeError):
        return []
    return warnings


def fixed_positions_warning(size: int) -> str:
    return (
        f"This export has the network's features at {size} pixels only, since it holds the positions for that size. "
        "For other sizes, export with their data.size, or DINOv2 with format=transformers."
    )


def damaged_sidecar(export: Path, problem: str) -> UserError:
    return UserError(
        f"{str(sidecar_path(export))!r} is damaged, or does not describe this export: {problem.rstrip('.')}.\n"
        "Copy it again, or repeat the export."
    )
