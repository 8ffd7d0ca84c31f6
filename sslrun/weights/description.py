"""What a source of weights says about its network. Finding that out reads no tensor's values."""

import dataclasses
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sslrun.data.config import DataConfig
from sslrun.errors import UserError, brief
from sslrun.models.config import HUB_PREFIX, RGB
from sslrun.weights.architectures import Keys, architecture
from sslrun.weights.hub import CONFIG_FILE, Unreachable, open_repository
from sslrun.weights.key_maps import places
from sslrun.weights.model_folder import (
    WEIGHTS_FILES,
    ModelFolder,
    find_file,
    read_file_or_shards,
    read_json,
    weights_file,
)
from sslrun.weights.preprocessing import Preprocessing
from sslrun.weights.published_configs import Unsupported, model_keys
from sslrun.weights.sidecar import RGB_FORMAT, LaterSidecar, damaged_sidecar, pixel_format_in, read_sidecar

_PREPROCESSOR_FILE = "preprocessor_config.json"


@dataclass
class Description:
    weights: str
    """It is `model.weights`, and for a model on the hub names the very commit."""
    model: Keys | None = None
    """It holds the keys that the source settles, and is None for a network that sslrun does not recognise."""
    stated: bool = False
    """The keys come from a config, and not from the shapes of tensors."""
    preprocessing: Preprocessing | None = None
    problem: str = "its tensors are not those of a ViT, a ResNet or a ConvNeXt that sslrun knows"
    """It says why `model` is None."""
    warnings: list[str] = field(default_factory=list)


def describe(weights: str, ask_hub: bool = True) -> Description:
    """Describe a model on the hub, a model's folder or a weights file. `open_repository` explains `ask_hub`."""
    if weights.startswith(HUB_PREFIX):
        repository = open_repository(weights, ask_hub)
        return describe_folder(repository, str(repository))
    path = Path(weights)
    description = describe_without_tensors(path)
    if description.model is None:
        file = weights_file(path) if os.path.isdir(path) else path
        if file is None:
            raise no_weights_file(path)
        tensors = read_file_or_shards(file, file.parent, shapes_only=True)
        if not description.stated:
            description.model = next(filter(None, map(architecture, places(tensors))), None)
    return description


def describe_without_tensors(path: Path) -> Description:
    """Return what the JSON files in a model's folder, or beside a weights file, say."""
    description = Description(str(path))
    if os.path.isdir(path):
        description = describe_folder(path, str(path))
    elif path.name in WEIGHTS_FILES:
        description = describe_folder(path.parent, str(path))
    exported = _exported_preprocessing(path)
    if exported:
        description.preprocessing = exported
        description.warnings.clear()
    return description


def no_weights_file(folder: ModelFolder) -> UserError:
    return UserError(
        f"model.weights={str(folder)!r} is not a run or a checkpoint of sslrun, and has no {WEIGHTS_FILES[0]} "
        f"or {WEIGHTS_FILES[2]}.\nCheck the path, or give the weights file itself."
    )


def describe_folder(folder: ModelFolder, weights: str) -> Description:
    description = Description(weights)
    config_file = find_file(folder, CONFIG_FILE)
    config = read_json(config_file) if config_file else {}
    if not config.keys() & {"model_type", "architecture"}:
        return description  # Another program's config.json says nothing to us.
    description.stated = True
    try:
        description.model = model_keys(config)
    except Unsupported as error:
        description.problem = str(error)
        description.warnings.append(f"The features may not be those of {folder}: {error}.")
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise _damaged(folder, CONFIG_FILE, error) from None
    if description.model is not None:
        description.preprocessing = _preprocessing(folder, config, description.model, description.warnings)
    return description


