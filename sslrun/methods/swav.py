from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.data.source import Source
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import Method, Outputs, encode_views, project
from sslrun.methods.config import ProjectorConfig
from sslrun.methods.parts.queue import Queue, fit_queue
from sslrun.methods.parts.sinkhorn import PrototypeScorer, sinkhorn, swapped_prediction
from sslrun.models.backbone import Backbone
from sslrun.models.heads import Prototypes, mlp
from sslrun.runtime.comm import own_rows
from sslrun.schedules import Progress
from sslrun.settings import setting


@dataclass
class SwAVConfig(ProjectorConfig):
    prototypes: int = setting("SwAV assigns the images to this many prototypes.", at_least=2)
    temperature: float = setting("The scores that predict the assignments are divided by this temperature.", above=0)
    epsilon: float = setting(
        "Sinkhorn's algorithm divides the scores by this; a lower value gives harder assignments.", above=0
    )
    sinkhorn_iterations: int = setting("Sinkhorn's algorithm balances the assignments in this many rounds.", at_least=1)
    queue_length: int = setting(
        "The queue adds this many earlier images to the assignment, which helps small batches; 0 uses no queue.",
        at_least=0,
    )
    queue_start_epochs: float = setting("SwAV's queue is used after this many epochs.", at_least=0)
    freeze_epochs: float = setting("The prototypes stay frozen for this many epochs at the start.", at_least=0)
    _: KW_ONLY  # So that a subclass may add keys without a default.
    normalize_after_step: bool = setting(
        "The prototypes are scaled back to unit length after each step, as the authors' are; false normalises them "
        "as they are used, so that their gradient only turns them.",
        False,
    )


class SwAV(Method):
    """Caron et al., "Unsupervised Learning of Visual Features by Contrasting Cluster Assignments", 2020.

    Each global view is assigned to prototypes so that the global batch uses them evenly, and all other views
    predict that assignment.
    """

    Config = SwAVConfig
    embedding = "projections"
    shared_outputs = ("directions",)
    _matmul_dtype: torch.dtype | None = None

    def __init__(self, config: SwAVConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        self.head = mlp([backbone.feature_dim, config.hidden_dim, config.output_dim], config.batch_norm)
        self.prototypes = Prototypes(config.output_dim, config.prototypes)
        self.queue: Queue | None = None
        if config.queue_length:
            self.queue = Queue(config.queue_length, views.global_count, config.output_dim)

    @classmethod
    def fit(cls, config: SwAVConfig, source: Source) -> list[str]:
        return fit_queue(config, source)

    def encode(self, batch: Batch) -> Outputs:
        features = encode_views(self.backbone, batch)
        projections = project(self.head, features)
        self._matmul_dtype = projections.dtype
        directions = self.prototypes.weight if self.config.normalize_after_step else self.prototypes.directions()
        return {
            "embeddings": F.normalize(projections, dim=2),
            "directions": directions,
            "projections": projections[:, : self.views.global_count].detach(),
            "features": features[0].detach(),
        }

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        config = self.config
        z = outputs["embeddings"]  # [n, views, dim]
        prototypes = outputs["directions"]  # [prototypes, dim]: the paper's C
        z_global_views = z[:, : self.views.global_count].detach()
        balanced = z_global_views
        if self.queue is not None and progress.epochs >= config.queue_start_epochs:
            balanced = torch.cat([z_global_views, own_rows(self.queue.rows)])
        sharp_score = PrototypeScorer(prototypes, config.epsilon, self._matmul_dtype)
        codes_of = sinkhorn(balanced, sharp_score, config.sinkhorn_iterations)  # It gives the paper's Q.
        score = PrototypeScorer(prototypes, config.temperature, self._matmul_dtype)
        return swapped_prediction(z_global_views, codes_of, z, score)

    def frozen(self, progress: Progress) -> tuple[str, ...]:
        if progress.epochs < self.config.freeze_epochs:
            return ("prototypes.",)
        return ()

    def after_step(self, outputs: Outputs, progress: Progress) -> None:
        if self.config.normalize_after_step:
            weight = self.prototypes.weight
            weight.div_(weight.norm(dim=1, keepdim=True))
        if self.queue is not None:
            self.queue.push(outputs["projections"])
