from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import Method, Outputs, join_views
from sslrun.methods.parts.blocks import sum_over_blocks
from sslrun.methods.parts.dino_head import SelfDistillationConfig, dino_head
from sslrun.methods.parts.draws import to_device
from sslrun.methods.parts.ema_teacher import Teacher
from sslrun.methods.parts.masks import blockwise_patch_order
from sslrun.methods.parts.sinkhorn import PrototypeScorer, sinkhorn, swapped_prediction
from sslrun.models.backbone import Backbone
from sslrun.models.heads import Prototypes
from sslrun.models.vit import VisionTransformer
from sslrun.runtime.comm import mean
from sslrun.schedules import Progress
from sslrun.seeding import keyed_uniform
from sslrun.settings import probability, setting


@dataclass
class IBOTConfig(SelfDistillationConfig):
    center_momentum: float = probability(
        "iBOT's two centres keep this share of themselves in a step, and take the rest from the teacher's mean scores."
    )
    mask_p: float = probability("A global view is masked with this probability.")
    mask_ratio: list[float] = setting(
        "Each mask hides a share of the patches that is drawn uniformly from this interval.",
        interval=True,
        at_least=0,
        at_most=1,
    )
    patch_weight: float = setting("iBOT weights the loss on the masked patches by this factor.", at_least=0)
    sinkhorn_iterations: int = setting(
        "Sinkhorn's algorithm centres the teacher's scores in this many rounds; 0 subtracts iBOT's centres instead.",
        at_least=0,
    )


