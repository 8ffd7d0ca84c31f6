"""Chooses the class of transformers that holds a network."""

import dataclasses
from typing import Any

from torch import Tensor

from sslrun.models.config import RGB, LibraryConfig, ModelConfig, ViTConfig
from sslrun.models.libraries import TimmBackbone
from sslrun.models.registry import MODEL_CONFIGS
from sslrun.models.vit import VisionTransformer
from sslrun.weights.export_vit import ViT, vit_in_timm
from sslrun.weights.in_transformers.convnext import native_convnext
from sslrun.weights.in_transformers.model import TransformersModel
from sslrun.weights.in_transformers.resnet import native_resnet
from sslrun.weights.in_transformers.vits import native_vit
from sslrun.weights.load import backbone_with
from sslrun.weights.network import Network
from sslrun.weights.own_vit import timm_as_own_vit
from sslrun.weights.weights import Weights


def in_transformers(network: Network) -> TransformersModel | None:
    """Return the network as a native class, else in the wrapper around timm, or None if neither can hold it."""
    model = _in_some_class(network)
    channels = network.backbone.in_channels
    if model is None or channels == RGB or model.class_name == "TimmWrapperModel":  # Its arguments have the channels.
        return model
    return model._replace(config=model.config | {"num_channels": channels})


def _in_some_class(network: Network) -> TransformersModel | None:
    backbone = network.backbone
    if network.model.name not in MODEL_CONFIGS:  # A user's class may compute anything, whichever it extends.
        return None
    if isinstance(backbone, VisionTransformer):
        return native_vit(ViT(network)) or _wrapped_vit(network)
    plain = backbone.plain()
    native = native_resnet(plain, network.model)
    if native or not isinstance(backbone, TimmBackbone) or backbone.small_stem:
        return native
    model = network.model
    assert isinstance(model, LibraryConfig)
    native = native_convnext(plain, model) or _native_vit_of_timm(network, model)
    return native or _wrapped(model.arch, backbone.arguments, dict(plain.state_dict()), model)


def _native_vit_of_timm(network: Network, model: LibraryConfig) -> TransformersModel | None:
    """Return timm's ViT in a native class, if it computes what one of ours does."""
    size = network.preprocessing.size
    keys = timm_as_own_vit(model, size)
    if keys is None or size % keys["patch_size"]:
        return None
    own = ViTConfig(**keys)
    backbone, _ = backbone_with(Weights(dict(network.backbone.plain().state_dict()), model.arch), own, size)
    return native_vit(ViT(dataclasses.replace(network, backbone=backbone.eval(), model=own)))


def _wrapped(arch: str, arguments: dict[str, Any], tensors: dict[str, Tensor], model: ModelConfig) -> TransformersModel:
    arguments = {name: value for name, value in arguments.items() if name != "num_classes"}  # The wrapper sets it.
    config = {"model_type": "timm_wrapper", "architecture": arch, "model_args": arguments}
    return TransformersModel("TimmWrapperModel", config, tensors, model)


def _wrapped_vit(network: Network) -> TransformersModel | None:
    vit = vit_in_timm(network)
    if vit.norm_eps is not None:
        return None
    return _wrapped(vit.arch, vit.arguments, vit.tensors, vit.config)
