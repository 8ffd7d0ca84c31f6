from dataclasses import dataclass, field

from torch import Tensor

from sslrun.interop.preprocessing import Preprocessing
from sslrun.models.config import ModelConfig


@dataclass
class Weights:
    """One network's tensors, and what their source knows about it."""

    tensors: dict[str, Tensor]
    path: str
    kind: str
    """In words, such as "DINO's teacher"."""
    model: ModelConfig | None = None
    preprocessing: Preprocessing | None = None
    step: int | None = None
    warnings: list[str] = field(default_factory=list)
