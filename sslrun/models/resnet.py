import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models import resnet

from sslrun.data.config import SMALL_IMAGE_SIDE
from sslrun.models.backbone import Backbone, features_and_output, maps_of_stages, overrides
from sslrun.models.config import RGB, ResNetConfig

_LAYOUTS = {"resnet18": (resnet.BasicBlock, [2, 2, 2, 2]), "resnet50": (resnet.Bottleneck, [3, 4, 6, 3])}
_STAGES = (("conv1", "bn1", "relu"), ("maxpool", "layer1"), ("layer2",), ("layer3",), ("layer4",))


class ResNet(resnet.ResNet, Backbone):
    """This is torchvision's ResNet, with its parameter names and without its classifier."""

    def __init__(self, config: ResNetConfig, image_size: int) -> None:
        super().__init__(*_LAYOUTS[config.name], num_classes=1, zero_init_residual=config.zero_init_residual)
        self.feature_dim = 512 * _LAYOUTS[config.name][0].expansion
        self.fc = nn.Identity()
        self.small_stem = config.stem == "small" or (config.stem == "auto" and image_size <= SMALL_IMAGE_SIDE)
        if self.small_stem:
            shrink_stem(self, config.in_channels)
        elif config.in_channels != RGB:
            replace_first_convolution(self, config.in_channels)
        self.in_channels = config.in_channels

    def forward(self, images: Tensor, keys: np.ndarray | None = None) -> Tensor:
        return resnet.ResNet.forward(self, images)

    def feature_maps(self, images: Tensor, layers: Sequence[int] | None = None) -> list[Tensor]:
        """The layers are the stem and the four stages, as in timm."""
        stages = [nn.Sequential(*map(self.get_submodule, names)) for names in _STAGES]
        return maps_of_stages(stages, images, layers)

    def features_and_map(self, images: Tensor, keys: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        if overrides(self, ResNet):
            return super().features_and_map(images, keys)
        return features_and_output(self, self.get_submodule("layer4"), images)

    def units(self) -> list[nn.Module]:
        return [block for stage in range(1, 5) for block in self.get_submodule(f"layer{stage}").children()]


def shrink_stem(network: nn.Module, channels: int) -> None:
    """Give a ResNet the stem for small images, a 3x3 convolution without stride or pooling."""
    conv = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    network.conv1 = conv
    network.maxpool = nn.Identity()


def first_convolution(network: nn.Module) -> tuple[str, nn.Conv2d]:
    """Return the name and the layer that reads the images in a model of torchvision, each of which defines it first."""
    return next((name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d))


def replace_first_convolution(network: nn.Module, channels: int) -> None:
    """Make a model of torchvision take other channels than RGB, for which its constructors have no argument."""
    name, old = first_convolution(network)
    shape: dict[str, Any] = {"kernel_size": old.kernel_size, "stride": old.stride, "padding": old.padding}
    new = nn.Conv2d(channels, old.out_channels, bias=old.bias is not None, **shape)
    new.bias = old.bias
    with torch.no_grad():
        # The families initialise it differently, and this keeps the scale of each one's outputs.
        new.weight.normal_().mul_(old.weight.std() * math.sqrt(RGB / channels))
    network.set_submodule(name, new)
