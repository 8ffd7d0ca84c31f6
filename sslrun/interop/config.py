from dataclasses import dataclass

from sslrun.models.config import ModelConfig
from sslrun.settings import setting


@dataclass
class NetworkRunConfig:
    """The `run` section of the commands that use a network and do not train it."""

    dir: str | None = setting("A run folder, or one of its checkpoint folders.", None, path=True)
    checkpoint: str = setting("Which of the run's checkpoints.", "newest", choices=("newest", "best"))


@dataclass
class NetworkChoice:
    """Either `run.dir` or `model` is set. What is None in the preprocessing comes with the network."""

    run: NetworkRunConfig
    model: ModelConfig | None = None
    size: int | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    seed: int = 0
    """Of a model without weights."""
