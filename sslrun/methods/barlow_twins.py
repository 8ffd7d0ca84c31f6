from dataclasses import dataclass

from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import Method, Outputs
from sslrun.methods.parts.correlation import off_diagonal_squares
from sslrun.methods.parts.per_view import PerViewConfig, encode_and_project
from sslrun.models.backbone import Backbone
from sslrun.models.heads import mlp
from sslrun.runtime.comm import gather
from sslrun.schedules import Progress
from sslrun.settings import setting


@dataclass
class BarlowTwinsConfig(PerViewConfig):
    redundancy_weight: float = setting(
        "Barlow Twins weights the off-diagonal correlations by this factor, the paper's lambda.", at_least=0
    )


class BarlowTwins(Method):
    """Zbontar et al., "Barlow Twins: Self-Supervised Learning via Redundancy Reduction", 2021.

    The two views' cross-correlation C over the global batch should be the identity. The loss is the sum of
    (1 - C_ii)^2, plus lambda times the sum of the other C_ij^2.
    """

    Config = BarlowTwinsConfig
    embedding = "projections"
    max_views = 2

    def __init__(self, config: BarlowTwinsConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        widths = [backbone.feature_dim, config.hidden_dim, config.hidden_dim, config.output_dim]
        self.head = mlp(widths, config.batch_norm, last_bias=False)

    def encode(self, batch: Batch) -> Outputs:
        features, projections = encode_and_project(self.backbone, self.head, batch, self.config.batch_norm_per_view)
        return {"projections": projections, "features": features}

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        z = gather(outputs["projections"])  # [global batch, 2, dim]
        centred = z - z.mean(dim=0)
        variance = centred.square().mean(dim=0)
        # Scaled so that C = z_a.T @ z_b. The epsilon is that of the BatchNorm with which the authors standardise.
        scale = ((variance + 1e-5) * len(z)).rsqrt()
        z_a, z_b = (centred * scale).unbind(dim=1)
        c_diagonal = (z_a * z_b).sum(dim=0)
        invariance = (1 - c_diagonal).square().sum()
        redundancy = off_diagonal_squares(z_a, z_b)
        return invariance + self.config.redundancy_weight * redundancy
