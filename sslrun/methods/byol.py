from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import Method, Outputs
from sslrun.methods.config import MomentumConfig
from sslrun.methods.parts.ema_teacher import Teacher
from sslrun.methods.parts.per_view import PerViewConfig, encode_and_project
from sslrun.models.backbone import Backbone
from sslrun.models.heads import mlp
from sslrun.schedules import Progress


@dataclass
class BYOLConfig(MomentumConfig, PerViewConfig):
    """BYOL has no keys of its own."""


class BYOL(Method):
    """Grill et al., "Bootstrap Your Own Latent", 2020.

    Each view predicts the teacher's projection of the other. The loss adds up the two squared distances
    between unit vectors.
    """

    Config = BYOLConfig
    embedding = "targets"
    max_views = 2
    couples_samples = False

    def __init__(self, config: BYOLConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        widths = [config.hidden_dim, config.output_dim]
        self.head = mlp([backbone.feature_dim, *widths], config.batch_norm, last_bias=False)
        self.predictor = mlp([config.output_dim, *widths], config.batch_norm, last_bias=False)
        self.teacher = Teacher(self, ["backbone", "head"])

    def encode(self, batch: Batch) -> Outputs:
        # A subclass may have a config of its own that extends `MomentumConfig` alone.
        per_view = getattr(self.config, "batch_norm_per_view", False)
        online_head = nn.Sequential(self.head, self.predictor)
        features, predictions = encode_and_project(self.backbone, online_head, batch, per_view)
        _, targets = encode_and_project(self.teacher["backbone"], self.teacher["head"], batch, per_view)
        return {"predictions": predictions, "targets": targets, "features": features}

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        # Each tensor is [n, 2, dim], with the two views along dimension 1.
        q = outputs["predictions"]  # The online network's (q1, q2).
        z = outputs["targets"].detach()  # The teacher's (z1, z2).
        z_swapped = z.flip(dims=[1])  # (z2, z1)
        squared_distances = 2 - 2 * F.cosine_similarity(q, z_swapped, dim=2)  # [n, 2]
        return squared_distances.sum(dim=1).mean()

    def after_step(self, outputs: Outputs, progress: Progress) -> None:
        self.teacher.follow(self, self.config, progress)
