import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import Method, Outputs, encode_views, project
from sslrun.methods.config import MomentumConfig
from sslrun.methods.parts.ema_teacher import Teacher
from sslrun.models.backbone import Backbone
from sslrun.models.heads import mlp
from sslrun.schedules import Progress


class BYOL(Method):
    """Grill et al., "Bootstrap Your Own Latent", 2020.

    Each view predicts the teacher's projection of the other. The loss adds up the two squared distances
    between unit vectors.
    """

    Config = MomentumConfig
    embedding = "targets"
    max_views = 2
    couples_samples = False

    def __init__(self, config: MomentumConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        widths = [config.hidden_dim, config.output_dim]
        self.head = mlp([backbone.feature_dim, *widths], config.batch_norm, last_bias=False)
        self.predictor = mlp([config.output_dim, *widths], config.batch_norm, last_bias=False)
        self.teacher = Teacher(self, ["backbone", "head"])

    def encode(self, batch: Batch) -> Outputs:
        features = encode_views(self.backbone, batch)
        return {
            "predictions": project(nn.Sequential(self.head, self.predictor), features),
            "targets": project(self.teacher["head"], encode_views(self.teacher["backbone"], batch)),
            "features": features[0].detach(),
        }

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        # Each tensor is [n, 2, dim], with the two views along dimension 1.
        q = outputs["predictions"]  # The online network's (q1, q2).
        z = outputs["targets"].detach()  # The teacher's (z1, z2).
        z_swapped = z.flip(dims=[1])  # (z2, z1)
        squared_distances = 2 - 2 * F.cosine_similarity(q, z_swapped, dim=2)  # [n, 2]
        return squared_distances.sum(dim=1).mean()

    def after_step(self, outputs: Outputs, progress: Progress) -> None:
        self.teacher.follow(self, self.config, progress)
