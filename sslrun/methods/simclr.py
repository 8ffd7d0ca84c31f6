from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.views.config import ViewsConfig
from sslrun.methods.base import Method, Outputs, encode_views, project
from sslrun.methods.config import ProjectorConfig
from sslrun.methods.parts.contrastive import log_partition
from sslrun.models.backbone import Backbone
from sslrun.models.heads import mlp
from sslrun.runtime.comm import gather, own_rows
from sslrun.schedules import Progress
from sslrun.settings import setting


@dataclass
class SimCLRConfig(ProjectorConfig):
    temperature: float = setting("The contrastive loss divides the cosine similarities by this temperature.", above=0)
    _: KW_ONLY  # So that a subclass may add keys without a default.
    projector: bool = setting(
        "The loss compares the projection head's outputs; false leaves the head out, and compares the features.", True
    )


class SimCLR(Method):
    """Chen et al., "A Simple Framework for Contrastive Learning of Visual Representations", 2020."""

    Config = SimCLRConfig
    embedding = "projections"

    def __init__(self, config: SimCLRConfig, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__(config, backbone, views)
        self.head = nn.Sequential()
        if config.projector:
            self.head = mlp([backbone.feature_dim, config.hidden_dim, config.output_dim], config.batch_norm)

    def encode(self, batch: Batch) -> Outputs:
        features = encode_views(self.backbone, batch)
        return {"projections": project(self.head, features), "features": features[0].detach()}

    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        return nt_xent(outputs["projections"], self.config.temperature)


def nt_xent(projections: Tensor, temperature: float) -> Tensor:
    """Return the mean of -log(e^p / (e^p + sum of e^q)) over ordered pairs of views of one image.

    `projections` is [n, views, dim]. p is the pair's similarity over the temperature, and the q are
    those of its first view to all views of all other images. A rank computes only its own rows.
    """
    count, views, _ = projections.shape
    z = F.normalize(projections, dim=2)
    z_global = gather(z)  # [global batch, views, dim]
    anchors = z / temperature
    # An anchor's negatives are all rows of the flattened z_global but the views of its own image.
    global_indices = torch.arange(len(z_global) * views, device=z.device).view(-1, views)
    same_image = own_rows(global_indices).repeat_interleave(views, dim=0)  # [n * views, views]
    log_negatives = log_partition(anchors.flatten(0, 1), z_global.flatten(0, 1), same_image).view(count, views, 1)
    positives = anchors @ z.transpose(1, 2)  # [n, views, views]
    is_other_view = 1 - torch.eye(views, dtype=z.dtype, device=z.device)
    pair_losses = torch.logaddexp(positives, log_negatives) - positives  # The paper's l(i, j).
    return (pair_losses * is_other_view).sum() / (count * views * (views - 1))
