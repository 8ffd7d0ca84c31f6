from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.data.source import Source
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import Method, Outputs, encode_views
from sslrun.methods.config import MomentumConfig
from sslrun.methods.parts.contrastive import log_partition
from sslrun.methods.parts.ema_teacher import Teacher
from sslrun.methods.parts.queue import Queue, fit_queue
from sslrun.models.backbone import Backbone
from sslrun.models.heads import mlp
from sslrun.schedules import Progress
from sslrun.settings import setting


@dataclass
class MoCoV2Config(MomentumConfig):
    temperature: float = setting("The contrastive loss divides the cosine similarities by this temperature.", above=0)
    output_norm: bool = setting(
        "With `loss.batch_norm`, also put BatchNorm on the projections, which the paper does not do."
    )
    averaged_statistics: bool = setting(
        "Let the teacher's BatchNorm use a moving average of the student's statistics, not the batch's."
    )
    queue_length: int = setting("The queue holds this many earlier keys, which serve as negatives.", at_least=1)


class MoCoV2(Method):
    """Chen et al., "Improved Baselines with Momentum Contrastive Learning", 2020.

    One view's query picks the other's key from among a queue of earlier keys. In a long run, batch statistics
    can give the right key away. The paper shuffles samples among GPUs against that, which would make the result
    depend on the ranks, so this teacher can normalise with averaged statistics instead.
    """

    Config = MoCoV2Config
    embedding = "keys"
    max_views = 2
    couples_samples = False

    def __init__(self, config: MoCoV2Config, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        widths = [backbone.feature_dim, config.hidden_dim, config.output_dim]
        self.head = mlp(widths, config.batch_norm, last_norm=config.output_norm)
        self.teacher = Teacher(self, ["backbone", "head"], config.averaged_statistics)
        self.queue = Queue(config.queue_length, config.output_dim)

    @classmethod
    def fit(cls, config: MoCoV2Config, source: Source) -> list[str]:
        return fit_queue(config, source)

    def encode(self, batch: Batch) -> Outputs:
        features = encode_views(self.backbone, batch, [0])[0]
        teacher_features = encode_views(self.teacher["backbone"], batch, [1])[0]
        keys = self.teacher["head"](teacher_features)
        return {"queries": self.head(features), "keys": keys, "features": features.detach()}

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        q = F.normalize(outputs["queries"], dim=1) / self.config.temperature  # [n, dim]
        k = F.normalize(outputs["keys"].detach(), dim=1)  # [n, dim]
        l_pos = (q * k).sum(dim=1)  # [n]
        l_neg = log_partition(q, self.queue.rows)  # [n]: the logsumexp of the logits for all keys in the queue
        # InfoNCE is the cross-entropy with the positive as the label.
        return (torch.logaddexp(l_pos, l_neg) - l_pos).mean()

    def after_step(self, outputs: Outputs, progress: Progress) -> None:
        self.teacher.follow(self, self.config, progress)
        self.queue.push(outputs["keys"])
