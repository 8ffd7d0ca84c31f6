"""The Vision Transformer (Dosovitskiy et al., 2021), with timm's parameter names."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.errors import UserError
from sslrun.models.backbone import Backbone, layer_numbers
from sslrun.models.config import ViTConfig, in_whole_patches
from sslrun.models.heads import initialize_linears
from sslrun.models.positions import Rotation, resized_positions, rotary_angles
from sslrun.models.positions import sincos_positions as sincos_positions
from sslrun.models.transformer_block import TransformerBlock as TransformerBlock
from sslrun.runtime.hardware import send
from sslrun.seeding import Stream, keyed_uniform, uniform

KeyedImages = tuple[Tensor, np.ndarray | None]
"""Images of one size, and each row's random key."""


class _Embedded(NamedTuple):
    """Holds the tokens that enter the first block, and what every block needs beside them."""

    tokens: Tensor
    keys: np.ndarray | None
    rotation: Rotation | None


def take_tokens(tokens: Tensor, places: Tensor) -> Tensor:
    """Return each sample's `tokens` [n, tokens, width] at its own indices `places` [n, count]."""
    return tokens.gather(1, places[..., None].expand(-1, -1, tokens.shape[2]))


def _default_patch_size(image_size: int) -> int:
    if image_size <= 32:
        return 4
    if image_size <= 96:
        return 8
    return 16


