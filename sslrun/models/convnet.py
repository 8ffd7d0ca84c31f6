from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from sslrun.models.backbone import Backbone, features_and_output, maps_of_stages, overrides
from sslrun.models.config import ConvNetConfig


class ConvNet(Backbone):
    """Applies four 3x3 conv-BN-ReLU layers and average pooling. It is small enough to pretrain on a CPU."""

    def __init__(self, config: ConvNetConfig) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        self.in_channels = config.in_channels
        channels = config.in_channels
        for number, stride in enumerate((2, 2, 1, 2)):
            width = config.width * 2**number
            conv = nn.Conv2d(channels, width, 3, stride, padding=1, bias=False)
            layer = OrderedDict(conv=conv, bn=nn.BatchNorm2d(width), relu=nn.ReLU(inplace=True))
            self.layers.append(nn.Sequential(layer))
            channels = width
        self.feature_dim = channels

    def forward(self, images: Tensor, keys: np.ndarray | None = None) -> Tensor:
        return self.layers(images).mean(dim=(2, 3))

    def feature_maps(self, images: Tensor, layers: Sequence[int] | None = None) -> list[Tensor]:
        return maps_of_stages(list(self.layers), images, layers)

    def features_and_map(self, images: Tensor, keys: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        if overrides(self, ConvNet):
            return super().features_and_map(images, keys)
        return features_and_output(self, self.layers, images)

    def units(self) -> list[nn.Module]:
        return list(self.layers)
