from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import Method, Outputs, encode_views, project
from sslrun.methods.config import ProjectorConfig
from sslrun.methods.parts.blocks import sum_over_blocks
from sslrun.methods.parts.draws import step_generator, to_device
from sslrun.models.backbone import Backbone
from sslrun.models.heads import mlp
from sslrun.runtime.comm import mean, world_size
from sslrun.schedules import Progress
from sslrun.settings import setting

_LAST_KNOT = 5
_POSITIVE_KNOTS = 8


@dataclass
class LeJEPAConfig(ProjectorConfig):
    sigreg_weight: float = setting("SIGReg has this share of LeJEPA's loss, the paper's lambda.", at_least=0, at_most=1)
    directions: int = setting(
        "SIGReg tests the projections along this many random directions, which are drawn anew each step.", at_least=1
    )


class LeJEPA(Method):
    """Balestriero and LeCun, "LeJEPA: Provable and Scalable Self-Supervised Learning Without the Heuristics", 2025.

    Every view's projection should equal the mean of the global views', and SIGReg pulls each view's
    distribution over the global batch toward a standard Gaussian.
    """

    Config = LeJEPAConfig
    embedding = "projections"

    def __init__(self, config: LeJEPAConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        widths = [backbone.feature_dim, config.hidden_dim, config.hidden_dim, config.output_dim]
        self.head = mlp(widths, config.batch_norm)

    def encode(self, batch: Batch) -> Outputs:
        features = encode_views(self.backbone, batch)
        return {"projections": project(self.head, features), "features": features[0].detach()}

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        z = outputs["projections"]  # [n, views, dim]
        centres = z[:, : self.views.global_count].mean(dim=1, keepdim=True)
        directions = to_device(self.directions(progress.step), z)
        prediction_loss = (z - centres).square().mean()
        weight = self.config.sigreg_weight
        return (1 - weight) * prediction_loss + weight * sigreg(z, directions)

    def directions(self, step: int) -> np.ndarray:
        """Return the step's directions [output_dim, directions], which have unit length and are equal on all ranks."""
        generator = step_generator(step, "sslrun.directions")
        normal = torch.randn(self.config.output_dim, self.config.directions, generator=generator)
        return F.normalize(normal.double(), dim=0).numpy()


def sigreg(projections: Tensor, directions: Tensor) -> Tensor:
    """Return the mean Epps-Pulley statistic of the global batch's `projections` [n, views, dim] along `directions`.

    That is n times the integral of |their characteristic function - a Gaussian's|^2, weighted by the Gaussian's.
    The paper takes the trapezoid rule on 17 knots from -5 to 5. The integrand is even and zero at 0, so the
    positive knots suffice.
    """
    spacing = _LAST_KNOT / _POSITIVE_KNOTS
    knots = torch.arange(1, _POSITIVE_KNOTS + 1, dtype=directions.dtype, device=directions.device) * spacing
    gaussian = (-knots.square() / 2).exp()

    def sum_of_waves(block: Tensor) -> Tensor:
        angles = (block @ directions)[..., None] * knots  # [rows, views, directions, knots]
        return torch.stack([angles.cos().sum(dim=0), angles.sin().sum(dim=0)])

    angles_of_an_image = projections.shape[1] * directions.shape[1] * _POSITIVE_KNOTS
    own_mean = sum_over_blocks(sum_of_waves, angles_of_an_image, projections) / len(projections)
    real, imaginary = mean(own_mean)  # The characteristic function, as two [views, directions, knots].
    errors = ((real - gaussian).square() + imaginary.square()) * gaussian
    integrals = spacing * (2 * errors.sum(dim=-1) - errors[..., -1])
    return integrals.mean() * len(projections) * world_size()
