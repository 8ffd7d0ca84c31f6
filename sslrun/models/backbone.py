import abc

import numpy as np
from torch import Tensor, nn


class Backbone(nn.Module, abc.ABC):
    """Images to one feature vector each."""

    feature_dim: int
    smallest_side = 1
    """Of a view that it can take: the patch size, if it has one."""

    @abc.abstractmethod
    def forward(self, images: Tensor, keys: np.ndarray | None = None) -> Tensor:
        """[n, 3, side, side] to [n, feature_dim]. Any random choice about a row follows from its key."""

    @abc.abstractmethod
    def units(self) -> list[nn.Module]:
        """The blocks that are sharded, recomputed and compiled one by one. Every forward calls each."""


def units_of(root: nn.Module) -> list[nn.Module]:
    return [unit for module in root.modules() if isinstance(module, Backbone) for unit in module.units()]
