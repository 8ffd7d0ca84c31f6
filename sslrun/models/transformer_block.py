"""One block of a Vision Transformer, with timm's parameter names."""

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.models.config import HEAD_WIDTH
from sslrun.models.positions import Rotation, rotated


class Attention(nn.Module):
    def __init__(self, width: int, head_width: int, qkv_bias: str = "all") -> None:
        super().__init__()
        self._head_width = head_width
        self.qkv = nn.Linear(width, 3 * width, bias=qkv_bias == "all")
        self.q_bias = self.v_bias = None
        if qkv_bias == "query_value":
            self.q_bias = nn.Parameter(torch.zeros(width))
            self.v_bias = nn.Parameter(torch.zeros(width))
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor, first_only: bool = False, rotation: Rotation | None = None) -> Tensor:
        qkv = self.qkv(tokens)
        if self.q_bias is not None and self.v_bias is not None:
            qkv = qkv + torch.cat([self.q_bias, torch.zeros_like(self.q_bias), self.v_bias]).to(qkv.dtype)
        qkv = qkv.unflatten(2, (3, -1, self._head_width))
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()  # Each is [n, heads, tokens, head width].
        if rotation is not None:
            query = rotated(query, rotation)
            key = rotated(key, rotation)
        if first_only:
            query = query[:, :, :1]
        attended = _attend(query, key, value)
        return self.proj(attended.transpose(1, 2).flatten(2))


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if query.dtype == torch.bfloat16 and query.device.type == "cpu":
        # torch's fused kernel is two to seven times slower there.
        return ((query * query.shape[-1] ** -0.5) @ key.contiguous().mT).softmax(dim=-1) @ value
    return F.scaled_dot_product_attention(query, key, value)


class SwiGLU(nn.Module):
    """The first half of the channels gates the second."""

    def forward(self, tokens: Tensor) -> Tensor:
        gate, value = tokens.chunk(2, dim=-1)
        return F.silu(gate) * value


def _mlp(width: int, hidden: int, swiglu: bool) -> nn.Module:
    if swiglu:
        return nn.Sequential(OrderedDict(fc1=nn.Linear(width, 2 * hidden), act=SwiGLU(), fc2=nn.Linear(hidden, width)))
    return nn.Sequential(OrderedDict(fc1=nn.Linear(width, hidden), act=nn.GELU(), fc2=nn.Linear(hidden, width)))


class LayerScale(nn.Module):
    def __init__(self, width: int, start: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), start))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens * self.gamma


def _layer_scale(width: int, start: float | None) -> nn.Module:
    if start:
        return LayerScale(width, start)
    return nn.Identity()


class TransformerBlock(nn.Module):
    """Applies attention and then an MLP to tokens [n, tokens, width], each as a residual branch after a norm."""

    def __init__(
        self,
        width: int,
        head_width: int = HEAD_WIDTH,
        layer_scale: float | None = None,
        *,
        mlp_width: int | None = None,
        swiglu: bool = False,
        qkv_bias: str = "all",
        norm_eps: float = 1e-6,
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=norm_eps)
        self.attn = Attention(width, head_width, qkv_bias)
        self.ls1 = _layer_scale(width, layer_scale)
        self.norm2 = nn.LayerNorm(width, eps=norm_eps)
        self.mlp = _mlp(width, mlp_width or 4 * width, swiglu)
        self.ls2 = _layer_scale(width, layer_scale)

    def forward(self, tokens: Any, gates: Any = None, first_only: Any = False, rotation: Any = None) -> Any:
        """Transform one tensor of tokens, or a list with one tensor for each size of view.

        With a list, the other arguments and the result are lists too. FSDP gathers a block once for each call.
        """
        if isinstance(tokens, list):
            rotations = rotation or [None] * len(tokens)
            return [self._transform(*group) for group in zip(tokens, gates, first_only, rotations, strict=True)]
        return self._transform(tokens, gates, first_only, rotation)

    def _transform(self, tokens: Tensor, gates: Tensor | None, first_only: bool, rotation: Rotation | None) -> Tensor:
        """Apply both branches, scaled by `gates` [2, n, 1, 1]. With `first_only`, return just the first token."""
        branch = self.ls1(self.attn(self.norm1(tokens), first_only, rotation))
        if first_only:
            tokens = tokens[:, :1]
        if gates is not None:
            branch = branch * gates[0]
        tokens = tokens + branch
        branch = self.ls2(self.mlp(self.norm2(tokens)))
        if gates is not None:
            branch = branch * gates[1]
        return tokens + branch
