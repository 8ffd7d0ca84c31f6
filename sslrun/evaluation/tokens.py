"""Gives a ViT's features as DINO and DINOv2 probe them: several blocks' class tokens, and the mean of the patches."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sslrun.errors import UserError
from sslrun.models.backbone import overrides
from sslrun.models.vit import VisionTransformer
from sslrun.models.wrapped import Wrapped

_Tokens = tuple[list[Tensor], Tensor]
"""These are the class tokens [n, width] of the last blocks, and the last block's patches [n, patches, width]."""


class BlockTokens(nn.Module):
    """Joins the class tokens of the last `blocks` blocks and perhaps the mean patch, all after the ViT's last norm."""

    def __init__(self, backbone: nn.Module, blocks: int, patch_mean: bool) -> None:
        super().__init__()
        self.backbone = backbone
        self._blocks = blocks
        self._patch_mean = patch_mean
        self._read, depth, token_width = _reader(backbone)
        if blocks > depth:
            raise UserError(f"eval.last_blocks={blocks}, and the network has {depth} blocks.\nLower it.")
        self.width = (blocks + patch_mean) * token_width

    def forward(self, images: Tensor) -> Tensor:
        features, patches = self._read(self.backbone, images, self._blocks)
        if self._patch_mean:
            features.append(patches.mean(dim=1))
        return torch.cat(features, dim=1)


def _reader(backbone: nn.Module) -> tuple[Callable[[Any, Tensor, int], _Tokens], int, int]:
    """Return the function that reads this backbone's tokens, its number of blocks and a token's width."""
    # A subclass's own forward may alter the images, and the tokens would not show that.
    if isinstance(backbone, VisionTransformer) and not overrides(backbone, VisionTransformer):
        return _own_tokens, len(backbone.blocks), backbone.feature_dim
    if isinstance(backbone, Wrapped) and not overrides(backbone, Wrapped):
        network: Any = backbone.network
        if _has_timms_class_token(network):
            return _timm_tokens, len(network.blocks), network.embed_dim
        # By name, because importing torchvision takes a second.
        if type(network).__module__ == "torchvision.models.vision_transformer":
            return _torchvision_tokens, len(network.encoder.layers), network.hidden_dim
    raise UserError(
        "eval.last_blocks and eval.patch_mean need a ViT that gives the class token of each block, and this network "
        "does not.\nLeave them out, and the probe takes the network's own features."
    )


def _has_timms_class_token(network: Any) -> bool:
    if getattr(network, "cls_token", None) is None or not hasattr(network, "forward_intermediates"):
        return False
    return "return_prefix_tokens" in inspect.signature(network.forward_intermediates).parameters


def _own_tokens(vit: VisionTransformer, images: Tensor, count: int) -> _Tokens:
    with _first_tokens_of(vit.units()[-count:]) as class_tokens:
        _, patches = vit.tokens(images, keys=None)
    return [vit.norm(token) for token in class_tokens], patches


def _timm_tokens(backbone: Any, images: Tensor, count: int) -> _Tokens:
    outputs = backbone.network.forward_intermediates(
        images, indices=count, return_prefix_tokens=True, norm=True, output_fmt="NCHW", intermediates_only=True
    )
    last_map, _ = outputs[-1]
    # A distillation token or registers may follow the class token.
    return [leading[:, 0] for _, leading in outputs], last_map.flatten(2).mT


def _torchvision_tokens(backbone: Any, images: Tensor, count: int) -> _Tokens:
    encoder = backbone.network.encoder
    with _first_tokens_of(list(encoder.layers)[-count:]) as class_tokens:
        (last_map,) = backbone.feature_maps(images)
    return [encoder.ln(token) for token in class_tokens], last_map.flatten(2).mT


@contextlib.contextmanager
def _first_tokens_of(blocks: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    """Yield a list that collects the first token [n, width] of each output of these blocks."""
    tokens: list[Tensor] = []
    with contextlib.ExitStack() as hooks:
        for block in blocks:
            # A view would keep all the block's tokens in memory.
            hook = block.register_forward_hook(lambda _, inputs, output: tokens.append(output[:, 0].clone()))
            hooks.enter_context(hook)
        yield tokens
