"""Avoids a fault of torch's CPU kernels: in bf16, a strided convolution of one pixel gets a wrong weight gradient.

It holds uninitialised memory (torch 2.14). Small tiles and local views shrink to one pixel within a convnet.
"""

import torch.nn.functional as F
from torch import Tensor, nn


def pad_single_pixels(root: nn.Module) -> None:
    """Have each strided convolution take one pixel as 2 x 2 with zeros, wherever that gives the same output."""
    for layer in root.modules():
        if not isinstance(layer, nn.Conv2d) or layer.padding_mode != "zeros" or min(layer.stride) == 1:
            continue
        is_centred = layer.padding == tuple((side - 1) / 2 for side in layer.kernel_size)
        if is_centred and layer.dilation == (1, 1):
            layer.register_forward_pre_hook(_padded)


def _padded(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    if inputs[0].shape[-2:] != (1, 1):
        return None
    return F.pad(inputs[0], (0, 1, 0, 1)), *inputs[1:]
