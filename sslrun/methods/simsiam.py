from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import Method, Outputs
from sslrun.methods.parts.per_view import PerViewConfig, encode_and_project, project_views
from sslrun.models.backbone import Backbone
from sslrun.models.heads import mlp
from sslrun.schedules import Progress
from sslrun.settings import setting


@dataclass
class SimSiamConfig(PerViewConfig):
    layers: int = setting(
        "The projection head has this many layers: in the paper 3 for ImageNet, and 2 for CIFAR-10.", at_least=1
    )
    predictor_dim: int = setting("The hidden layer of SimSiam's predictor has this width.", at_least=1)
    predictor: bool = setting("Use SimSiam's predictor. False is the paper's ablation, which collapses.")
    stop_gradient: bool = setting(
        "Stop the gradient at SimSiam's targets. False is the paper's ablation, which collapses."
    )


class SimSiam(Method):
    """Chen and He, "Exploring Simple Siamese Representation Learning", 2021.

    Each view predicts the other's projection, which gets no gradient. The loss is the mean negative cosine.
    """

    Config = SimSiamConfig
    embedding = "targets"
    max_views = 2
    couples_samples = False

    def __init__(self, config: SimSiamConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        widths = [backbone.feature_dim, *[config.hidden_dim] * (config.layers - 1), config.output_dim]
        self.head = mlp(widths, config.batch_norm, last_norm=True)
        self.predictor: nn.Module = nn.Identity()
        if config.predictor:
            self.predictor = mlp([config.output_dim, config.predictor_dim, config.output_dim], config.batch_norm)

    def encode(self, batch: Batch) -> Outputs:
        per_view = self.config.batch_norm_per_view
        features, z = encode_and_project(self.backbone, self.head, batch, per_view)
        p = project_views(self.predictor, z.transpose(0, 1), per_view)
        if self.config.stop_gradient:
            z = z.detach()
        return {"predictions": p, "targets": z, "features": features}

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        """Return the paper's D(p1, z2) / 2 + D(p2, z1) / 2, with both terms side by side along dimension 1."""
        p = outputs["predictions"]  # [n, 2, dim]: (p1, p2)
        z_swapped = outputs["targets"].flip(dims=[1])  # [n, 2, dim]: (z2, z1)
        return -F.cosine_similarity(p, z_swapped, dim=2).mean()
