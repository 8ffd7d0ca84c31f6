"""Decides how a loaded network reads the images' values. A run or an export keeps what it was trained with."""

from pathlib import Path
from typing import Any

from sslrun.commands.evaluate.config import Job
from sslrun.config.schema import defaults_of
from sslrun.data.bands.settle import settle_bands
from sslrun.data.config import DataConfig
from sslrun.data.images.pixel_format import FORMAT_KEYS, PixelFormat
from sslrun.data.splits import Splits
from sslrun.settings import frozen_copy
from sslrun.weights.config import NetworkChoice
from sslrun.weights.network import Network
from sslrun.weights.sidecar import sidecar_path


def before_the_bands(choice: NetworkChoice) -> NetworkChoice:
    """Return the choice without a normalisation that cannot be checked until the images' bands are known."""
    return frozen_copy(choice, **{key: None for key in ("mean", "std") if len(getattr(choice, key) or ()) != 3})


def with_bands(job: Job, network: Network, data: DataConfig, splits: Splits) -> DataConfig:
    """Return `data` with the keys of its pixel format settled. All ranks call this together."""
    defaults = defaults_of(DataConfig)
    typed = {key: getattr(data, key) for key in FORMAT_KEYS if getattr(data, key) != defaults[key]}
    own = network.preprocessing.pixel_format
    if own is not None:
        keys = _overridden(own, typed)
    elif _was_trained_here(network) and not typed:
        keys = {"channels": "rgb"}
    else:
        keys = typed or job.about_images
    if any(getattr(job.network, key) == defaults[key] for key in ("mean", "std")):
        keys = keys | {"estimate_normalization": False}
    data, warnings = settle_bands(frozen_copy(data, **keys), splits.train, splits.val, bool(network.model.weights))
    splits.warnings += warnings
    return data


def _overridden(own: PixelFormat, typed: dict[str, Any]) -> dict[str, Any]:
    keys = own.keys()
    if "channels" in typed:  # The same bands lie elsewhere in these files.
        keys |= {"band_count": None, "rgb_bands": None}
    if typed.get("scaling") == "image":
        keys |= {"low": None, "high": None}
    return keys | typed


def _was_trained_here(network: Network) -> bool:
    """Return whether the network is a run or an export, as opposed to a published or an untrained one."""
    weights = network.model.weights
    return network.step is not None or bool(weights and sidecar_path(Path(weights)).exists())
