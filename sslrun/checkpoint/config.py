"""The `checkpoint` keys."""

from dataclasses import dataclass

from sslrun.monitor.metrics import BEST_CHOICES
from sslrun.settings import Section, setting


@dataclass
class CheckpointConfig(Section):
    every_steps: int | None = setting(
        "Save a checkpoint at each step that is a multiple of this number.", None, at_least=1, operational=True
    )
    every_minutes: float | None = setting(
        "Save a checkpoint when this many minutes have passed since the last one.", 10.0, above=0, operational=True
    )
    keep: int = setting("Keep this many of the newest checkpoints.", 2, at_least=1, operational=True)
    best: str = setting(
        "Also keep the checkpoint that is best by this metric. The weights in `model.weights` compete too. `auto` uses "
        "the first that the run measures of validation kNN, mIoU, kNN on the training images and RankMe.",
        "auto",
        choices=("auto", "none", *BEST_CHOICES),
        operational=True,
    )
