import abc
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from sslrun.errors import UserError
from sslrun.models.config import RGB, ModelConfig
from sslrun.models.sync_batchnorm import running_statistics, statistics_kept


class NoFeatureMaps(UserError):
    """The backbone gives one vector for each image, and no more."""


class Backbone(nn.Module, abc.ABC):
    """Maps each image to one feature vector. A user's subclass is built as `Class(config, image_size)`."""

    Config: ClassVar[type[ModelConfig]] = ModelConfig
    feature_dim: int
    in_channels = RGB
    """The images have this many channels. sslrun sets it to `config.in_channels` once the backbone is built."""
    smallest_side = 1
    """No view may be smaller than this. It is the patch size, if the backbone has one."""

    @abc.abstractmethod
    def forward(self, images: Tensor, keys: np.ndarray | None = None) -> Tensor:
        """Map images [n, channels, side, side] to [n, feature_dim]. Random choices about a row follow from its key."""

    def feature_maps(self, images: Tensor, layers: Sequence[int] | None = None) -> list[Tensor]:
        """Return a map [n, width, rows, columns] for each of `layers`, by default for the last one.

        The images need not be square. Layers are a transformer's blocks or a convnet's stages, counted from 0 or, if
        negative, from the end. A backbone may leave this out, and then serves all that needs no patch features.
        """
        raise no_feature_maps(self)

    def features_and_map(self, images: Tensor, keys: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """Return the features [n, feature_dim] and the last feature map [n, width, rows, columns], also in training.

        sslrun's own backbones take both from one pass. For any other, this calls `forward` and `feature_maps`.
        """
        features = self(images, keys)
        with statistics_kept(running_statistics(self)):
            return features, self.feature_maps(images)[-1]

    @abc.abstractmethod
    def units(self) -> list[nn.Module]:
        """Return the blocks that are sharded, recomputed and compiled one by one, from input to output.

        Every forward calls each.
        """

    def plain(self) -> nn.Module:
        """Return the module whose tensors have the names that they have in weights files."""
        return self


def no_feature_maps(network: nn.Module) -> NoFeatureMaps:
    return NoFeatureMaps(
        f"{type(network).__name__} gives no patch features.\n"
        "Give the backbone a method feature_maps(images, layers=None) that returns a list of "
        "[n, width, rows, columns], or choose another model."
    )


def layer_numbers(layers: Sequence[int] | None, count: int) -> list[int]:
    """Return the argument `layers` of `feature_maps` as numbers from 0, for a backbone with `count` layers."""
    if layers is None:
        return [count - 1]
    for layer in layers:
        if not -count <= layer < count:
            raise UserError(
                f"The backbone has {count} layers with a feature map, so there is no layer {layer}.\n"
                f"Count from 0 to {count - 1}, or from -1 for the last."
            )
    return [layer % count for layer in layers]


def maps_of_stages(stages: Sequence[nn.Module], images: Tensor, layers: Sequence[int] | None) -> list[Tensor]:
    """Pass the images through one stage after the other, and return the outputs that `layers` asks for."""
    numbers = layer_numbers(layers, len(stages))
    maps = {}
    hidden = images
    for number, stage in enumerate(stages):
        hidden = stage(hidden)
        if number in numbers:
            maps[number] = hidden
    return [maps[number] for number in numbers]


def features_and_output(network: nn.Module, layer: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """Call a network that needs no keys, and return its features and what one of its layers gave on the way."""
    outputs = []
    with layer.register_forward_hook(lambda _, inputs, output: outputs.append(output)):
        features = network(images)
    return features, outputs[-1]


def overrides(backbone: Backbone, base: type[Backbone]) -> bool:
    """Return whether a subclass of `base` computes its features or its maps in a way of its own."""
    return type(backbone).forward is not base.forward or type(backbone).feature_maps is not base.feature_maps


def units_of(root: nn.Module) -> list[nn.Module]:
    return [unit for module in root.modules() if isinstance(module, Backbone) for unit in module.units()]
