import pytest
import torch
from torch import nn

from sslrun.models.single_pixels import pad_single_pixels


@pytest.mark.parametrize(("kernel", "padding"), [(1, 0), (3, 1), (5, 2), (7, 3)])
def test_a_strided_convolution_of_one_pixel_gets_its_gradient_in_bf16(kernel, padding):
    torch.manual_seed(0)
    layer, pixels = nn.Conv2d(16, 32, kernel, 2, padding), torch.randn(16, 16, 1, 1)
    expected = layer(pixels)
    (expected_gradient,) = torch.autograd.grad(expected.square().mean(), layer.weight)
    pad_single_pixels(layer)
    for _ in range(10):
        # Memory that is freed with NaN in it shows a kernel that leaves some unwritten.
        [torch.full([size], torch.nan) for size in (1000, 2304, 4608, 10_000, 50_000)]
        with torch.autocast("cpu", torch.bfloat16):
            output = layer(pixels).float()
        (gradient,) = torch.autograd.grad(output.square().mean(), layer.weight)
        torch.testing.assert_close(output, expected, atol=0.02, rtol=0)
        torch.testing.assert_close(gradient, expected_gradient, atol=1e-3, rtol=0)