class IBOT(Method):
    """Zhou et al., "iBOT: Image BERT Pre-Training with Online Tokenizer", 2022.

    DINO's loss between the views' class tokens, plus the same loss between the student's masked patches and the
    teacher's unmasked ones. One head serves both, and each has a centre of its own.
    """

    Config = IBOTConfig
    embedding = "teacher_means"
    evaluated = "teacher.backbone"
    needs_vit = True
    couples_samples = False
    input_parameters = ("mask_token",)
    shared_outputs = ("student_directions", "teacher_directions")
    loss_only_outputs = ("student_classes", "teacher_classes", "student_patches", "teacher_patches", "hidden")
    backbone: VisionTransformer
    centers: Tensor
    _matmul_dtype: torch.dtype | None = None

    def __init__(self, config: IBOTConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        self.mask_token = nn.Parameter(torch.zeros(1, 1, backbone.feature_dim))
        if self.backbone.loaded_mask_token is not None:
            self.mask_token.detach().copy_(self.backbone.loaded_mask_token)
        self.head = dino_head(config, backbone.feature_dim)
        self.teacher = Teacher(self, ["backbone", "head"])
        self.register_buffer("centers", torch.zeros(2, config.prototypes))  # The class tokens', then the patches'.
        if config.sinkhorn_iterations:
            self.couples_samples = True

    def encode(self, batch: Batch) -> Outputs:
        global_count = self.views.global_count
        images, keys = join_views(batch, range(global_count))  # [global views * n, channels, side, side]
        local_views = []
        if len(batch.views) > global_count:
            local_views.append(join_views(batch, range(global_count, len(batch.views))))
        hidden = self.masks(keys, images.shape[-1] // self.backbone.patch_size)

        def hide(patches: Tensor) -> Tensor:
            return torch.where(to_device(hidden, images)[..., None], self.mask_token, patches)

        classes, patches, local = self.backbone.tokens_with_other_sizes(images, keys, local_views, replace=hide)
        u_classes = self._embed(self.head, torch.cat([classes, *local]), len(batch))  # [n, views, dim]
        u_patches = self._embed(self.head, patches, len(batch))  # [n, global views, patches, dim]
        features, patches = cast(VisionTransformer, self.teacher["backbone"]).tokens(images, keys)
        v_classes = self._embed(self.teacher["head"], features, len(batch))
        v_patches = self._embed(self.teacher["head"], patches, len(batch))
        teacher_directions = cast(Prototypes, self.teacher["head"].prototypes).directions()
        # The scores are linear in the embeddings, so the centres need only those of their means.
        means = torch.stack([v_classes.mean(dim=1), v_patches.mean(dim=(1, 2))], dim=1)
        return {
            "student_classes": u_classes,
            "teacher_classes": v_classes,
            "student_patches": u_patches,
            "teacher_patches": v_patches,
            "student_directions": cast(Prototypes, self.head.prototypes).directions(),
            "teacher_directions": teacher_directions,
            "teacher_means": F.linear(means, teacher_directions),  # [n, 2, prototypes]
            # It stays on the host, so that `loss` can pick the masked patches without waiting for the device.
            "hidden": torch.from_numpy(hidden).unflatten(0, (global_count, -1)).transpose(0, 1),
            "features": features[: len(batch)],
        }

    def masks(self, keys: np.ndarray, grid: int) -> np.ndarray:
        """Return [views, patches] for the keys of views: true for a masked patch."""
        chance_draws, ratio_draws = keyed_uniform(keys, "sslrun.mask", 2).T
        counts = np.rint(np.interp(ratio_draws, (0, 1), self.config.mask_ratio) * grid**2).astype(int)
        counts[chance_draws >= self.config.mask_p] = 0
        turns = blockwise_patch_order(keys, grid, counts).argsort(axis=1)
        return turns < counts[:, None]

    def _embed(self, head: nn.Module, tokens: Tensor, count: int) -> Tensor:
        """Return unit vectors [n, views, ..., dim] for the `tokens` [views * n, ..., width] of joined views."""
        projections = head.get_submodule("mlp")(tokens.flatten(0, -2)).unflatten(0, tokens.shape[:-1])
        self._matmul_dtype = projections.dtype
        return F.normalize(projections, dim=-1).unflatten(0, (-1, count)).transpose(0, 1)

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        tau_t = self.config.teacher_temperature_at(progress)
        student = PrototypeScorer(outputs["student_directions"], self.config.temperature, self._matmul_dtype)
        teacher = PrototypeScorer(outputs["teacher_directions"].detach(), tau_t, self._matmul_dtype)
        v = outputs["teacher_classes"].detach()  # [n, global views, dim]
        assign = self._assignment(v.flatten(0, 1), teacher, self.centers[0])
        cls_loss = swapped_prediction(v, assign, outputs["student_classes"], student)
        return cls_loss + self.config.patch_weight * self._mim_loss(outputs, student, teacher)

    def _mim_loss(self, outputs: Outputs, student: PrototypeScorer, teacher: PrototypeScorer) -> Tensor:
        hidden = outputs["hidden"].flatten(0, 1).numpy()  # [n * global views, patches]
        counts = hidden.sum(axis=1)
        rows = to_device(np.flatnonzero(hidden), self.centers)
        # A mean over each mask, and then over all global views, to which the unmasked ones add nothing.
        weights = to_device(1 / (np.repeat(counts, counts) * len(hidden)), self.centers)
        u = outputs["student_patches"].flatten(0, 2).index_select(0, rows)  # [masked patches, dim]
        v = outputs["teacher_patches"].detach().flatten(0, 2).index_select(0, rows)
        assign = self._assignment(v, teacher, self.centers[1])

        def weighted_cross_entropy(v: Tensor, u: Tensor, weights: Tensor) -> Tensor:
            return -(weights * (assign(v) * student(u).log_softmax(dim=1)).sum(dim=1)).sum()

        return sum_over_blocks(weighted_cross_entropy, self.config.prototypes, v, u, weights)

    def _assignment(self, v: Tensor, teacher: PrototypeScorer, center: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the function from the teacher's embeddings, of which `v` are this rank's, to its targets."""
        if self.config.sinkhorn_iterations:
            return sinkhorn(v, teacher, self.config.sinkhorn_iterations)
        return lambda block: (teacher(block) - center / teacher.temperature).softmax(dim=-1)

    def frozen(self, progress: Progress) -> tuple[str, ...]:
        if progress.epochs < self.config.freeze_epochs:
            return ("head.prototypes.",)
        return ()

    def after_step(self, outputs: Outputs, progress: Progress) -> None:
        self.teacher.follow(self, self.config, progress)
        self.centers.lerp_(mean(outputs["teacher_means"].mean(dim=0)), 1 - self.config.center_momentum)
