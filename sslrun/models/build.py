from sslrun.models.backbone import Backbone
from sslrun.models.config import ConvNetConfig, ModelConfig, ResNetConfig, ViTConfig
from sslrun.models.convnet import ConvNet
from sslrun.models.vit import VisionTransformer


def build_backbone(config: ModelConfig, image_size: int) -> Backbone:
    if isinstance(config, ConvNetConfig):
        return ConvNet(config)
    if isinstance(config, ViTConfig):
        return VisionTransformer(config, image_size)
    assert isinstance(config, ResNetConfig)
    from sslrun.models.resnet import ResNet  # Importing torchvision takes a second.

    return ResNet(config, image_size)
