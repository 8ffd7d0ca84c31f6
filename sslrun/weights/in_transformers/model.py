"""A network as transformers holds it."""

import re
from typing import Any, NamedTuple

from torch import Tensor

from sslrun.models.config import ModelConfig


class TransformersModel(NamedTuple):
    class_name: str
    config: dict[str, Any]
    """These are the keys of config.json, with `model_type`."""
    tensors: dict[str, Tensor]
    model: ModelConfig
    """These keys build a backbone of sslrun that takes the tensors back."""
    features: str = "pooler_output.flatten(1)"
    """This part of the model's output is the backbone's."""


def renamed(tensors: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    """Return the tensors with each pattern of `names` replaced, from the first to the last."""
    result = {}
    for name, tensor in tensors.items():
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        result[name] = tensor
    return result
