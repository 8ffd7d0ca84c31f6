from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.data.source import Source
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import EncodeSet, Method, Outputs, encode_views, project
from sslrun.methods.parts.blocks import sum_over_blocks
from sslrun.methods.parts.draws import step_generator, to_device
from sslrun.methods.parts.kmeans import kmeans
from sslrun.methods.parts.memory_bank import BankConfig, MemoryBank
from sslrun.models.backbone import Backbone
from sslrun.models.heads import mlp
from sslrun.schedules import Progress
from sslrun.settings import setting


@dataclass
class DeepClusterV2Config(BankConfig):
    hidden_dim: int = setting("The hidden layer of the projection head has this width.", at_least=1)
    batch_norm: bool = setting("Put BatchNorm after the hidden layer of the projection head.")
    prototypes: int = setting("Each k-means sorts the images into this many clusters.", at_least=2)
    clusterings: int = setting("This many k-means run from different starts, and the loss is their mean.", at_least=1)
    kmeans_iterations: int = setting("Each k-means moves its centroids this many times.", at_least=1)
    temperature: float = setting("The scores that predict the clusters are divided by this temperature.", above=0)


class DeepClusterV2(Method):
    """Caron et al., "Unsupervised Learning of Visual Features by Contrasting Cluster Assignments", 2020, appendix D.

    Before each epoch, k-means clusters the embeddings of the epoch before. Every view predicts its image's cluster
    by its similarity to the centroids. The memory bank holds the first view, where the authors keep two.
    """

    Config = DeepClusterV2Config
    embedding = "embeddings"
    min_views = 1
    couples_samples = False
    centroids: Tensor
    assignments: Tensor

    def __init__(self, config: DeepClusterV2Config, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        self.head = mlp([backbone.feature_dim, config.hidden_dim, config.output_dim], config.batch_norm)
        directions = torch.randn(config.clusterings, config.prototypes, config.output_dim)
        self.register_buffer("centroids", F.normalize(directions, dim=2))
        self.register_buffer("assignments", torch.zeros(config.images, config.clusterings, dtype=torch.int32))
        self.bank = MemoryBank(config.images, config.output_dim)

    @classmethod
    def fit(cls, config: DeepClusterV2Config, source: Source) -> list[str]:
        config.images = len(source)
        if config.prototypes <= len(source):
            return []
        warning = f"loss.prototypes={config.prototypes} is reduced to the {len(source)} training images."
        config.prototypes = len(source)
        return [warning]

    def before_epoch(self, encode_set: EncodeSet, progress: Progress) -> None:
        if progress.step == 0:
            for outputs in encode_set():
                self.after_step(outputs, progress)
        generator = step_generator(progress.step, "sslrun.centroids")
        for number in range(self.config.clusterings):
            chosen = torch.randperm(len(self.bank), generator=generator)[: self.config.prototypes]
            start = self.bank.read(to_device(chosen.numpy(), self.centroids), self.centroids.dtype)
            centroids, clusters = kmeans(self.bank, start, self.config.kmeans_iterations)
            self.centroids[number] = centroids
            self.assignments[:, number] = clusters

    def encode(self, batch: Batch) -> Outputs:
        features = encode_views(self.backbone, batch)
        return {
            "embeddings": project(self.head, features),
            "indices": to_device(batch.indices, features),
            "features": features[0].detach(),
        }

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        z = F.normalize(outputs["embeddings"], dim=2)  # [n, views, dim]
        q = self.assignments.index_select(0, outputs["indices"]).long()  # [n, clusterings]
        return self._summed_loss(z, q) / len(z)

    def validation_loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        """Return the loss with the clusters that are nearest to each image's first view."""

        def summed_loss(z: Tensor) -> Tensor:
            return self._summed_loss(z, self._scores(z[:, :1])[:, 0].argmax(dim=2))

        z = F.normalize(outputs["embeddings"], dim=2)
        return sum_over_blocks(summed_loss, z.shape[1] * self.centroids.shape[:2].numel(), z) / len(z)

    def _scores(self, z: Tensor) -> Tensor:
        """Return [n, views, clusterings, prototypes]."""
        return torch.einsum("nvd,hkd->nvhk", z / self.config.temperature, self.centroids)

    def _summed_loss(self, z: Tensor, q: Tensor) -> Tensor:
        targets = q[:, None].expand(-1, z.shape[1], -1)  # [n, views, clusterings]
        return F.cross_entropy(self._scores(z).flatten(0, 2), targets.flatten()) * len(z)

    def after_step(self, outputs: Outputs, progress: Progress) -> None:
        self.bank.write(outputs["indices"], outputs["embeddings"][:, 0])
