from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sslrun.models.config import ModelConfig
from sslrun.weights.preprocessing import Preprocessing


@dataclass
class Weights:
    """Holds the tensors of a source, and what else it knows about the network."""

    tensors: dict[str, Tensor]
    path: str
    kind: str | None = None
    """It says in words what the tensors are. With None, their names have to tell."""
    model: ModelConfig | None = None
    preprocessing: Preprocessing | None = None
    step: int | None = None
    warnings: list[str] = field(default_factory=list)
    stated: dict[str, Any] | None = None
    """It holds the keys of `model` that the config.json of a published model states."""

    @property
    def has_own_bands(self) -> bool:
        """Return whether a run has fitted the first layer to its bands, which are not RGB even if they are three."""
        return self.model is not None and self.model.changes_rgb_filters
