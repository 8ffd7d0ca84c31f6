from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import Method, Outputs, encode_views, project
from sslrun.methods.parts.dino_head import SelfDistillationConfig, dino_head
from sslrun.methods.parts.ema_teacher import Teacher
from sslrun.methods.parts.sinkhorn import TemperedScores, cross_view_entropy, sinkhorn
from sslrun.models.backbone import Backbone
from sslrun.runtime.comm import mean
from sslrun.schedules import Progress
from sslrun.settings import setting


@dataclass
class DINOConfig(SelfDistillationConfig):
    center_momentum: float = setting(
        "DINO's centre keeps this share of itself in a step, and takes the rest from the teacher's mean scores.",
        at_least=0,
        at_most=1,
    )
    _: KW_ONLY  # So that a subclass may add keys without a default.
    sinkhorn_iterations: int = setting(
        "Sinkhorn's algorithm centres the teacher's scores in this many rounds; 0 subtracts DINO's centre instead.",
        0,
        at_least=0,
    )


class DINO(Method):
    """Caron et al., "Emerging Properties in Self-Supervised Vision Transformers", 2021.

    Every view predicts the teacher's centred and sharpened softmax for the other global views.
    """

    Config = DINOConfig
    embedding = "teacher"
    evaluated = "teacher.backbone"
    couples_samples = False
    loss_only_outputs = ("student",)
    center: Tensor

    def __init__(self, config: DINOConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        self.head = dino_head(config, backbone.feature_dim)
        self.teacher = Teacher(self, ["backbone", "head"])
        self.register_buffer("center", torch.zeros(config.prototypes))
        if config.sinkhorn_iterations:
            self.couples_samples = True

    def encode(self, batch: Batch) -> Outputs:
        teacher_features = encode_views(self.teacher["backbone"], batch, range(self.views.global_count))
        student_features = encode_views(self.backbone, batch)
        return {
            "student": project(self.head, student_features),
            "teacher": project(self.teacher["head"], teacher_features),
            "features": teacher_features[0],
        }

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        t = outputs["teacher"].detach()  # [n, global views, prototypes]
        s = outputs["student"]  # [n, views, prototypes]
        temperature = self.config.teacher_temperature_at(progress)
        if self.config.sinkhorn_iterations:
            targets = sinkhorn(t.flatten(0, 1), TemperedScores(temperature), self.config.sinkhorn_iterations)(t)
        else:
            targets = ((t - self.center) / temperature).softmax(dim=2)
        return cross_view_entropy(targets, s / self.config.temperature)

    def frozen(self, progress: Progress) -> tuple[str, ...]:
        if progress.epochs < self.config.freeze_epochs:
            return ("head.prototypes.",)
        return ()

    def after_step(self, outputs: Outputs, progress: Progress) -> None:
        self.teacher.follow(self, self.config, progress)
        batch_center = mean(outputs["teacher"].mean(dim=(0, 1)))  # [prototypes], over all ranks
        self.center.lerp_(batch_center, 1 - self.config.center_momentum)
