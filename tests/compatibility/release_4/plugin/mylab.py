"""A backbone and a method that live outside sslrun. See ../extending.md."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from sslrun.extend import Backbone, Method, ModelConfig, ProjectorConfig, encode_views, gather, mlp, project, setting


@dataclass
class PatchNetConfig(ModelConfig):
    width: int = setting("Every layer has this many channels.", 64, at_least=1)


class PatchNet(Backbone):
    """Patches of 4 pixels, two residual convolutions and average pooling."""

    Config = PatchNetConfig

    def __init__(self, config, image_size):
        super().__init__()
        self.feature_dim = width = config.width
        self.stem = nn.Conv2d(3, width, 4, stride=4)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.GELU())
            for _ in range(2)
        )

    def forward(self, images, keys=None):
        maps = self.stem(images)
        for block in self.blocks:
            maps = maps + block(maps)
        return maps.mean(dim=(2, 3))

    def units(self):
        return list(self.blocks)


@dataclass
class AlignUniformConfig(ProjectorConfig):
    uniformity_weight: float = setting("The term that spreads the projections has this weight.", at_least=0)


class AlignUniform(Method):
    """Wang and Isola, 2020: two views should be close, and the batch should cover the sphere evenly."""

    Config = AlignUniformConfig
    embedding = "projections"
    max_views = 2

    def __init__(self, config, backbone, views):
        super().__init__(config, backbone, views)
        self.head = mlp([backbone.feature_dim, config.hidden_dim, config.output_dim], config.batch_norm)

    def encode(self, batch):
        features = encode_views(self.backbone, batch)
        return {"projections": F.normalize(project(self.head, features), dim=2), "features": features[0].detach()}

    def loss(self, outputs, progress):
        x, y = outputs["projections"].unbind(dim=1)  # Each is [n, dim].
        alignment = (x - y).square().sum(dim=1).mean()
        x_global = gather(x)  # [global batch, dim]
        uniformity = torch.exp(4 * (x_global @ x_global.T - 1)).mean().log()
        return alignment + self.config.uniformity_weight * uniformity
