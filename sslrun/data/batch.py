from dataclasses import dataclass, field

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """A batch holds one rank's samples, ready for the network."""

    views: list[Tensor]
    """Each view is [n, channels, side, side]. Global views come first."""
    labels: Tensor
    indices: np.ndarray
    keys: np.ndarray
    """The samples' random keys (see `sslrun.seeding`) stay on the host."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """These tensors were loaded beside the images, such as a teacher's cached outputs. Each has a row a sample."""

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice) -> "Batch":
        views = [view[rows] for view in self.views]
        extras = {name: tensor[rows] for name, tensor in self.extras.items()}
        return Batch(views, self.labels[rows], self.indices[rows], self.keys[rows], extras)

    def split(self, size: int) -> list["Batch"]:
        return [self[start : start + size] for start in range(0, len(self), size)]
