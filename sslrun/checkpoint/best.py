"""Decides which checkpoint is the best. Its manifest holds its score, so the choice outlives any interruption."""

import math
from dataclasses import dataclass

from sslrun.checkpoint.manifest import Manifest
from sslrun.monitor.metrics import BEST_CHOICES, OUTCOME


@dataclass(frozen=True)
class Score:
    metric: str
    value: float
    step: int

    @classmethod
    def of(cls, manifest: Manifest) -> "Score":
        """Return the score that a best checkpoint was saved with."""
        return cls(**manifest["best"], step=manifest["step"])

    def beats(self, other: "Score | None") -> bool:
        """Return whether this score is better. Of equal values the later wins, but none displaces the start."""
        if not math.isfinite(self.value):
            return False
        if other is None or other.metric != self.metric:
            return True
        if self.value == other.value:
            return self.step > other.step > 0
        if BEST_CHOICES[self.metric].lower_is_better:
            return self.value < other.value
        return self.value > other.value


@dataclass(frozen=True)
class BestRule:
    """Says which validation steps compete for the best checkpoint, and by what."""

    metric: str | None
    """With None, no best checkpoint is kept."""
    start_competes: bool = False
    """Whether step 0 does. Loaded weights are worth keeping, and random ones are not."""
    worse_competes: bool = True
    """Whether a step does that the verdict calls worse than step 0, which it may do by another metric."""

    def score(self, step: int, metrics: dict[str, float]) -> Score | None:
        """Return the score of a validation step, or None if it does not compete."""
        if self.metric is None or self.metric not in metrics:
            return None
        if step == 0 and not self.start_competes:
            return None
        if metrics.get(OUTCOME, 0) < 0 and not self.worse_competes:
            return None
        return Score(self.metric, metrics[self.metric], step)
