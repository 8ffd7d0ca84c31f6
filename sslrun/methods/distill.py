from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.source import Source
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import Method, Outputs, join_views
from sslrun.methods.config import MethodConfig
from sslrun.methods.parts.frozen_teacher import FrozenTeacher
from sslrun.methods.parts.queue import Queue, fit_queue
from sslrun.models.backbone import Backbone
from sslrun.runtime.comm import mean
from sslrun.schedules import Progress
from sslrun.settings import setting

_CENTER_STEPS = 100
"""A centre is the mean of all steps so far, and after this many a moving average over about as many."""
_NEVER = -1e4
"""A logit this low gets no probability, and unlike minus infinity gives no NaN where all are so low."""


@dataclass
class DistillConfig(MethodConfig):
    global_loss: str = setting(
        "The student's feature matches the teacher's centred one by its cosine, or matches its similarities to a "
        "queue of other images.",
        choices=("cosine", "similarities"),
    )
    patch_loss: str = setting(
        "Each of the student's patches matches the teacher's centred one by its cosine, or matches its similarities "
        "to the image's other patches.",
        choices=("cosine", "similarities"),
    )
    patch_weight: float = setting(
        "The patch term has this weight beside the global term's 1; 0 leaves it out, and needs no patch features.",
        at_least=0,
    )
    patch_grid: str = setting(
        "The patch term compares on this network's grid of patches, to which the other's is resized.",
        choices=("student", "teacher"),
    )
    temperature: float = setting("Similarities are divided by this temperature before their softmax.", above=0)
    queue_length: int = setting(
        "With `loss.global_loss=similarities`, the queue holds the teacher's features of this many images.", at_least=1
    )


class Distill(Method):
    """Linear heads on the student predict a frozen teacher's feature of the image, and its features of the patches.

    Each term is a cosine distance, or the KL divergence between softmaxes of similarities (Fang et al., "SEED", 2021).
    """

    Config = DistillConfig
    needs_teacher = True
    min_views = max_views = 1
    couples_samples = False
    embedding = "predictions"
    loss_only_outputs = ("patch_predictions", "patch_targets", "covered")

    center: Tensor
    patch_center: Tensor

    def __init__(self, config: DistillConfig, backbone: Backbone, views: ViewsConfig, teacher: FrozenTeacher) -> None:
        super().__init__(config, backbone, views)
        self.teacher = teacher
        self.head = nn.Linear(backbone.feature_dim, teacher.feature_dim)
        self.register_buffer("center", torch.zeros(teacher.feature_dim))
        if config.global_loss == "similarities":
            self.queue = Queue(config.queue_length, teacher.feature_dim)
        if teacher.patch_dim:
            self.patch_head = nn.Linear(teacher.student_patch_dim, teacher.patch_dim)
            self.register_buffer("patch_center", torch.zeros(teacher.patch_dim))

    @classmethod
    def fit(cls, config: DistillConfig, source: Source) -> list[str]:
        if config.global_loss == "similarities":
            return fit_queue(config, source)
        return []

    @classmethod
    def uses_teacher_patches(cls, config: DistillConfig) -> bool:
        return config.patch_weight > 0

    def encode(self, batch: Batch) -> Outputs:
        images, keys = join_views(batch, [0])
        if not self.config.patch_weight:
            return self._global_outputs(self.backbone(images, keys), self.teacher(batch).features)
        features, feature_map = self.backbone.features_and_map(images, keys)
        grid = None
        if self.config.patch_grid == "student":
            grid = feature_map.shape[2]
        targets = self.teacher(batch, grid=grid)
        predictions = self.patch_head(feature_map.permute(0, 2, 3, 1))  # [n, rows, columns, patch_dim]
        return self._global_outputs(features, targets.features) | {
            "patch_predictions": _resized(predictions, targets.patches.shape[1:3]).flatten(1, 2),
            "patch_targets": targets.patches.flatten(1, 2),
            "covered": targets.covered.flatten(1),
            "patch_means": targets.patches.mean(dim=(1, 2)),
        }

    def _global_outputs(self, features: Tensor, targets: Tensor) -> Outputs:
        return {"predictions": self.head(features), "targets": targets, "features": features.detach()}

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        losses = self._global_losses(outputs["predictions"], outputs["targets"])  # [n]
        if self.config.patch_weight:
            covered = outputs["covered"]  # [n, patches]
            patch_losses = self._patch_losses(outputs["patch_predictions"], outputs["patch_targets"], covered)
            image_means = (patch_losses * covered).sum(dim=1) / covered.sum(dim=1).clamp(min=1)
            losses = losses + self.config.patch_weight * image_means
        return losses.mean()

    def _global_losses(self, predictions: Tensor, targets: Tensor) -> Tensor:
        if self.config.global_loss == "cosine":
            return _cosine_distances(predictions, targets - self.center)
        s = F.normalize(predictions, dim=1)
        t = F.normalize(targets, dim=1)

        def logits(z: Tensor) -> Tensor:
            # The image itself is a candidate, and the rest of its batch is not, so no sample depends on another.
            to_own_target = (z * t).sum(dim=1, keepdim=True)
            return torch.cat([to_own_target, z @ self.queue.rows.T], dim=1) / self.config.temperature

        return _kl_divergences(logits(t), logits(s))

    def _patch_losses(self, predictions: Tensor, targets: Tensor, covered: Tensor) -> Tensor:
        """Return [n, patches] for predictions and targets [n, patches, patch_dim]."""
        if self.config.patch_loss == "cosine":
            return _cosine_distances(predictions, targets - self.patch_center)

        def logits(patches: Tensor) -> Tensor:
            z = F.normalize(patches, dim=2)
            return z @ z.mT / self.config.temperature + _NEVER * (1 - covered[:, None])

        return _kl_divergences(logits(targets), logits(predictions))

    def after_step(self, outputs: Outputs, progress: Progress) -> None:
        # All of a teacher's features share a large component, which a student could match without learning anything.
        rate = 1 / min(progress.step + 1, _CENTER_STEPS)
        self.center.lerp_(mean(outputs["targets"].mean(dim=0)), rate)
        if self.config.patch_weight:
            self.patch_center.lerp_(mean(outputs["patch_means"].mean(dim=0)), rate)
        if self.config.global_loss == "similarities":
            self.queue.push(outputs["targets"])


def _resized(patches: Tensor, grid: torch.Size) -> Tensor:
    """Return patches [n, rows, columns, width] on another grid."""
    if patches.shape[1:3] == grid:
        return patches
    return F.interpolate(patches.permute(0, 3, 1, 2), grid, mode="bilinear").permute(0, 2, 3, 1)


def _cosine_distances(predictions: Tensor, targets: Tensor) -> Tensor:
    # Dividing the products spares a pass over the vectors, forward and backward.
    lengths = predictions.norm(dim=-1) * targets.norm(dim=-1)
    return 1 - (predictions * targets).sum(dim=-1) / lengths.clamp(min=1e-8)


def _kl_divergences(teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
    log_p = teacher_logits.log_softmax(dim=-1)
    log_q = student_logits.log_softmax(dim=-1)
    return (log_p.exp() * (log_p - log_q)).sum(dim=-1)
