"""Holds the backbone near the network that it started as, so that its dense features survive.

The loss compares the two networks' features of an image, and the similarities between its patches (Gram anchoring:
Siméoni et al., "DINOv3", 2025). The anchor listens to the method's first pass through the backbone. So it works with
every method, and the backbone runs no pass for it.
"""

import copy
import logging
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.adapt.config import AdaptConfig
from sslrun.data.batch import Batch
from sslrun.methods.base import EXTRA_LOSS, Method, Outputs
from sslrun.models.backbone import Backbone
from sslrun.models.lora import remove_adapters
from sslrun.models.vit import VisionTransformer

log = logging.getLogger(__name__)


class Encoded(NamedTuple):
    features: Tensor
    """The features are [n, width]."""
    patches: Tensor | None
    """The patch features are [n, patches, any width], if the backbone has any."""


def anchor_loss(now: Encoded, start: Encoded, feature_weight: float) -> Tensor:
    """Return the mean over the images of the Gram matrices' mean squared difference and the cosine distance."""
    with torch.autocast(now.features.device.type, enabled=False):
        cosines = (_unit_length(now.features) * _unit_length(start.features)).sum(dim=1)
        loss = feature_weight * (1 - cosines).mean()
        # A method that shows the backbone only some patches has nothing to compare them with.
        if now.patches is None or start.patches is None or now.patches.shape != start.patches.shape:
            return loss
        x = _unit_length(now.patches)
        a = _unit_length(start.patches)
        return loss + F.mse_loss(x @ x.mT, a @ a.mT)


def _unit_length(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.to(torch.promote_types(vectors.dtype, torch.float32)), dim=-1)


class _FirstCall:
    """Keeps the arguments and the result of a module's first call while it listens."""

    def __init__(self, module: nn.Module) -> None:
        self._listening = False
        self._call: tuple[tuple[Any, ...], Any] | None = None
        module.register_forward_hook(self._hear, with_kwargs=True)

    def listen(self) -> None:
        self._listening = True
        self._call = None

    def take(self) -> tuple[tuple[Any, ...], Any] | None:
        """Stop listening, and return the call, or None if there was none."""
        call = self._call
        self._listening = False
        self._call = None
        return call

    def _hear(self, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], result: Any) -> None:
        if not self._listening:
            return
        self._listening = False
        if isinstance(result, list):
            # A ViT's block got one group of tokens for each size of view, and the global views come first.
            arguments = tuple(groups[0] for groups in arguments)
            result = result[0]
        self._call = (*arguments, *keywords.values()), result


class Anchor(nn.Module):
    """Holds the frozen starting network, and adds its loss to the outputs of the method's training passes."""

    def __init__(self, config: AdaptConfig, backbone: Backbone) -> None:
        super().__init__()
        self._config = config
        self.network: Any = copy.deepcopy(backbone).requires_grad_(False).eval()
        remove_adapters(self.network)
        self._calls: list[_FirstCall] = []
        self._has_warned = False

    def train(self, mode: bool = True) -> "Anchor":
        return self

    def attach(self, method: Method) -> None:
        method.add_module("adapt_anchor", self)
        method.register_forward_pre_hook(self._before_pass)
        method.register_forward_hook(self._after_pass)

    def encode_both(self, backbone: Any, calls: list[Any]) -> tuple[Encoded, Encoded]:
        """Return what the backbone made of the images in the `calls` that were heard, and what the start makes."""
        raise NotImplementedError

    def _before_pass(self, method: nn.Module, arguments: tuple[Any, ...]) -> None:
        if method.training:
            for call in self._calls:
                call.listen()

    def _after_pass(self, method: nn.Module, arguments: tuple[Batch, ...], outputs: Outputs) -> Outputs:
        calls = [call.take() for call in self._calls]
        if any(call is None for call in calls):
            if method.training and not self._has_warned:
                self._has_warned = True
                log.warning("The method does not call its backbone's forward, so adapt.anchor has no effect.")
            return outputs
        now, start = self.encode_both(method.backbone, calls)
        loss = self._config.anchor * anchor_loss(now, start, self._config.anchor_feature_weight)
        return outputs | {EXTRA_LOSS: loss.repeat(len(arguments[0]))}


class _GeneralAnchor(Anchor):
    """Runs the whole starting network. The patch features are the output of the last block."""

    def __init__(self, config: AdaptConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        self._calls = [_FirstCall(module) for module in (backbone, *backbone.units()[-1:])]
        self._own_calls = [_FirstCall(block) for block in self.network.units()[-1:]]

    def encode_both(self, backbone: Any, calls: list[Any]) -> tuple[Encoded, Encoded]:
        (arguments, features), *block_calls = calls
        if isinstance(features, tuple):  # The call was that of `features_and_map`.
            features = features[0]
        images = next(argument for argument in arguments if isinstance(argument, Tensor))
        for call in self._own_calls:
            call.listen()
        with torch.no_grad():
            start_features = self.network(images)
        own_block_calls = [call.take() for call in self._own_calls]
        return self._encoded(features, block_calls), self._encoded(start_features, own_block_calls)

    def _encoded(self, features: Tensor, block_calls: list[Any]) -> Encoded:
        if not block_calls:
            return Encoded(features, None)
        _, output = block_calls[0]
        if not isinstance(output, Tensor) or output.ndim not in (3, 4):
            return Encoded(features, None)
        width = features.shape[1]
        has_channels_last = output.ndim == 3 or (output.shape[3] == width and output.shape[1] != width)
        if not has_channels_last:
            output = output.movedim(1, 3)
        return Encoded(features, output.flatten(1, -2))


class _ViTAnchor(Anchor):
    """Holds only the blocks from the first that trains. Up to there, the backbone's own pass is the start's too."""

    def __init__(self, config: AdaptConfig, backbone: VisionTransformer, blocks: int) -> None:
        super().__init__(config, backbone)
        backbone.skips_unused_tokens = False
        self._shares_the_stem = config.name != "full" and not config.first_layer
        entry: nn.Module = backbone.patch_embed
        if self._shares_the_stem:
            entry = backbone.blocks[-blocks]
            self.network.blocks = self.network.blocks[-blocks:]
            del self.network.patch_embed, self.network.pos_embed
        self._calls = [_FirstCall(entry), _FirstCall(backbone.blocks[-1])]

    def encode_both(self, backbone: Any, calls: list[Any]) -> tuple[Encoded, Encoded]:
        (arguments, _), (_, tokens) = calls
        with torch.no_grad():
            start = self._encode_with_the_start(arguments)
        return Encoded(*backbone.outputs_of(tokens)), start

    def _encode_with_the_start(self, arguments: tuple[Any, ...]) -> Encoded:
        if not self._shares_the_stem:
            return Encoded(*self.network.tokens(arguments[0], None))
        tokens, _, _, rotation = arguments
        for block in self.network.blocks:
            tokens = block(tokens, None, False, rotation)
        return Encoded(*self.network.outputs_of(tokens))


def attach_anchor(config: AdaptConfig, method: Method, blocks: int) -> None:
    """Anchor the method's backbone, of which the last `blocks` train, to the weights that it has now."""
    backbone = method.backbone
    if type(backbone) is VisionTransformer:
        _ViTAnchor(config, backbone, blocks).attach(method)
    else:
        _GeneralAnchor(config, backbone).attach(method)
