"""The functions with which a config file lets a default follow the images, the backbone or the batch."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from sslrun.adapt.config import NONE
from sslrun.config.validate import as_number
from sslrun.data.config import SMALL_IMAGE_SIDE
from sslrun.models.config import ConvNetConfig, LibraryConfig, ResNetConfig
from sslrun.models.registry import MODEL_CONFIGS

_FAMILIES = {
    "vit": ("vit", "deit", "beit", "eva"),
    "resnet": ("convnet", "resnet", "resnext", "wide_resnet"),
}
"""The names of each family's models start so, in sslrun, torchvision and timm."""


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("by_size", _by_size, replace=True)
    OmegaConf.register_new_resolver("by_model", _by_model, replace=True)
    OmegaConf.register_new_resolver("by_backbone", _by_backbone, replace=True)
    OmegaConf.register_new_resolver("by_optimizer", _by_optimizer, replace=True)
    OmegaConf.register_new_resolver("by_batch", _by_batch, replace=True)


def _by_size(small: Any, large: Any, *, _root_: DictConfig) -> Any:
    """Resolve `${by_size:small,large}` by `data.size`."""
    size = as_number(_root_.data.size)
    is_small = isinstance(size, int | float) and size <= SMALL_IMAGE_SIDE
    return _storable(small if is_small else large)


def _by_model(own_convolutional: Any, other: Any, *, _root_: DictConfig) -> Any:
    """Resolve `${by_model:first,second}`, whose first value is for sslrun's own convnet and ResNets."""
    if MODEL_CONFIGS.get(str(_root_.model.name)) in (ConvNetConfig, ResNetConfig):
        return _storable(own_convolutional)
    return _storable(other)


def _by_backbone(family: str, of_family: Any, other: Any, *, _root_: DictConfig) -> Any:
    """Resolve `${by_backbone:vit,first,second}`, whose first value is for training a `vit` or a `resnet` anew."""
    architecture = str(_root_.model.name)
    if MODEL_CONFIGS.get(architecture) is LibraryConfig:
        architecture = str(OmegaConf.select(_root_, "model.arch"))
    is_member = architecture.startswith(_FAMILIES[family])
    return _storable(of_family if is_member and not _adapts(_root_) else other)


def _by_optimizer(name: str, with_it: Any, other: Any, *, _root_: DictConfig) -> Any:
    """Resolve `${by_optimizer:sgd,first,second}`, whose first value is for that `optim.name`."""
    return _storable(with_it if _root_.optim.name == name else other)


def _by_batch(limit: int, small: Any, large: Any, *, _root_: DictConfig) -> Any:
    """Resolve `${by_batch:512,first,second}`, whose second value is for training anew with a larger batch."""
    size = as_number(_root_.train.batch_size)
    is_large = isinstance(size, int | float) and size > limit
    return _storable(large if is_large and not _adapts(_root_) else small)


def _adapts(root: DictConfig) -> bool:
    """Return whether the run adapts good weights. Its defaults are measured, and do not follow the authors'."""
    return bool(OmegaConf.select(root, "model.weights")) and OmegaConf.select(root, "adapt.name") != NONE


def _storable(value: Any) -> Any:
    if isinstance(value, list):
        return OmegaConf.create(value)  # `--resolve` cannot store a plain list.
    return value
