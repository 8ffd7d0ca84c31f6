"""Applies colour operations and blur to float batches [n, 3, height, width] in [0, 1], with one parameter a sample.

Each agrees with its namesake in torchvision. On a CPU the cost is the number of passes over the
pixels, so they work in place and avoid `where` and `remainder`, which are slow there.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def luma(images: Tensor) -> Tensor:
    """Return the grey values [n, 1, height, width], with torchvision's ITU-R 601 weights."""
    red, green, blue = images.split(1, dim=1)
    return red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def blend_(images: Tensor, weights: Tensor) -> None:
    """Replace each image by a weighted sum of itself, its luma and its mean luma, with `weights` [n, 3].

    A factor f of brightness is (f, 0, 0), of saturation (f, 1 - f, 0) and of contrast (f, 0, 1 - f).
    So one call serves samples that take the three in different orders.
    """
    of_image, of_luma, of_mean = weights[:, :, None, None].split(1, dim=1)
    grey = luma(images)
    offset = grey.mean(dim=(2, 3), keepdim=True).mul_(of_mean)
    images.mul_(of_image).add_(grey.mul_(of_luma).add_(offset)).clamp_(0, 1)


def shift_hue_(images: Tensor, turns: Tensor) -> None:
    """Rotate the HSV hue by `turns` [n], keeping saturation and value."""
    red, green, blue = images.split(1, dim=1)
    high = torch.maximum(red, green).clamp_(min=blue)
    low = torch.minimum(red, green).clamp_(max=blue)
    chroma = high - low
    # Hue in sixths of a turn, from -3 to 3. The way from red around the hexagon is the sum of
    # the three ramps on it, and the larger of green and blue tells the direction.
    hue = (green - low).add_(blue - low).add_(high.sub_(red))
    hue.div_(chroma.clamp(min=torch.finfo(images.dtype).tiny)).copysign_(green - blue)
    primaries = torch.arange(0, 6, 2, device=images.device)
    offsets = (6 * turns[:, None] - primaries + 3).remainder_(6).sub_(3)
    # A channel is at `high` within one sixth of its primary, and at `low` beyond two.
    torch.add(hue, offsets[:, :, None, None], out=images)
    images.abs_().sub_(3).abs_().clamp_(1, 2)
    torch.addcmul(low.sub_(chroma), images, chroma, out=images)


def blur(images: Tensor, sigmas: Tensor, radius: int) -> Tensor:
    """Return any channels after Gaussian blur with `sigmas` [n], 2 * radius + 1 taps and reflected borders."""
    count, channels, height, width = images.shape
    taps = torch.arange(-radius, radius + 1, device=images.device, dtype=images.dtype)
    # The floor keeps far taps from becoming denormal numbers, which slow a CPU down many times.
    exponents = (-0.5 * (taps / sigmas[:, None]) ** 2).clamp_(min=-40)
    kernels = exponents.softmax(dim=1).repeat_interleave(channels, dim=0)
    planes = F.pad(images, (radius,) * 4, mode="reflect").flatten(0, 1)[None]
    planes = F.conv2d(planes, kernels[:, None, None, :], groups=count * channels)
    planes = F.conv2d(planes, kernels[:, None, :, None], groups=count * channels)
    return planes.view(count, channels, height, width)


def solarize(images: Tensor) -> Tensor:
    """Invert the values from 0.5 up."""
    return torch.minimum(images, 1 - images)
