from typing import cast

from torch import nn

from sslrun.errors import UserError
from sslrun.models.backbone import Backbone
from sslrun.models.config import ConvNetConfig, LibraryConfig, ModelConfig, ResNetConfig, ViTConfig
from sslrun.models.convnet import ConvNet
from sslrun.models.registry import backbone_plugin
from sslrun.models.vit import VisionTransformer
from sslrun.plugins import is_plugin
from sslrun.settings import editable_copy, frozen_copy


def build_backbone(config: ModelConfig, image_size: int) -> Backbone:
    """Return the untrained backbone. `sslrun.weights` loads `config.weights` into it."""
    if max(config.rgb_channels or [0]) >= config.in_channels:
        raise UserError(
            f"model.rgb_channels={config.rgb_channels} counts from 0, and model.in_channels={config.in_channels}.\n"
            "Leave out both keys, and name the colours' bands in data.rgb_bands."
        )
    backbone = _construct(config, image_size)
    backbone.in_channels = config.in_channels
    return backbone


def _construct(config: ModelConfig, image_size: int) -> Backbone:
    if is_plugin(config.name):
        return backbone_plugin(config.name)(editable_copy(config), image_size)
    if isinstance(config, ConvNetConfig):
        return ConvNet(config)
    if isinstance(config, ViTConfig):
        return VisionTransformer(config, image_size)
    if getattr(config, "stem", None) == "small_padded":
        backbone = build_backbone(frozen_copy(config, stem="small"), image_size)
        cast(nn.Conv2d, backbone.plain().conv1).padding = (2, 2)
        return backbone
    # Importing torchvision takes a second.
    from sslrun.models.libraries import TimmBackbone, TorchvisionBackbone
    from sslrun.models.resnet import ResNet

    if isinstance(config, LibraryConfig):
        if config.name == "timm":
            return TimmBackbone(config, image_size)
        return TorchvisionBackbone(config, image_size)
    assert isinstance(config, ResNetConfig)
    return ResNet(config, image_size)


def is_foreign(config: ModelConfig) -> bool:
    """Return whether the backbone is a library's or a user's.

    Its constructor may then refuse the meta device, and only a dry run tells what it can do.
    """
    return is_plugin(config.name) or isinstance(config, LibraryConfig)
