"""The Vision Transformer (Dosovitskiy et al., 2021), with timm's parameter names."""

from collections import OrderedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.errors import UserError
from sslrun.hardware import send
from sslrun.models.backbone import Backbone
from sslrun.models.config import ViTConfig
from sslrun.seeding import Stream, uniform

_WIDTHS = {"vit_tiny": 192, "vit_small": 384, "vit_base": 768}
_HEAD_WIDTH = 64


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        # Each [n, heads, tokens, head width].
        query, key, value = self.qkv(tokens).unflatten(2, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4).unbind()
        return self.proj(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.attn = Attention(width)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(width, 4 * width), act=nn.GELU(), fc2=nn.Linear(4 * width, width))
        )

    def forward(self, tokens: Tensor, gates: Tensor | None) -> Tensor:
        """`gates` [2, n, 1, 1] scale the two branches for stochastic depth."""
        branch = self.attn(self.norm1(tokens))
        tokens = tokens + (branch if gates is None else branch * gates[0])
        branch = self.mlp(self.norm2(tokens))
        return tokens + (branch if gates is None else branch * gates[1])


class VisionTransformer(Backbone):
    """The feature is the class token after the last norm."""

    def __init__(self, config: ViTConfig, image_size: int) -> None:
        super().__init__()
        self.feature_dim = width = _WIDTHS[config.name]
        patch = config.patch_size or (4 if image_size <= 32 else 8 if image_size <= 96 else 16)
        if image_size % patch:
            raise UserError(
                f"data.size={image_size} is not a multiple of model.patch_size={patch}.\n"
                f"Try data.size={max(1, round(image_size / patch)) * patch}, or another patch size."
            )
        self.smallest_side, self._grid = patch, image_size // patch
        self._drop_chances = np.linspace(config.drop_path, 0, config.depth)[::-1]
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + self._grid**2, width))
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, width, patch, patch)))
        self.blocks = nn.ModuleList(Block(width) for _ in range(config.depth))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        nn.init.normal_(self.cls_token, std=1e-6)
        nn.init.normal_(self.pos_embed, std=0.02)
        for layer in self.blocks.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor, keys: np.ndarray | None = None) -> Tensor:
        patches = self.patch_embed(images)
        tokens = torch.cat([self.cls_token.expand(len(images), -1, -1), patches.flatten(2).transpose(1, 2)], 1)
        tokens = tokens + self._positions(*patches.shape[2:])
        for block, gates in zip(self.blocks, self._gates(keys, tokens), strict=True):
            tokens = block(tokens, gates)
        return self.norm(tokens[:, 0])

    def units(self) -> list[nn.Module]:
        return list(self.blocks)

    def _positions(self, height: int, width: int) -> Tensor:
        if height == width == self._grid:
            return self.pos_embed
        grid = self.pos_embed[0, 1:].unflatten(0, (self._grid, self._grid))
        # Resizing as two matrix products: the backward of `interpolate` is not deterministic on a GPU.
        with torch.autocast(grid.device.type, enabled=False):
            resized = torch.einsum("yh,hwc,xw->yxc", self._resizing(height), grid, self._resizing(width))
        return torch.cat([self.pos_embed[:, :1], resized.flatten(0, 1)[None]], dim=1)

    def _resizing(self, length: int) -> Tensor:
        """[length, grid]: antialiased bicubic resizing of one axis."""
        identity = torch.eye(self._grid, dtype=self.pos_embed.dtype, device=self.pos_embed.device)
        return F.interpolate(identity[None, None], (length, self._grid), mode="bicubic", antialias=True)[0, 0]

    def _gates(self, keys: np.ndarray | None, like: Tensor) -> list[Tensor] | list[None]:
        if not (self.training and self._drop_chances.any()):
            return [None] * len(self.blocks)
        if keys is None:
            raise ValueError("Stochastic depth needs the samples' keys.")
        draws = uniform(keys, Stream.DEPTH, 2 * len(self.blocks)).T.reshape(len(self.blocks), 2, -1)
        chances = self._drop_chances[:, None, None]
        return list(send((draws >= chances) / (1 - chances), like.device, like.dtype)[..., None, None])