class VisionTransformer(Backbone):
    """The feature is the class token after the last norm, or with `model.pooling=mean` the mean of the patches."""

    skips_unused_tokens = True
    """In `forward`, the last block computes only the class token, which saves about a fifteenth of the work."""
    loaded_mask_token: Tensor | None = None
    """This is the mask token [width] that came with `model.weights`, for a method that masks patches."""

    def __init__(self, config: ViTConfig, image_size: int) -> None:
        super().__init__()
        config.check()
        self.feature_dim = width = config.token_width
        self.in_channels = config.in_channels
        self.heads = config.head_count
        patch = config.patch_size or _default_patch_size(image_size)
        if image_size % patch:
            raise UserError(
                f"data.size={image_size} is not a multiple of model.patch_size={patch}.\n"
                f"Try data.size={in_whole_patches(image_size, patch)}"
                + ("." if config.weights else ", or another patch size.")
            )
        self.patch_size = self.smallest_side = patch
        self._config = config
        self._leading = 1 + config.registers
        self._drop_chances = np.linspace(config.drop_path, 0, config.depth)[::-1]
        if config.drop_path_uniform:
            self._drop_chances = np.full(config.depth, config.drop_path)
        grid = config.position_grid or image_size // patch
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.reg_token = nn.Parameter(torch.zeros(1, config.registers, width)) if config.registers else None
        self.pos_embed = None
        if config.rope_base is None:
            self.pos_embed = nn.Parameter(torch.zeros(1, 1 + grid**2, width), requires_grad=not config.sincos)
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(config.in_channels, width, patch, patch)))
        self.blocks = nn.ModuleList(
            TransformerBlock(
                width,
                width // self.heads,
                config.layer_scale,
                mlp_width=config.mlp_width,
                swiglu=config.swiglu,
                qkv_bias=config.qkv_bias,
                norm_eps=config.norm_eps,
            )
            for _ in range(config.depth)
        )
        self.norm = nn.LayerNorm(width, eps=config.norm_eps)
        for token in (self.cls_token, self.reg_token):
            if token is not None:
                nn.init.normal_(token, std=1e-6)
        if self.pos_embed is not None and config.sincos:
            self.pos_embed[0, 1:] = sincos_positions(grid, width, self.pos_embed)
        elif self.pos_embed is not None:
            nn.init.normal_(self.pos_embed, std=0.02)
        initialize_linears(self.blocks)
        if config.init in ("dino", "mae"):
            nn.init.normal_(self.cls_token, std=0.02)
        if config.init in ("mae", "moco_v3"):
            self._initialize_by_xavier(as_moco_v3=config.init == "moco_v3")

    def _initialize_by_xavier(self, as_moco_v3: bool) -> None:
        """Treat the patch projection as a linear layer. MoCo v3 also takes queries, keys and values as three."""
        projection = cast(nn.Conv2d, self.patch_embed.proj)
        nn.init.xavier_uniform_(projection.weight.view(self.feature_dim, -1))
        if as_moco_v3 and projection.bias is not None:
            nn.init.zeros_(projection.bias)
        for name, layer in self.blocks.named_modules():
            if isinstance(layer, nn.Linear):
                # Three square layers have twice the variance of one that is three times as wide.
                gain = math.sqrt(2) if as_moco_v3 and name.endswith(".qkv") else 1.0
                nn.init.xavier_uniform_(layer.weight, gain)

    def forward(self, images: Tensor, keys: np.ndarray | None = None) -> Tensor:
        return self.features_of_sizes([(images, keys)])[0]

    def features_of_sizes(self, groups: Sequence[KeyedImages]) -> list[Tensor]:
        """Return the features [n, width] of each group of images. All groups go through a block in one call."""
        embedded = [self._embed(images, keys) for images, keys in groups]
        transformed = self._transform(embedded, [self._needs_class_only] * len(groups))
        return [self._feature(tokens) for tokens in transformed]

    def feature_maps(self, images: Tensor, layers: Sequence[int] | None = None) -> list[Tensor]:
        """Return [n, width, rows, columns] for each of the blocks in `layers`, by default for the last.

        Each map has passed the last norm. No branch is dropped, and pixels beyond the last whole patch are left out.
        """
        wanted = layer_numbers(layers, len(self.blocks))
        grid = (images.shape[2] // self.patch_size, images.shape[3] // self.patch_size)
        tokens, _, rotation = self._embed(images, keys=None)
        maps = {}
        for number, block in enumerate(self.blocks):
            tokens = block(tokens, None, False, rotation)
            if number in wanted:
                maps[number] = self.norm(tokens[:, self._leading :]).transpose(1, 2).unflatten(2, grid)
        return [maps[number] for number in wanted]

    def features_and_map(self, images: Tensor, keys: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        # The anchor listens to this class's blocks, and to a subclass's `forward`.
        if type(self) is not VisionTransformer:
            return super().features_and_map(images, keys)
        features, patches = self.tokens(images, keys)
        grid = (images.shape[2] // self.patch_size, images.shape[3] // self.patch_size)
        return features, patches.transpose(1, 2).unflatten(2, grid)

    def tokens(
        self,
        images: Tensor,
        keys: np.ndarray | None,
        visible: Tensor | None = None,
        replace: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the features [n, width] and the patch tokens [n, patches, width].

        Only the patches at the places in `visible` [n, count] take part. `replace` may alter the embedded
        patches before they get their positions.
        """
        features, patches, _ = self.tokens_with_other_sizes(images, keys, [], visible, replace)
        return features, patches

    def tokens_with_other_sizes(
        self,
        images: Tensor,
        keys: np.ndarray | None,
        others: Sequence[KeyedImages],
        visible: Tensor | None = None,
        replace: Callable[[Tensor], Tensor] | None = None,
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the two results of `tokens` and that of `features_of_sizes(others)`, with one call of each block."""
        embedded = [self._embed(images, keys, visible, replace)]
        embedded += [self._embed(other_images, other_keys) for other_images, other_keys in others]
        transformed = self._transform(embedded, [False] + [self._needs_class_only] * len(others))
        features, patches = self.outputs_of(transformed[0])
        return features, patches, [self._feature(other) for other in transformed[1:]]

    def outputs_of(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features [n, width] and the patch tokens [n, patches, width] of what leaves the last block."""
        tokens = self.norm(tokens)
        patches = tokens[:, self._leading :]
        if self._config.pooling == "mean":
            return patches.mean(dim=1), patches
        return tokens[:, 0], patches

    def units(self) -> list[nn.Module]:
        return list(self.blocks)

    @property
    def _needs_class_only(self) -> bool:
        return self.skips_unused_tokens and self._config.pooling == "class"

    def _feature(self, tokens: Tensor) -> Tensor:
        """Return the feature [n, width] of the tokens that leave the last block."""
        if self._config.pooling == "mean":
            return self.outputs_of(tokens)[0]
        return self.norm(tokens[:, 0])

    def _embed(
        self,
        images: Tensor,
        keys: np.ndarray | None,
        visible: Tensor | None = None,
        replace: Callable[[Tensor], Tensor] | None = None,
    ) -> _Embedded:
        grid = self.patch_embed(images)
        rows, columns = grid.shape[2:]
        patches = grid.flatten(2).transpose(1, 2)  # [n, patches, width]
        if replace is not None:
            patches = replace(patches)
        leading: list[Tensor] = [self.cls_token]
        rotation = None
        if self.pos_embed is None:
            rotation = self._rotation(rows, columns, keys, visible)
        else:
            offset = self._config.position_offset if self.training else 0.0
            positions = resized_positions(self.pos_embed, rows, columns, self._config.position_antialias, offset)
            patches = patches + positions[:, 1:]
            leading = [self.cls_token + positions[:, :1]]
        if self.reg_token is not None:
            leading.append(self.reg_token)
        if visible is not None:
            patches = take_tokens(patches, visible)
        leading = [token.expand(images.shape[0], -1, -1) for token in leading]
        return _Embedded(torch.cat([*leading, patches], dim=1), keys, rotation)

    def _rotation(self, rows: int, columns: int, keys: np.ndarray | None, visible: Tensor | None) -> Rotation:
        base = self._config.rope_base
        assert base is not None
        angles = rotary_angles(rows, columns, self.feature_dim // self.heads, base, like=self.cls_token)
        if self.training and self._config.rope_rescale and keys is not None:
            # DINOv3 draws one factor for a rank's batch. One for each view keeps the training free of the ranks.
            exponents = 2 * keyed_uniform(keys, "sslrun.rope_rescale", 1) - 1
            angles = angles * send(self._config.rope_rescale**exponents, angles.device, angles.dtype)[..., None]
        if visible is not None:
            angles = take_tokens(angles.expand(len(visible), -1, -1), visible)
        # The class token and the registers are not turned.
        angles = F.pad(angles, (0, 0, self._leading, 0))[:, None]
        return Rotation(angles.cos(), angles.sin())

    def _transform(self, embedded: list[_Embedded], class_only: list[bool]) -> list[Tensor]:
        """Pass each group of tokens through the blocks. `embedded` is emptied, so that its tokens can be freed."""
        groups = [group.tokens for group in embedded]
        rotations = [group.rotation for group in embedded]
        gates_of_groups = [self._gates(group.keys, group.tokens) for group in embedded]
        embedded.clear()
        for number, block in enumerate(self.blocks):
            gates = [own_gates[number] for own_gates in gates_of_groups]
            first_only = [wanted and block is self.blocks[-1] for wanted in class_only]
            if len(groups) == 1:
                # A user's hook on a block expects a plain tensor.
                groups = [block(groups[0], gates[0], first_only[0], rotations[0])]
            else:
                groups = block(groups, gates, first_only, rotations)
        return groups

    def _gates(self, keys: np.ndarray | None, like: Tensor) -> list[Tensor] | list[None]:
        """Return each block's factors [2, n, 1, 1] for stochastic depth, which are 0 for a dropped branch."""
        if not (self.training and self._drop_chances.any()):
            return [None] * len(self.blocks)
        if keys is None:
            raise ValueError("Stochastic depth needs the samples' keys.")
        draws = uniform(keys, Stream.DEPTH, 2 * len(self.blocks)).T.reshape(len(self.blocks), 2, -1)
        chances = self._drop_chances[:, None, None]
        gates = send((draws >= chances) / (1 - chances), like.device, like.dtype)
        return list(gates[..., None, None])
