"""The head and the keys that DINO and DINOv2 share."""

from collections import OrderedDict
from dataclasses import KW_ONLY, dataclass

import numpy as np
from torch import nn

from sslrun.methods.config import MomentumConfig
from sslrun.models.heads import Prototypes, initialize_linears, mlp
from sslrun.schedules import Progress
from sslrun.settings import setting


@dataclass
class SelfDistillationConfig(MomentumConfig):
    output_norm: bool = setting(
        "With `loss.batch_norm`, also put BatchNorm on the projections, which the paper does not do."
    )
    prototypes: int = setting("The last layer of the head has this many outputs, one for each prototype.", at_least=2)
    temperature: float = setting("The student's scores are divided by this temperature.", above=0)
    teacher_temperature: float = setting(
        "The teacher's scores are divided by this temperature at the start of its warm-up.", above=0
    )
    final_teacher_temperature: float = setting(
        "The teacher's scores are divided by this temperature after its linear warm-up.", above=0
    )
    temperature_warmup_epochs: float = setting(
        "The warm-up of the teacher's temperature takes this many epochs.", at_least=0
    )
    freeze_epochs: float = setting(
        "The last layer of the head stays frozen for this many epochs at the start.", at_least=0
    )
    _: KW_ONLY  # So that a subclass may add keys without a default.
    projector: bool = setting(
        "Three layers project the features before the prototypes score them; false scores the features themselves.",
        True,
    )
    prototype_gain: bool = setting(
        "Each prototype's scores get a learned factor, as in DINOv2, or in DINO with `norm_last_layer` off.", False
    )
    prototype_length: float = setting(
        "The prototypes' weights start as vectors of this length; shorter ones turn faster. The authors have 0.577.",
        1.0,
        above=0,
    )

    def teacher_temperature_at(self, progress: Progress) -> float:
        temperatures = [self.teacher_temperature, self.final_teacher_temperature]
        return float(np.interp(progress.epochs, (0, self.temperature_warmup_epochs), temperatures))


def dino_head(config: SelfDistillationConfig, feature_dim: int) -> nn.Sequential:
    """Return DINO's head, which has three layers called `mlp` and then the `prototypes`."""
    layers = nn.Sequential()
    if config.projector:
        widths = [feature_dim, config.hidden_dim, config.hidden_dim, config.output_dim]
        layers = mlp(widths, config.batch_norm, last_norm=config.output_norm, activation=nn.GELU)
        initialize_linears(layers)
    dim = config.output_dim if config.projector else feature_dim
    prototypes = Prototypes(dim, config.prototypes, config.prototype_length, config.prototype_gain)
    return nn.Sequential(OrderedDict(mlp=layers, prototypes=prototypes))
