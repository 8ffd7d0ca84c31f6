"""The keys of each protocol of `sslrun evaluate`."""

from dataclasses import dataclass

from sslrun.settings import setting


@dataclass
class LinearConfig:
    lrs: list[float] = setting(
        "Peak learning rates, all trained in one pass.", [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0], above=0
    )
    epochs: int | None = setting("Passes over the training set; null is 30, or 300 steps if more.", None, at_least=1)
    batch_size: int = setting("Images in a step.", 1024, at_least=1)
    weight_decay: float = setting("Of the probe's weights.", 0.0, at_least=0)
    held_out: float = setting("Share of each training class on which the rate is chosen.", 0.1, above=0, below=1)
