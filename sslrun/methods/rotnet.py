import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import Method, Outputs, encode_views, project
from sslrun.methods.config import MethodConfig
from sslrun.models.backbone import Backbone
from sslrun.models.heads import mlp
from sslrun.schedules import Progress
from sslrun.settings import setting


@dataclass
class RotNetConfig(MethodConfig):
    hidden_dim: int = setting("The hidden layers of RotNet's classifier have this width.", at_least=1)
    layers: int = setting(
        "RotNet's classifier has this many layers. More than 1 keeps the features from fitting the task alone.",
        at_least=1,
    )
    batch_norm: bool = setting("Put BatchNorm after the hidden layers of RotNet's classifier.")


class RotNet(Method):
    """Gidaris et al., "Unsupervised Representation Learning by Predicting Image Rotations", 2018.

    Every image is shown in all four quarter turns. The loss is the cross-entropy of telling which.
    """

    Config = RotNetConfig
    min_views = max_views = 1
    couples_samples = False

    def __init__(self, config: RotNetConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        hidden_widths = [config.hidden_dim] * (config.layers - 1)
        self.head = mlp([backbone.feature_dim, *hidden_widths, 4], config.batch_norm)

    def encode(self, batch: Batch) -> Outputs:
        turned = [
            batch.views[0].rot90(turns, (2, 3)).contiguous(memory_format=torch.channels_last) for turns in range(4)
        ]
        features = encode_views(self.backbone, dataclasses.replace(batch, views=turned))
        return {"logits": project(self.head, features), "features": features[0].detach()}

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        log_probabilities = outputs["logits"].log_softmax(dim=2)  # [n, true rotation, predicted rotation]
        return -log_probabilities.diagonal(dim1=1, dim2=2).mean()
