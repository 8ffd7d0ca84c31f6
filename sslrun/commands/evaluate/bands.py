"""Decides how a loaded network reads the images' values. A run or an export keeps what it was trained with."""

from pathlib import Path
from typing import Any

from sslrun.commands.evaluate.config import Job
from sslrun.config.schema import defaults_of
from sslrun.data.bands.settle import settle_bands
from sslrun.data.config import DataConfig
from sslrun.data.images.pixel_format import FORMAT_KEYS, PixelFormat, in_words
from sslrun.data.splits import Splits
from sslrun.errors import UserError
from sslrun.models.config import RGB
from sslrun.settings import frozen_copy
from sslrun.weights.config import NetworkChoice
from sslrun.weights.network import Network
from sslrun.weights.sidecar import sidecar_path

_NORMALIZATION = ("mean", "std")


def before_the_bands(choice: NetworkChoice) -> NetworkChoice:
    """Return the choice without its normalisation, which cannot be checked until the images' bands are known."""
    return frozen_copy(choice, **dict.fromkeys(_NORMALIZATION))


def with_bands(job: Job, network: Network, data: DataConfig, splits: Splits) -> DataConfig:
    """Return `data` with its pixel format and its normalisation settled. All ranks call this together."""
    defaults = defaults_of(DataConfig)
    typed = {key: getattr(data, key) for key in FORMAT_KEYS if getattr(data, key) != defaults[key]}
    own = network.preprocessing.pixel_format
    takes_rgb = own is None and network.backbone.in_channels == RGB
    if own is not None:
        keys = _overridden(own, typed)
    elif takes_rgb and _was_trained_here(network) and not typed:
        keys = {"channels": "rgb"}
    else:
        keys = dict(typed or job.about_images)
    for key in _NORMALIZATION:
        given = getattr(job.network, key)
        if own is not None or given == defaults[key]:
            keys["estimate_normalization"] = False
        keys[key] = given or (getattr(network.preprocessing, key) if own or takes_rgb else defaults[key])
    has_rgb_weights = takes_rgb and bool(network.model.weights)
    data, warnings = settle_bands(frozen_copy(data, **keys), splits.train, splits.val, has_rgb_weights)
    if not takes_rgb:
        _require_channels(len(data.mean), network.backbone.in_channels)
    splits.warnings += warnings
    return data


def _overridden(own: PixelFormat, typed: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of the network's own format, as far as they hold beside the typed ones."""
    keys = own.keys()
    channels = typed.get("channels", keys["channels"])
    if channels != "all":
        _require_channels(RGB if channels == "rgb" else len(channels), own.channel_count)
    if channels == "rgb" and "rgb_bands" not in typed:
        return typed
    if channels != keys["channels"]:  # The same bands lie elsewhere in these files.
        keys |= {"band_count": None, "rgb_bands": None}
    if any(typed.get(key, keys[key]) != keys[key] for key in ("scaling", "window")):
        keys |= {"low": None, "high": None}
    return keys | typed


def _require_channels(given: int, taken: int) -> None:
    if given != taken:
        raise UserError(
            f"The network takes {in_words(taken)}, and the images with data.channels give {in_words(given)}.\n"
            f"Choose {taken} with data.channels, or take another network."
        )


def _was_trained_here(network: Network) -> bool:
    """Return whether the network is a run or an export, as opposed to a published or an untrained one."""
    weights = network.model.weights
    return network.step is not None or bool(weights and sidecar_path(Path(weights)).exists())
