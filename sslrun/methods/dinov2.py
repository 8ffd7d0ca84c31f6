from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun import comm
from sslrun.data.batch import Batch
from sslrun.data.config import ViewsConfig
from sslrun.hardware import send
from sslrun.methods.assignments import cross_view_entropy, sinkhorn
from sslrun.methods.base import Method, Outputs, encode_views, join_views, project
from sslrun.methods.distillation import DistillationConfig, distillation_head
from sslrun.methods.masks import blockwise_order
from sslrun.methods.teacher import Teacher
from sslrun.models.backbone import Backbone
from sslrun.models.vit import VisionTransformer, take_tokens
from sslrun.schedules import Progress
from sslrun.seeding import Stream, derive, uniform
from sslrun.settings import setting


@dataclass
class DINOv2Config(DistillationConfig):
    mask_ratio: list[float] = setting("Share of the patches in a mask.", interval=True, at_least=0, at_most=1)
    patch_weight: float = setting("Of iBOT's loss on the masked patches.", at_least=0)
    koleo_weight: float = setting("Of the KoLeo term, which spreads the features.", at_least=0)
    sinkhorn_iterations: int = setting("Rounds of Sinkhorn's algorithm, which centres the teacher.", at_least=1)


class DINOv2(Method):
    """Oquab et al., "DINOv2: Learning Robust Visual Features without Supervision", 2023.

    DINO's loss with Sinkhorn centring, plus iBOT's on masked patches through a head of its own, plus KoLeo.
    The paper masks half of all global views at random; this masks one of each image's. KoLeo's neighbours
    come from the global batch, not from one GPU's share.
    """

    Config = DINOv2Config
    embedding = "teacher"
    evaluated = "teacher.backbone"
    needs_vit = True
    backbone: VisionTransformer

    def __init__(self, config: DINOv2Config, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        self.mask_token = nn.Parameter(torch.zeros(1, 1, backbone.feature_dim))
        self.head = distillation_head(config, backbone.feature_dim)
        self.patch_head = distillation_head(config, backbone.feature_dim)
        self.teacher = Teacher(self, ["backbone", "head", "patch_head"])

    def encode(self, batch: Batch) -> Outputs:
        shape = self.views.global_count, len(batch)
        images, keys = join_views(batch, range(shape[0]))
        rows, places, real, hidden = (send(array, images.device, images.dtype) for array in self.masks(batch))
        student, student_patches = self.backbone.tokens(
            images, keys, replace=lambda patches: torch.where(hidden[..., None], self.mask_token, patches)
        )
        teacher, teacher_patches = cast(VisionTransformer, self.teacher["backbone"]).tokens(images, keys)
        student, teacher = student.unflatten(0, shape), teacher.unflatten(0, shape)
        local_views = range(shape[0], len(batch.views))
        every = torch.cat([student, encode_views(self.backbone, batch, local_views)]) if local_views else student
        return {
            "student": project(self.head, every),
            "teacher": project(self.teacher["head"], teacher),
            "student_patches": project(self.patch_head, take_tokens(student_patches[rows], places).transpose(0, 1)),
            "teacher_patches": project(
                self.teacher["patch_head"], take_tokens(teacher_patches[rows], places).transpose(0, 1)
            ),
            "real": real,
            "class_tokens": student.transpose(0, 1),
            "features": teacher[0],
        }

    def masks(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each image's masked row among the joined global views, its patches' places padded to one length,
        which of those are real, and the masks [rows, patches]."""
        grid = batch.views[0].shape[-1] // self.backbone.patch_size
        view, ratio = uniform(batch.keys, Stream.MASK, 2).T
        counts, longest = (
            np.rint(np.interp(share, (0, 1), self.config.mask_ratio) * grid**2).clip(1).astype(int)
            for share in (ratio, 1)
        )
        rows = (view * self.views.global_count).astype(int) * len(batch) + np.arange(len(batch))
        places = blockwise_order(derive(batch.keys, Stream.MASK), grid, counts)[:, :longest].copy()
        real = np.arange(longest) < counts[:, None]
        hidden = np.zeros((self.views.global_count * len(batch), grid**2), bool)
        hidden[rows[:, None], places] = real
        return rows, places, real, hidden

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        config, real = self.config, outputs["real"]
        targets = self._targets(outputs["teacher"], progress)
        images = cross_view_entropy(targets, outputs["student"] / config.temperature)
        targets = self._targets(outputs["teacher_patches"], progress, real.flatten())
        entropies = -(targets * (outputs["student_patches"] / config.temperature).log_softmax(dim=2)).sum(dim=2)
        # A mean over all global views, to which the unmasked ones add nothing.
        patches = ((entropies * real).sum(dim=1) / real.sum(dim=1)).mean() / self.views.global_count
        spread = torch.stack([koleo(view) for view in outputs["class_tokens"].unbind(dim=1)]).sum()
        return images + config.patch_weight * patches + config.koleo_weight * spread

    def _targets(self, scores: Tensor, progress: Progress, counted: Tensor | None = None) -> Tensor:
        logits = scores.detach().flatten(0, 1) / self.config.teacher_temperature_at(progress)
        return sinkhorn(logits, self.config.sinkhorn_iterations, counted).view_as(scores)

    def frozen(self, progress: Progress) -> tuple[str, ...]:
        return ("head.prototypes.", "patch_head.prototypes.") if progress.epochs < self.config.freeze_epochs else ()

    def after_step(self, outputs: Outputs, progress: Progress) -> None:
        self.teacher.follow(self, self.config, progress)


def koleo(features: Tensor) -> Tensor:
    """The mean of -log(distance to the nearest other sample of the global batch), between unit vectors."""
    own = F.normalize(features, dim=1)
    everyone = comm.gather(own)
    images = torch.arange(len(everyone), device=own.device)
    with torch.no_grad():
        # Not from dot products, which round to 1 for an untrained network's nearly equal features.
        distances = torch.cdist(own, everyone, compute_mode="donot_use_mm_for_euclid_dist")
        nearest = distances.masked_fill(comm.own_rows(images)[:, None] == images, torch.inf).argmin(dim=1)
    return -((own - everyone[nearest]).norm(dim=1) + 1e-8).log().mean()
