"""torchvision's and timm's models, without their classifiers."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torchvision
from torch import nn

from sslrun.errors import UserError, brief, did_you_mean
from sslrun.models.config import RGB, LibraryConfig
from sslrun.models.placeholders import placeholder_weights
from sslrun.models.resnet import replace_first_convolution, shrink_stem
from sslrun.models.wrapped import Wrapped

_UNFIT_IN_TORCHVISION = ("alexnet", "googlenet", "inception", "mnasnet", "squeezenet", "vgg")
"""They have no pooled features, or depend on more than their tensors."""

_TIMM_SIZE_ARGUMENTS: tuple[dict[str, bool], ...] = (
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
    {},
)
"""The ways in which models of a fixed size take other sizes too, as multi-crop needs. Each family knows at most one."""


class LibraryBackbone(Wrapped):
    arguments: dict[str, Any]
    """The library's constructor got these arguments, besides the name."""

    def __init__(self, config: LibraryConfig, network: nn.Module, feature_dim: int) -> None:
        self.small_stem = config.stem == "small"
        if self.small_stem:
            first = getattr(network, "conv1", None)
            if not (isinstance(first, nn.Conv2d) and first.out_channels == 64 and hasattr(network, "maxpool")):
                raise UserError(f"model.stem=small replaces a ResNet's stem, and {config.arch} has none.")
            shrink_stem(network, config.in_channels)
        super().__init__(network, feature_dim)
        self.in_channels = config.in_channels


class TorchvisionBackbone(LibraryBackbone):
    def __init__(self, config: LibraryConfig, image_size: int) -> None:
        name = torchvision_name(config.arch)
        arguments: dict[str, Any] = {}
        if name.startswith("vit"):
            arguments["image_size"] = image_size
        arguments |= config.options or {}
        with _as_user_errors(config):
            network = torchvision.models.get_model(name, **arguments)
        if config.drop_path is not None:
            _set_stochastic_depth(network, config)
        if config.in_channels != RGB:
            replace_first_convolution(network, config.in_channels)
        self.arguments = arguments
        self.head = next(head for head in ("fc", "classifier", "heads", "head") if hasattr(network, head))
        head = network.get_submodule(self.head)
        layers = list(head) if isinstance(head, nn.Sequential) else [head]
        feature_dim = next(layer.in_features for layer in layers if isinstance(layer, nn.Linear))
        # ConvNeXt's last norm and MaxViT's pooling are the first layers of the classifier.
        kept = list(itertools.takewhile(lambda layer: not isinstance(layer, nn.Linear | nn.Dropout), layers))
        self.head_layers_kept = len(kept)
        setattr(network, self.head, nn.Sequential(*kept) if kept else nn.Identity())
        super().__init__(config, network, feature_dim)


def torchvision_name(arch: str) -> str:
    """Return the model's name without its tag, or refuse a model that cannot serve as a backbone."""
    name = arch.partition(".")[0]
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise UserError(
            f"model.arch={arch} is not a model of torchvision.{did_you_mean(name, known)}\n"
            "torchvision.models.list_models() names them."
        )
    if name.startswith(_UNFIT_IN_TORCHVISION):
        raise UserError(f"torchvision's {name} cannot serve as a backbone.\nChoose another, or try model=timm.")
    return name


def torchvision_weights(arch: str) -> Any:
    versions = torchvision.models.get_model_weights(torchvision_name(arch)).__members__
    tag = arch.partition(".")[2] or "DEFAULT"
    if tag not in versions:
        raise UserError(f"model.arch={arch} has an unknown tag.\nThe tags are: {', '.join(versions)}.")
    return versions[tag]


def _set_stochastic_depth(network: nn.Module, config: LibraryConfig) -> None:
    """Scale the layers' chances so that the largest is `config.drop_path`, which only some constructors take."""
    layers = [layer for layer in network.modules() if isinstance(layer, torchvision.ops.StochasticDepth)]
    if not layers and config.drop_path:
        raise UserError(f"torchvision's {config.arch} has no stochastic depth.\nLeave out model.drop_path.")
    largest = max((layer.p for layer in layers), default=0)
    if not largest:
        return
    for layer in layers:
        layer.p *= (config.drop_path or 0) / largest


