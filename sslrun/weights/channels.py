"""Lets weights for RGB images start a network with any channels."""

from collections.abc import Sequence

from torch import Tensor

from sslrun.errors import UserError
from sslrun.models.backbone import Backbone
from sslrun.models.config import RGB, ModelConfig
from sslrun.models.first_layer import first_layers
from sslrun.weights.tensor_names import Tensors
from sslrun.weights.weights import Weights


def spread_filters(filters: Tensor, channels: int, rgb_channels: Sequence[int] | None) -> Tensor:
    """Return filters [outputs, channels, height, width] in place of those for red, green and blue.

    With `rgb_channels` they compute what the given ones do on those channels, and ignore the others. Without, they
    compute what the given ones do on a grey image, which is the mean of all channels.
    """
    filters = filters.float()
    if rgb_channels is None:
        return (filters.sum(dim=1, keepdim=True) / channels).repeat(1, channels, 1, 1)
    spread = filters.new_zeros(len(filters), channels, *filters.shape[2:])
    for colour, channel in enumerate(rgb_channels):
        spread[:, channel] += filters[:, colour]  # One channel may stand for several colours.
    return spread


def fit_channels(
    tensors: Tensors, backbone: Backbone, weights: Weights, model: ModelConfig, image_size: int
) -> list[str]:
    """Give the first layer in `tensors` the model's channels, and return a note for the report if that changed it."""
    if weights.has_own_bands or not model.changes_rgb_filters:
        return []
    names = {module: name for name, module in backbone.plain().named_modules()}
    layers = first_layers(backbone, image_size)
    kernels = [f"{names.get(layer)}.weight" for layer in layers]
    for_rgb = [name for name in kernels if name in tensors and tensors[name].shape[1:2] == (RGB,)]
    if not layers and (model.in_channels == RGB or _has_other_shapes(tensors, backbone)):
        raise UserError(
            f"{weights.path} does not fit the backbone's {model.in_channels} channels, and the backbone begins with no "
            "convolution of the images whose filters could be moved to them.\n"
            "Choose another model, or give it the bands for red, green and blue, in that order, in data.channels."
        )
    if not for_rgb:
        return []
    for name in for_rgb:
        tensors[name] = spread_filters(tensors[name], model.in_channels, model.rgb_channels)
    weights.has_new_channels = model.in_channels != RGB
    # By name, because timm may not be installed.
    if weights.has_new_channels and any("StdConv" in type(layer).__name__ for layer in layers):
        weights.warnings.append(
            "The first layer standardises its filters over all channels, so the network does not start as the "
            "published one. For that, give it three bands with data.channels=rgb."
        )
    if model.in_channels == 1:
        return ["The filters for red, green and blue all read the one channel."]
    if model.rgb_channels is not None:
        return [f"The filters for red, green and blue read channels {model.rgb_channels} of {model.in_channels}."]
    return [
        f"The filters for red, green and blue all read the mean of the {model.in_channels} channels. "
        "If the images have those colours, name them in data.rgb_bands."
    ]


def _has_other_shapes(tensors: Tensors, backbone: Backbone) -> bool:
    state = backbone.plain().state_dict()
    return any(tensors[name].shape != state[name].shape for name in tensors.keys() & state.keys())


def require_channels(tensors: Tensors, state: Tensors, model: ModelConfig, what: str) -> None:
    """Refuse tensors that differ from the backbone's `state` in nothing but the channels of the first layer."""
    differing = [name for name in state if name in tensors and tensors[name].shape != state[name].shape]
    if not differing or not all(_differs_in_channels(tensors[name], state[name], model) for name in differing):
        return
    count = tensors[differing[0]].shape[1]
    raise UserError(
        f"The network gets {model.in_channels} channels, and the first layer of {what} takes {count}.\n"
        f"Give it images with those bands, or choose them with data.channels=[...]. For a file whose model sslrun "
        f"does not recognise, also add model.in_channels={count}. Only RGB weights can start other channels."
    )


def _differs_in_channels(found: Tensor, wanted: Tensor, model: ModelConfig) -> bool:
    if not found.ndim == wanted.ndim == 4:
        return False
    return wanted.shape == (len(found), model.in_channels, *found.shape[2:])
