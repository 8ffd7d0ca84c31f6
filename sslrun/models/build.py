import torch

from sslrun.models.backbone import Backbone
from sslrun.models.config import ConvNetConfig, ModelConfig, ResNetConfig, ViTConfig, backbone_plugin
from sslrun.models.convnet import ConvNet
from sslrun.models.vit import VisionTransformer
from sslrun.plugins import is_plugin


def build_backbone(config: ModelConfig, image_size: int) -> Backbone:
    if is_plugin(config.name):
        return backbone_plugin(config.name)(config, image_size)
    if isinstance(config, ConvNetConfig):
        return ConvNet(config)
    if isinstance(config, ViTConfig):
        return VisionTransformer(config, image_size)
    assert isinstance(config, ResNetConfig)
    from sslrun.models.resnet import ResNet  # Importing torchvision takes a second.

    return ResNet(config, image_size)


def outline(config: ModelConfig, image_size: int) -> Backbone:
    """For its names and shapes: without storage, unless the model computes with its tensors while it is built."""
    try:
        with torch.device("meta"):
            return build_backbone(config, image_size)
    except (RuntimeError, NotImplementedError, TypeError):
        return build_backbone(config, image_size).to("meta")
