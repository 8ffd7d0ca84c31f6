"""A ResNet from any library as transformers' ResNetModel."""

from torch import nn

from sslrun.models.config import ModelConfig
from sslrun.weights.in_transformers.model import TransformersModel, renamed

_RESNET = {
    r"^conv1\.": "embedder.embedder.convolution.",
    r"^bn1\.": "embedder.embedder.normalization.",
    **{rf"^layer{stage + 1}\.": f"encoder.stages.{stage}.layers." for stage in range(4)},
    **{rf"\.conv{layer + 1}\.": f".layer.{layer}.convolution." for layer in range(3)},
    **{rf"\.bn{layer + 1}\.": f".layer.{layer}.normalization." for layer in range(3)},
    r"\.downsample\.0\.": ".shortcut.convolution.",
    r"\.downsample\.1\.": ".shortcut.normalization.",
}

_PARTS_OF_A_PLAIN_RESNET = {
    *("ResNet", "Sequential", "BasicBlock", "Bottleneck", "Conv2d", "BatchNorm2d", "ReLU", "MaxPool2d"),
    *("Identity", "DropPath", "KeyedDrop", "SelectAdaptivePool2d", "AdaptiveAvgPool2d", "Flatten"),
}
"""These name the classes in torchvision's and in timm's. Any other makes a variant that transformers lacks."""


def native_resnet(network: nn.Module, model: ModelConfig) -> TransformersModel | None:
    """Return the network as a ResNetModel, or None if it is no plain ResNet."""
    if not _is_plain_resnet(network):
        return None
    tensors = dict(network.state_dict())
    last_norm = "bn3" if "layer1.0.bn3.weight" in tensors else "bn2"
    stages = [f"layer{number}" for number in range(1, 5)]
    config = {
        "model_type": "resnet",
        "embedding_size": len(tensors["bn1.weight"]),
        "hidden_sizes": [len(tensors[f"{stage}.0.{last_norm}.weight"]) for stage in stages],
        "depths": [len(list(network.get_submodule(stage).children())) for stage in stages],
        "layer_type": "bottleneck" if last_norm == "bn3" else "basic",
    }
    return TransformersModel("ResNetModel", config, renamed(tensors, _RESNET), model)


def _is_plain_resnet(network: nn.Module) -> bool:
    """Return whether this is a ResNet as He et al. and transformers have it, from whichever library."""
    modules = dict(network.named_modules())
    parts = {type(module).__name__ for module in modules.values()}
    if type(network).__name__ != "ResNet" or not {"MaxPool2d", "AdaptiveAvgPool2d"} <= parts:
        return False
    if not parts <= _PARTS_OF_A_PLAIN_RESNET or not isinstance(modules.get("conv1"), nn.Conv2d):
        return False
    return all(_is_plain_layer(name, module) for name, module in modules.items())


def _is_plain_layer(name: str, layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Conv2d):
        return True
    if name.endswith(".conv3") and layer.out_channels != 4 * layer.in_channels:
        return False
    if ".downsample." in name and layer.kernel_size != (1, 1):
        return False
    return layer.groups == 1 and layer.dilation == (1, 1)
