"""`model.weights=pretrained`: the libraries download their own weights, into their own caches."""

import dataclasses
from typing import Any

import torch

from sslrun.errors import UserError, brief
from sslrun.models.config import PRETRAINED, LibraryConfig, ModelConfig, ResNetConfig
from sslrun.weights.preprocessing import Preprocessing
from sslrun.weights.weights import Weights


def download(model: ModelConfig, image_size: int | None) -> Weights:
    if isinstance(model, LibraryConfig) and model.name == "timm":
        return _from_timm(model, image_size)
    if isinstance(model, LibraryConfig):
        return _from_torchvision(model.arch)
    if isinstance(model, ResNetConfig):
        return _from_torchvision(model.name)
    raise UserError(
        f"model={model.name} has no published weights.\n"
        "Give a file or hf://OWNER/NAME, or use model=timm or model=torchvision with model.arch."
    )


def published_preprocessing(model: ModelConfig) -> Preprocessing | None:
    """Return the preprocessing that the model's library records for its weights, without downloading them."""
    if model.weights != PRETRAINED:
        return tagged_preprocessing(model)
    from sslrun.models.libraries import timm_defaults, torchvision_weights

    if isinstance(model, LibraryConfig) and model.name == "timm":
        defaults = timm_defaults(model)
        return defaults and _preprocessing(defaults)
    if isinstance(model, LibraryConfig):
        return _torchvision_preprocessing(torchvision_weights(model.arch))
    return None


def tagged_preprocessing(model: ModelConfig) -> Preprocessing | None:
    """Return the preprocessing that a timm tag such as resnet18.a1_in1k names, for weights from a file."""
    if not (isinstance(model, LibraryConfig) and model.name == "timm" and "." in model.arch):
        return None
    from sslrun.models.libraries import timm_defaults

    return _preprocessing(timm_defaults(model))


def _preprocessing(defaults: Any) -> Preprocessing:
    return Preprocessing(defaults.input_size[-1], list(defaults.mean), list(defaults.std))


def _from_timm(model: LibraryConfig, image_size: int | None) -> Weights:
    from sslrun.models.libraries import create_in_timm, timm_defaults

    defaults = timm_defaults(model)
    if defaults is None or not defaults.has_weights:
        raise UserError(f"timm has no published weights for {model.arch}.\nSee timm.list_pretrained().")
    preprocessing = _preprocessing(defaults)
    # timm would spread the first layer over other channels by a rule of its own.
    as_published = dataclasses.replace(model, drop_path=None, in_channels=defaults.input_size[0])
    try:
        # With its classifier, or timm would let missing tensors pass.
        with torch.random.fork_rng(devices=[]):
            network, _ = create_in_timm(as_published, image_size or preprocessing.size, pretrained=True)
    except UserError:
        raise
    except Exception as error:  # Each HTTP client has its own types.
        raise _no_download(model.arch, error) from None
    source = defaults.hf_hub_id or defaults.url or model.arch
    return Weights(network.state_dict(), source, "timm's published weights", preprocessing=preprocessing)


def _from_torchvision(arch: str) -> Weights:
    from sslrun.models.libraries import torchvision_weights

    published = torchvision_weights(arch)
    try:
        tensors = published.get_state_dict(map_location="cpu", check_hash=True, weights_only=True)
    except Exception as error:
        raise _no_download(arch, error) from None
    preprocessing = _torchvision_preprocessing(published)
    return Weights(dict(tensors), published.url, f"torchvision's {published}", preprocessing=preprocessing)


def _torchvision_preprocessing(published: Any) -> Preprocessing:
    transform = published.transforms()
    return Preprocessing(transform.crop_size[0], list(transform.mean), list(transform.std))


def _no_download(arch: str, error: Exception) -> UserError:
    return UserError(
        f"Cannot download the weights of {arch}: {brief(error)}\n"
        "Fetch the file on a machine that can, and give it as model.weights=FILE."
    )
