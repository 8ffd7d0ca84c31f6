from dataclasses import dataclass

from sslrun.settings import setting


@dataclass
class ModelConfig:
    name: str = setting("The backbone; `model=NAME` sets it.")


@dataclass
class ConvNetConfig(ModelConfig):
    width: int = setting("Channels of the first layer; each further layer doubles them.", 32, at_least=1)


@dataclass
class ResNetConfig(ModelConfig):
    stem: str = setting(
        "`small` is a 3x3 convolution without stride or pooling, which `auto` takes up to 64 pixels.",
        "auto",
        choices=("auto", "small", "standard"),
    )
    zero_init_residual: bool = setting("Start each residual branch at zero.", False)


@dataclass
class ViTConfig(ModelConfig):
    patch_size: int | None = setting(
        "Side of a patch in pixels; null is 4 up to 32 pixels, 8 up to 96 and 16 above.", None, at_least=1
    )
    depth: int = setting("Transformer blocks.", 12, at_least=1)
    width: int | None = setting(
        "Of a token, a multiple of the 64 of one head; null is 192, 384 or 768 by name.", None, at_least=64
    )
    registers: int = setting("Further tokens without a position, as in DINOv2.", 0, at_least=0)
    layer_scale: float | None = setting("Starting factor of each residual branch; null is none.", None, above=0)
    drop_path: float = setting("Stochastic depth, rising to this at the last block.", 0.0, at_least=0, below=1)


MODEL_CONFIGS: dict[str, type[ModelConfig]] = {
    "convnet": ConvNetConfig,
    "resnet18": ResNetConfig,
    "resnet50": ResNetConfig,
    "vit_tiny": ViTConfig,
    "vit_small": ViTConfig,
    "vit_base": ViTConfig,
}
