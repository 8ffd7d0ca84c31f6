from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sslrun.models.config import RGB, ModelConfig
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
    has_new_channels: bool = False
    """Loading has given the first layer another number of channels, which it has yet to learn."""

    @property
    def has_own_bands(self) -> bool:
        """Return whether the first layer is known to read other bands than red, green and blue, in that order."""
        pixel_format = self.preprocessing.pixel_format if self.preprocessing else None
        if pixel_format is None:
            return False
        return pixel_format.channel_count != RGB or pixel_format.rgb_channels != tuple(range(RGB))
