"""Which checkpoint is the best. Its manifest holds its score, so that the choice outlives any interruption."""

import math
from dataclasses import dataclass

from sslrun.checkpoint.manifest import Manifest

_LOWER_IS_BETTER = {"val/loss"}


@dataclass(frozen=True)
class Score:
    metric: str
    value: float
    step: int

    @classmethod
    def of(cls, manifest: Manifest) -> "Score":
        return cls(**manifest["best"], step=manifest["step"])

    def beats(self, other: "Score | None") -> bool:
        """Of equals, the one that has trained for longer."""
        if not math.isfinite(self.value):
            return False
        if other is None or other.metric != self.metric:
            return True
        sign = -1 if self.metric in _LOWER_IS_BETTER else 1
        return (sign * self.value, self.step) > (sign * other.value, other.step)
