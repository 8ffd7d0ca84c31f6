from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.config import ViewsConfig
from sslrun.methods.base import Method, Outputs, encode_views, project
from sslrun.methods.config import ProjectorConfig
from sslrun.models.backbone import Backbone
from sslrun.models.heads import mlp
from sslrun.schedules import Progress
from sslrun.settings import setting


@dataclass
class SimSiamConfig(ProjectorConfig):
    layers: int = setting("Of the projection head: 3 in the paper for ImageNet, 2 for CIFAR-10.", at_least=1)
    predictor_dim: int = setting("Width of the predictor's hidden layer.", at_least=1)
    predictor: bool = setting("False is the paper's ablation, which collapses.")
    stop_gradient: bool = setting("False is the paper's ablation, which collapses.")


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
        bottleneck = [config.output_dim, config.predictor_dim, config.output_dim]
        self.predictor = mlp(bottleneck, config.batch_norm) if config.predictor else nn.Identity()

    def encode(self, batch: Batch) -> Outputs:
        features = encode_views(self.backbone, batch)
        projections = project(self.head, features)
        return {
            "predictions": project(self.predictor, projections.transpose(0, 1)),
            "targets": projections.detach() if self.config.stop_gradient else projections,
            "features": features[0].detach(),
        }

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        return -F.cosine_similarity(outputs["predictions"], outputs["targets"].flip(1), dim=2).mean()