class TimmBackbone(LibraryBackbone):
    def __init__(self, config: LibraryConfig, image_size: int) -> None:
        network, self.arguments = create_in_timm(config, image_size, num_classes=0)
        if getattr(network, "drop_rate", 0) and "drop_rate" not in self.arguments:
            network.drop_rate = 0.0  # The dropout in front of the classifier, which is gone.
        classifier = network.pretrained_cfg.get("classifier") or ()
        self.classifiers = (classifier,) if isinstance(classifier, str) else tuple(classifier)
        super().__init__(config, network, getattr(network, "head_hidden_size", None) or network.num_features)


def import_timm(purpose: str) -> Any:
    try:
        import timm
    except ImportError:
        raise UserError(f"{purpose} needs timm.\nInstall it: pip install timm") from None
    return timm


def timm_defaults(config: LibraryConfig) -> Any:
    """Return timm's record of the published weights, with their size, mean and deviation."""
    timm = import_timm("model=timm")
    # A name such as hf-hub:... would download, even without weights.
    if not timm.is_model(config.arch):
        hint = did_you_mean(config.arch.partition(".")[0], timm.list_models())
        raise UserError(f"model.arch={config.arch} is not a model of timm.{hint}\ntimm.list_models() names them.")
    try:
        return timm.get_pretrained_cfg(config.arch)
    except RuntimeError:
        known = timm.list_pretrained(f"{config.arch.partition('.')[0]}.*")
        raise UserError(f"model.arch={config.arch} has an unknown tag.\ntimm has: {', '.join(known)}.") from None


def create_in_timm(config: LibraryConfig, image_size: int, **first: Any) -> tuple[Any, dict[str, Any]]:
    """Return timm's model, and the arguments that made it. `model.options` wins over those in `first`."""
    defaults = timm_defaults(config)
    timm = import_timm("model=timm")
    if config.drop_path is not None:
        first["drop_path_rate"] = config.drop_path
    if (config.options or {}).get("in_chans", config.in_channels) != config.in_channels:
        raise UserError("model.options.in_chans follows from the images.\nLeave it out. data.channels chooses bands.")
    # A few of timm's models have another default, since their published weights have.
    if config.in_channels != RGB or (defaults is not None and defaults.input_size[0] != RGB):
        first["in_chans"] = config.in_channels
    fixed = defaults is not None and defaults.fixed_input_size
    attempts = [{"img_size": image_size, **more} for more in _TIMM_SIZE_ARGUMENTS if fixed]
    with _as_user_errors(config):
        for attempt in attempts:
            arguments = first | attempt | (config.options or {})
            with contextlib.suppress(TypeError):
                return timm.create_model(config.arch, **arguments), arguments
        arguments = first | (config.options or {})
        return timm.create_model(config.arch, **arguments), arguments


def takes_size(config: LibraryConfig, size: int, published: int) -> bool:
    """Return whether timm's model works at `size` with its tensors for `published`. A ViT's positions are resized."""
    defaults = timm_defaults(config)
    if defaults is not None and defaults.min_input_size and size < defaults.min_input_size[-1]:
        return False
    shapes = []
    for side in (size, published):
        with placeholder_weights():
            network, _ = create_in_timm(config, side, num_classes=0)
        shapes.append({name: tensor.shape for name, tensor in network.state_dict().items() if name != "pos_embed"})
    return shapes[0] == shapes[1]


@contextlib.contextmanager
def _as_user_errors(config: LibraryConfig) -> Iterator[None]:
    for name in {"pretrained", "weights", "checkpoint_path", "num_classes"} & set(config.options or ()):
        raise UserError(f"model.options.{name} is set by sslrun.\nFor weights, use model.weights.")
    try:
        yield
    except (TypeError, ValueError, AssertionError, RuntimeError, KeyError, IndexError, ZeroDivisionError) as error:
        raise UserError(
            f"{config.name} cannot build {config.arch}: {brief(error)}\nCheck model.options and data.size."
        ) from None
