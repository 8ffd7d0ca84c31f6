from dataclasses import KW_ONLY, dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import Method, Outputs
from sslrun.methods.config import MomentumConfig
from sslrun.methods.parts.contrastive import log_partition
from sslrun.methods.parts.ema_teacher import Teacher
from sslrun.methods.parts.per_view import PerViewConfig, encode_and_project
from sslrun.models.backbone import Backbone
from sslrun.models.heads import mlp
from sslrun.models.vit import VisionTransformer
from sslrun.runtime.comm import gather
from sslrun.schedules import Progress
from sslrun.settings import setting


@dataclass
class MoCoV3Config(MomentumConfig, PerViewConfig):
    temperature: float = setting("The contrastive loss divides the cosine similarities by this temperature.", above=0)
    layers: int = setting(
        "The projection head has this many layers: 2 for the paper's ResNets, and 3 for its ViTs.", at_least=1
    )
    _: KW_ONLY  # So that a subclass may add keys without a default.
    teacher_moves_first: bool = setting(
        "The teacher moves with the momentum of the next step, like the authors', which moves as a step begins.", False
    )


class MoCoV3(Method):
    """Chen et al., "An Empirical Study of Training Self-Supervised Vision Transformers", 2021.

    Each view's query picks its image from the teacher's keys for the other view of the global batch.
    The loss adds up the two cross-entropies, each times twice the temperature.
    """

    Config = MoCoV3Config
    embedding = "keys"
    max_views = 2

    def __init__(self, config: MoCoV3Config, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        hidden = config.hidden_dim
        output = config.output_dim
        widths = [backbone.feature_dim, *[hidden] * (config.layers - 1), output]
        self.head = mlp(widths, config.batch_norm, last_norm=True)
        for_vit = isinstance(backbone, VisionTransformer)  # As in the authors' code.
        self.predictor = mlp([output, hidden, output], config.batch_norm, last_bias=False, last_norm=for_vit)
        self.teacher = Teacher(self, ["backbone", "head"])

    def encode(self, batch: Batch) -> Outputs:
        per_view = self.config.batch_norm_per_view
        query_head = nn.Sequential(self.head, self.predictor)
        features, queries = encode_and_project(self.backbone, query_head, batch, per_view)
        _, keys = encode_and_project(self.teacher["backbone"], self.teacher["head"], batch, per_view)
        return {"queries": queries, "keys": keys, "features": features}

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        """Return the paper's ctr(q1, k2) + ctr(q2, k1), with both terms side by side along dimension 1."""
        tau = self.config.temperature
        q = F.normalize(outputs["queries"], dim=2) / tau  # [n, 2, dim]: (q1, q2)
        k_swapped = outputs["keys"].detach().flip(dims=[1])  # [n, 2, dim]: (k2, k1)
        k = F.normalize(k_swapped, dim=2)
        k_global = gather(k)  # [global batch, 2, dim]
        log_denominators = torch.stack([log_partition(q[:, view], k_global[:, view]) for view in range(2)], dim=1)
        positive_logits = (q * k).sum(dim=2)  # [n, 2]
        cross_entropies = log_denominators - positive_logits
        return 2 * tau * cross_entropies.sum(dim=1).mean()

    def after_step(self, outputs: Outputs, progress: Progress) -> None:
        if self.config.teacher_moves_first:
            progress = replace(progress, step=progress.step + 1)
        self.teacher.follow(self, self.config, progress)
