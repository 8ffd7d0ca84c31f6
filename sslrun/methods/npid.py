from dataclasses import dataclass

from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.data.source import Source
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import EncodeSet, Method, Outputs, encode_views
from sslrun.methods.parts.draws import to_device
from sslrun.methods.parts.instances import InstanceConfig, candidates_from_bank, candidates_from_batch, instance_loss
from sslrun.methods.parts.memory_bank import MemoryBank
from sslrun.models.backbone import Backbone
from sslrun.models.heads import mlp
from sslrun.schedules import Progress
from sslrun.settings import setting


@dataclass
class NPIDConfig(InstanceConfig):
    batch_norm: bool = setting("Put BatchNorm on the embeddings, which the paper does not do.")


class NPID(Method):
    """Wu et al., "Unsupervised Feature Learning via Non-Parametric Instance Discrimination", 2018.

    Each image is a class of its own, whose weight is the image's row of a memory bank. The paper draws negatives for
    each image; here a step's images share theirs, which turns a large gather into one matrix product.
    """

    Config = NPIDConfig
    embedding = "embeddings"
    min_views = max_views = 1
    couples_samples = False

    def __init__(self, config: NPIDConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        self.head = mlp([backbone.feature_dim, config.output_dim], config.batch_norm, last_norm=True)
        self.bank = MemoryBank(config.images, config.output_dim)

    @classmethod
    def fit(cls, config: NPIDConfig, source: Source) -> list[str]:
        config.images = len(source)
        return []

    def before_epoch(self, encode_set: EncodeSet, progress: Progress) -> None:
        if progress.step == 0 and self.config.encoded_start:
            for outputs in encode_set():
                self.bank.write(outputs["indices"], outputs["embeddings"])

    def encode(self, batch: Batch) -> Outputs:
        features = encode_views(self.backbone, batch)[0]
        return {
            "embeddings": self.head(features),
            "indices": to_device(batch.indices, features),
            "features": features.detach(),
        }

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        f = outputs["embeddings"]  # [n, dim]
        v = candidates_from_bank(self.bank, outputs["indices"], self.config.negatives, progress.step, like=f)
        return instance_loss(f, v, self.config)

    def validation_loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        f = outputs["embeddings"]
        return instance_loss(f, candidates_from_batch(f), self.config)

    def after_step(self, outputs: Outputs, progress: Progress) -> None:
        self.bank.write(outputs["indices"], outputs["embeddings"], self.config.bank_momentum)
