from dataclasses import dataclass

import torch.nn.functional as F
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
class VICRegConfig(PerViewConfig):
    invariance_weight: float = setting(
        "VICReg weights the distance between the two views by this factor, the paper's lambda.", at_least=0
    )
    variance_weight: float = setting(
        "VICReg weights each view's variance term by this factor, the paper's mu. At 0 the features collapse.",
        at_least=0,
    )
    covariance_weight: float = setting(
        "VICReg weights each view's covariance term by this factor, the paper's nu.", at_least=0
    )


class VICReg(Method):
    """Bardes et al., "VICReg: Variance-Invariance-Covariance Regularization", 2022, by its Algorithm 1.

    The views' projections should be equal. For each view, over the global batch, every dimension should have
    a standard deviation of at least 1 and no covariance with another.
    """

    Config = VICRegConfig
    embedding = "projections"
    max_views = 2

    def __init__(self, config: VICRegConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        widths = [backbone.feature_dim, config.hidden_dim, config.hidden_dim, config.output_dim]
        self.head = mlp(widths, config.batch_norm, last_bias=False)

    def encode(self, batch: Batch) -> Outputs:
        features, projections = encode_and_project(self.backbone, self.head, batch, self.config.batch_norm_per_view)
        return {"projections": projections, "features": features}

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        z_a, z_b = outputs["projections"].unbind(dim=1)  # Each is [n, dim].
        total = self.config.invariance_weight * F.mse_loss(z_a, z_b)
        for z in gather(outputs["projections"]).unbind(dim=1):
            count, dim = z.shape  # The count is that of the global batch, which in validation may be 1.
            # Scaled so that the covariance matrix is scaled.T @ scaled.
            scaled = (z - z.mean(dim=0)) / max(1, count - 1) ** 0.5
            std = (scaled.square().sum(dim=0) + 1e-4).sqrt()
            total = total + self.config.variance_weight * F.relu(1 - std).mean()
            total = total + self.config.covariance_weight * off_diagonal_squares(scaled, scaled) / dim
        return total
