from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import Method, Outputs, join_views
from sslrun.methods.config import MethodConfig
from sslrun.methods.parts.draws import to_device
from sslrun.methods.parts.masks import random_patch_order
from sslrun.models.backbone import Backbone
from sslrun.models.vit import TransformerBlock, VisionTransformer, sincos_positions, take_tokens
from sslrun.schedules import Progress
from sslrun.settings import setting

_DECODER_HEAD_WIDTH = 32


@dataclass
class MAEConfig(MethodConfig):
    mask_ratio: float = setting("MAE hides this share of the patches from the encoder.", above=0, below=1)
    decoder_heads: int = setting("MAE's decoder has this many attention heads, and a width of 32 for each.", at_least=1)
    decoder_depth: int = setting("MAE's decoder has this many transformer blocks.", at_least=1)
    normalize_pixels: bool = setting("Predict each patch's pixels standardised within the patch.")


class MAE(Method):
    """He et al., "Masked Autoencoders Are Scalable Vision Learners", 2022.

    The backbone sees a few of the patches, and a light decoder predicts the pixels of the others.
    The loss is their mean squared error.
    """

    Config = MAEConfig
    min_views = max_views = 1
    needs_vit = True
    couples_samples = False
    loss_only_outputs = ("predictions", "pixels")
    backbone: VisionTransformer

    def __init__(self, config: MAEConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        width = config.decoder_heads * _DECODER_HEAD_WIDTH
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.embed = nn.Linear(backbone.feature_dim, width)
        self.decoder = nn.Sequential(
            *(TransformerBlock(width, _DECODER_HEAD_WIDTH) for _ in range(config.decoder_depth))
        )
        values_of_a_patch = self.backbone.in_channels * self.backbone.patch_size**2
        self.head = nn.Sequential(nn.LayerNorm(width, eps=1e-6), nn.Linear(width, values_of_a_patch))
        for layer in (*self.decoder.modules(), self.embed, *self.head):
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def encode(self, batch: Batch) -> Outputs:
        images, keys = join_views(batch, [0])
        grid = images.shape[-1] // self.backbone.patch_size
        visible_count = max(1, int(grid**2 * (1 - self.config.mask_ratio)))
        order = to_device(random_patch_order(keys, grid**2), images)  # [n, patches], with the visible ones first
        features, encoded = self.backbone.tokens(images, keys, visible=order[:, :visible_count])
        # Attention ignores order, so the tokens stay shuffled and take their positions along.
        positions = sincos_positions(grid, self.mask_token.shape[2], self.mask_token)[order]
        visible_tokens = self.embed(encoded)
        mask_tokens = self.mask_token.expand(len(batch), grid**2 - visible_count, -1)
        patch_tokens = torch.cat([visible_tokens, mask_tokens], dim=1)
        class_token = self.embed(features)[:, None]
        decoded = self.decoder(torch.cat([class_token, patch_tokens + positions], dim=1))  # [n, 1 + patches, width]
        pixels = patch_pixels(images, self.backbone.patch_size)
        return {
            # Both are [n, masked patches, pixel values of a patch].
            "predictions": self.head(decoded[:, 1 + visible_count :]),
            "pixels": take_tokens(pixels, order[:, visible_count:]),
            "features": features.detach(),
        }

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        pixels = outputs["pixels"]
        if self.config.normalize_pixels:
            centred = pixels - pixels.mean(dim=2, keepdim=True)
            variance = centred.square().sum(dim=2, keepdim=True) / (pixels.shape[2] - 1)
            pixels = centred * (variance + 1e-6).rsqrt()
        return F.mse_loss(outputs["predictions"], pixels)


def patch_pixels(images: Tensor, patch_size: int) -> Tensor:
    """Return [n, patches, channels * patch_size**2], as `F.unfold` would, which on CUDA takes a kernel an image."""
    # These are views, of shape [n, channels, rows, columns, patch_size, patch_size].
    patches = images.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size)
    return patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
