from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.views.config import ViewsConfig
from sslrun.errors import UserError
from sslrun.methods.base import Method, Outputs, join_views
from sslrun.methods.config import MethodConfig
from sslrun.methods.parts.draws import to_device
from sslrun.methods.parts.ema_teacher import Teacher
from sslrun.models.backbone import Backbone
from sslrun.models.vit import TransformerBlock, VisionTransformer, sincos_positions, take_tokens
from sslrun.schedules import Progress
from sslrun.seeding import keyed_uniform
from sslrun.settings import probability, setting


@dataclass
class IJEPAConfig(MethodConfig):
    target_blocks: int = setting("I-JEPA predicts this many blocks of each image, which may overlap.", at_least=1)
    target_scale: float = setting("Each target block has this share of the patches.", above=0, below=1)
    target_aspect: list[float] = setting(
        "A target block's height over its width is drawn from this range.", interval=True, above=0
    )
    context_scale: float = setting(
        "The encoder sees this share of the patches, or as many as the target blocks are sure to leave.",
        above=0,
        below=1,
    )
    predictor_width: int = setting("The tokens of I-JEPA's predictor have this width.", at_least=4)
    predictor_heads: int = setting("I-JEPA's predictor has this many attention heads.", at_least=1)
    predictor_depth: int = setting("I-JEPA's predictor has this many transformer blocks.", at_least=1)
    momentum: float = probability("The teacher keeps this share of its weights in the first step.")
    final_momentum: float = probability("The teacher's momentum moves linearly to this value at the end.")


class IJEPA(Method):
    """Assran et al., "Self-Supervised Learning from Images with a Joint-Embedding Predictive Architecture", 2023.

    From the patches of a context, a narrow transformer predicts the teacher's tokens for blocks outside of it. The
    authors cut a GPU's contexts to its shortest. Here every mask has a fixed length, so no image affects another's.
    """

    Config = IJEPAConfig
    evaluated = "teacher.backbone"
    min_views = max_views = 1
    needs_vit = True
    couples_samples = False
    loss_only_outputs = ("predictions", "targets")
    backbone: VisionTransformer

    def __init__(self, config: IJEPAConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        _check(config)
        width = config.predictor_width
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.embed = nn.Linear(backbone.feature_dim, width)
        blocks = [TransformerBlock(width, width // config.predictor_heads) for _ in range(config.predictor_depth)]
        self.predictor = nn.Sequential(*blocks)
        self.head = nn.Sequential(nn.LayerNorm(width, eps=1e-6), nn.Linear(width, backbone.feature_dim))
        for layer in (self.embed, *self.predictor.modules(), *self.head):
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
                nn.init.zeros_(layer.bias)
        self.teacher = Teacher(self, ["backbone"])

    def encode(self, batch: Batch) -> Outputs:
        images, keys = join_views(batch, [0])
        grid = images.shape[-1] // self.backbone.patch_size
        context, blocks = (to_device(places, images) for places in self.masks(keys, grid))
        features, s_y = cast(VisionTransformer, self.teacher["backbone"]).tokens(images, keys)
        _, s_x = self.backbone.tokens(images, keys, visible=context)  # [n, context patches, width]
        positions = sincos_positions(grid, self.config.predictor_width, self.mask_token)
        # The predictor runs once for each block, on [n * blocks, context patches + block patches, its width].
        known = (self.embed(s_x) + positions[context])[:, None].expand(-1, blocks.shape[1], -1, -1)
        asked = self.mask_token + positions[blocks]
        predicted = self.predictor(torch.cat([known, asked], dim=2).flatten(0, 1))[:, context.shape[1] :]
        return {
            # Both are [n, blocks * block patches, width].
            "predictions": self.head(predicted).unflatten(0, blocks.shape[:2]).flatten(1, 2),
            "targets": take_tokens(s_y, blocks.flatten(1)),
            "features": features,
        }

    def masks(self, keys: np.ndarray, grid: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the places of the context [n, context patches] and of the targets [n, blocks, block patches]."""
        config = self.config
        size = max(1, int(config.target_scale * grid**2))
        draws = keyed_uniform(keys, "sslrun.mask", 1 + 3 * config.target_blocks)
        aspect_draws, top_draws, left_draws = np.split(draws[:, 1:, None], 3, axis=1)  # Each is [n, blocks, 1].
        aspects = np.interp(aspect_draws, (0, 1), config.target_aspect)
        widths = np.rint(np.sqrt(size / aspects)).clip(np.ceil(size / grid), min(size, grid))
        heights = np.ceil(size / widths)
        rows, columns = np.divmod(np.arange(size), widths)  # A block's last row may be incomplete.
        rows += np.floor(top_draws * (grid - heights + 1))
        columns += np.floor(left_draws * (grid - widths + 1))
        blocks = (rows * grid + columns).astype(np.int64)
        # The context is what a sweep from a random side meets first, without the targets.
        angles = 2 * np.pi * draws[:, :1]
        rows, columns = np.divmod(np.arange(grid**2), grid)
        turns = rows * np.sin(angles) + columns * np.cos(angles)  # [n, patches]
        np.put_along_axis(turns, blocks.reshape(len(keys), -1), np.inf, axis=1)
        length = min(round(config.context_scale * grid**2), grid**2 - config.target_blocks * size)
        return turns.argsort(axis=1, kind="stable")[:, : max(1, length)].copy(), blocks

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        """Return the loss of the authors' code. The paper writes it as a squared distance, and without the norm."""
        targets = outputs["targets"].detach()
        return F.smooth_l1_loss(outputs["predictions"], F.layer_norm(targets, targets.shape[2:]))

    def after_step(self, outputs: Outputs, progress: Progress) -> None:
        momentum = np.interp(progress.fraction, (0, 1), (self.config.momentum, self.config.final_momentum))
        self.teacher.move(self, float(momentum))


def _check(config: IJEPAConfig) -> None:
    if config.predictor_width % 4 or config.predictor_width % config.predictor_heads:
        raise UserError(
            f"loss.predictor_width={config.predictor_width} does not suit {config.predictor_heads} heads.\n"
            "Choose a multiple of 4 and of loss.predictor_heads."
        )
    if config.target_blocks * config.target_scale >= 1:
        raise UserError(
            f"{config.target_blocks} blocks of loss.target_scale={config.target_scale} can leave no context.\n"
            "Lower it, or loss.target_blocks, until their product is below 1."
        )
