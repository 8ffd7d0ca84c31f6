"""The functions with which a config file lets a default follow the images, the backbone or the batch."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from sslrun.config.validate import as_number
from sslrun.data.config import SMALL_IMAGE_SIDE
from sslrun.models.config import ConvNetConfig, ResNetConfig
from sslrun.models.registry import MODEL_CONFIGS


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("by_size", _by_size, replace=True)
    OmegaConf.register_new_resolver("by_model", _by_model, replace=True)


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


def _storable(value: Any) -> Any:
    if isinstance(value, list):
        return OmegaConf.create(value)  # `--resolve` cannot store a plain list.
    return value
