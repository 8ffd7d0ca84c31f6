from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn
from torchvision.models import resnet

from sslrun.data.config import SMALL_IMAGE_SIDE
from sslrun.models.backbone import Backbone, maps_of_stages
from sslrun.models.config import ResNetConfig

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
            shrink_stem(self)

    def forward(self, images: Tensor, keys: np.ndarray | None = None) -> Tensor:
        return resnet.ResNet.forward(self, images)

    def feature_maps(self, images: Tensor, layers: Sequence[int] | None = None) -> list[Tensor]:
        """The layers are the stem and the four stages, as in timm."""
        stages = [nn.Sequential(*map(self.get_submodule, names)) for names in _STAGES]
        return maps_of_stages(stages, images, layers)

    def units(self) -> list[nn.Module]:
        return [block for stage in range(1, 5) for block in self.get_submodule(f"layer{stage}").children()]


def shrink_stem(network: nn.Module) -> None:
    """Give a ResNet the stem for small images, a 3x3 convolution without stride or pooling."""
    conv = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    network.conv1 = conv
    network.maxpool = nn.Identity()
