from dataclasses import dataclass, field

from sslrun.data.config import DataConfig


@dataclass
class Preprocessing:
    """From an image to the network's input [3, size, size], as validation does it."""

    size: int = DataConfig.size
    mean: list[float] = field(default_factory=lambda: DataConfig().mean)
    std: list[float] = field(default_factory=lambda: DataConfig().std)
