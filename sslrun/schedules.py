"""Schedules depend on the step alone, so that none has state to save."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """Says where a run stands: `step` optimizer steps are done."""

    step: int
    total_steps: int
    steps_per_epoch: int

    @property
    def epochs(self) -> float:
        return self.step / self.steps_per_epoch

    @property
    def fraction(self) -> float:
        return self.step / self.total_steps


def cosine(start: float, end: float, fraction: float) -> float:
    """Return the value of a half cosine from `start` to `end`, at `fraction` of the way."""
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def warmup(step: int, peak_step: int, start: float | None, peak: float) -> float:
    """Return the value of a line that rises to `peak` at `peak_step`. Steps count from 0.

    Step 0 has the share `start` of the peak. With None, the line starts from zero one step earlier.
    """
    if start is None:
        return peak * (step + 1) / (peak_step + 1)
    if step >= peak_step:
        return peak
    return peak * (start + (1 - start) * step / peak_step)