def _preprocessing(folder: ModelFolder, config: dict[str, Any], model: Keys, warnings: list[str]) -> Preprocessing:
    """Return the size and the normalisation of the model's input, and add to `warnings` if they are not known."""
    try:
        if "in_channels" in model:
            return _of_unknown_scaling(config, model["in_channels"])
        if "architecture" in config:
            return _timm_preprocessing(config)
        usual = Preprocessing(_usual_size(config))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(folder, CONFIG_FILE, error) from None
    try:
        file = find_file(folder, _PREPROCESSOR_FILE)
    except Unreachable:
        file = None  # transformers' AutoModel fills the cache without it.
    if file is None:
        if config["model_type"] == "vit":  # All the others are published with ImageNet's statistics.
            warnings.append(
                f"{folder} comes without {_PREPROCESSOR_FILE}, so its normalisation is not known. "
                "Google's ViTs need data.mean=[0.5,0.5,0.5] data.std=[0.5,0.5,0.5]."
            )
        return usual
    try:
        return _transformers_preprocessing(read_json(file), usual)
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise _damaged(folder, _PREPROCESSOR_FILE, error) from None


def _usual_size(config: dict[str, Any]) -> int:
    size = config.get("image_size", DataConfig.size)
    size = int(size[0] if isinstance(size, list) else size)
    if config["model_type"].startswith("dinov2"):
        return min(size, DataConfig.size)  # Its positions are for 518 pixels, and its authors evaluate at 224.
    return size


def _timm_preprocessing(config: dict[str, Any]) -> Preprocessing:
    defaults = config.get("pretrained_cfg", config)
    usual = Preprocessing()
    return _checked(_timm_size(config), defaults.get("mean", usual.mean), defaults.get("std", usual.std))


def _timm_size(config: dict[str, Any]) -> Any:
    usual = config.get("pretrained_cfg", config).get("input_size", DataConfig.size)
    size = (config.get("model_args") or {}).get("img_size") or usual
    return size[-1] if isinstance(size, list) else size


def _of_unknown_scaling(config: dict[str, Any], channels: int) -> Preprocessing:
    """Return the size of a model for other channels than RGB. Its statistics are in units that no config states."""
    size = _timm_size(config) if "architecture" in config else _usual_size(config)
    return _checked(size, 0.0, 1.0, channels)


def _transformers_preprocessing(processor: dict[str, Any], usual: Preprocessing) -> Preprocessing:
    size = processor.get("size") or usual.size
    crops_last = not str(processor.get("image_processor_type")).startswith("Perceiver")
    if crops_last and processor.get("do_center_crop") and processor.get("crop_size"):
        size = processor["crop_size"]
    if isinstance(size, dict):
        size = size.get("shortest_edge") or size["height"]
    mean = processor.get("image_mean") or usual.mean
    std = processor.get("image_std") or usual.std
    if processor.get("do_normalize") is False:
        mean, std = 0.0, 1.0
    # Our statistics are those of pixels between 0 and 1.
    scale = 255 if processor.get("do_rescale") is False else round(255 * processor.get("rescale_factor", 1 / 255), 6)
    found = _checked(size, mean, std)
    return Preprocessing(found.size, [value / scale for value in found.mean], [value / scale for value in found.std])


def _checked(size: Any, mean: Any, std: Any, channels: int = RGB) -> Preprocessing:
    mean, std = (
        [float(value) for value in item] if isinstance(item, list) else [float(item)] * channels for item in (mean, std)
    )
    if not (int(size) > 0 and len(mean) == len(std) == channels and all(value > 0 for value in std)):
        raise ValueError(f"it needs a size, and a mean and a positive deviation for each of {channels} channels")
    return Preprocessing(int(size), mean, std)


def _damaged(folder: ModelFolder, name: str, error: Exception) -> UserError:
    return UserError(f"The {name} of {folder} has a value that makes no sense ({brief(error)}).\nCheck that file.")


def _exported_preprocessing(path: Path) -> Preprocessing | None:
    """Return the preprocessing of one of our exports. Another program's file has no sidecar, or a foreign one."""
    try:
        content = read_sidecar(path)
        if content["sslrun_export"] <= RGB_FORMAT:
            return _checked(content["size"], content["mean"], content["std"])
    except LaterSidecar:
        raise
    except (UserError, ValueError, KeyError, TypeError):
        return None
    # Without its pixel format, such an export would silently get other values than it was trained on.
    pixel_format = pixel_format_in(content, path)
    try:
        known = _checked(content["size"], content["mean"], content["std"], pixel_format.channel_count)
    except (ValueError, KeyError, TypeError) as error:
        raise damaged_sidecar(path, brief(error)) from None
    return dataclasses.replace(known, pixel_format=pixel_format)
