"""Tells a collapse from the health of the training batches' features."""

from dataclasses import dataclass

IMAGES = 256
"""Of a batch, the most that are looked at."""


@dataclass
class CollapseAlarm:
    """Plain values, so that a manifest can hold it."""

    untrained: dict[str, float] | None = None
    """The health at the first check."""
    strikes: int = 0
    """Checks in a row that found a symptom."""
    fired_at: int | None = None
    """The step at which it last began to ring."""

    @property
    def ringing(self) -> bool:
        return self.strikes >= 2

    def check(self, health: dict[str, float], step: int) -> str | None:
        """Returns what to tell the user, when that changes."""
        self.untrained = self.untrained or health
        rang = self.ringing
        self.strikes = self.strikes + 1 if health["spread"] < 0.05 * self.untrained["spread"] else 0
        if self.ringing and not rang:
            self.fired_at = step
            return f"The features have collapsed by step {step}: all images give nearly the same vector."
        return None
