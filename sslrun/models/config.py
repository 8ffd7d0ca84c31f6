from dataclasses import dataclass

from sslrun.errors import UserError, not_an_option
from sslrun.plugins import is_plugin, plugin_class
from sslrun.settings import setting

PRETRAINED = "pretrained"


@dataclass
class _Named:
    name: str = setting("The backbone; `model=NAME` sets it.")


@dataclass(kw_only=True)  # So that a subclass may add keys without a default.
class ModelConfig(_Named):
    weights: str | None = setting(
        "Start from these: a file, a run folder, a checkpoint folder, or `pretrained` to download the model's own.",
        None,
        text=True,
    )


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


def backbone_plugin(name: str) -> type:
    from sslrun.models.backbone import Backbone  # Imports torch.

    return plugin_class("model.name", name, Backbone)


def model_schema(name: str) -> type[ModelConfig]:
    if not is_plugin(name):
        if name not in MODEL_CONFIGS:
            raise not_an_option("model", name, MODEL_CONFIGS)
        return MODEL_CONFIGS[name]
    schema = getattr(backbone_plugin(name), "Config", None)
    if not (isinstance(schema, type) and issubclass(schema, ModelConfig) and "__dataclass_fields__" in vars(schema)):
        raise UserError(f"model.name={name}: its Config must be a @dataclass that extends ModelConfig.")
    return schema
