"""Tells a collapse from the vectors that a training batch gave. docs/training.md lists the symptoms.

The backbone's features hardly show an early collapse, because the head takes the brunt. So the method's embeddings
are watched too. A low rank alone is no symptom: healthy BYOL and SimSiam start with three or four directions.
"""

from dataclasses import dataclass, field

from torch import Tensor

from sslrun.evaluation.health import rankme, spectrum, spread

IMAGES, DIMENSIONS = 128, 2048
"""At most this many images and dimensions of a batch are looked at."""
PATIENCE = 3
"""This many checks in a row start the alarm, or end it."""

_FALL = 0.1
"""A symptom needs its figure below this share of the first: an untrained network can look collapsed."""
_PARALLEL_SPREAD = 0.02
_SHRUNK_SPREAD = 0.7
"""A loss on directions alone may let the scale fall, but it keeps them spread."""
_FLAT_TAIL = 0.015
_FLAT_RANK = 0.8
"""Prototype scores can be flat while the backbone gains rank, as in early DINOv2."""
_FEWEST_FOR_TAIL = 8

_ADVICE = (
    "Such features are of no use. Check that the part of the method that prevents a collapse is on (predictor, "
    "stop-gradient, variance term, centring). If it is, try a lower optim.lr, more optim.warmup_fraction, less "
    "optim.weight_decay or stronger views."
)

Signs = dict[str, float]


def earliest_alarm(every: int) -> int:
    """Return the first step at which the alarm can ring. The check of step 1 only gives the figures to compare with."""
    if every == 1:
        return 1 + PATIENCE
    return every * PATIENCE


def signs_of(features: Tensor, embeddings: Tensor | None) -> Signs:
    """Return the figures that can show a collapse. Both arguments have a row an image."""
    signs = {"feature_rankme": rankme(features), "feature_spread": spread(features)}
    if embeddings is not None:
        signs["embedding_spread"] = spread(embeddings)
        signs["embedding_std"] = float(embeddings.double().var(dim=0, correction=0).mean().sqrt())
        if min(embeddings.shape) >= _FEWEST_FOR_TAIL:
            signs["embedding_tail"] = float(spectrum(embeddings)[2:].sum())
    return signs


def symptom(now: Signs, first: Signs) -> str | None:
    def fell(key: str, limit: float = float("inf")) -> bool:
        return key in now and key in first and now[key] < min(limit, _FALL * first[key])

    for name in ("feature", "embedding"):
        key = f"{name}_spread"
        if fell(key, _PARALLEL_SPREAD):
            return f"all images' {name}s point the same way (spread {now[key]:.2g}, at first {first[key]:.2g})"
    key = "embedding_std"
    if fell(key) and now["embedding_spread"] < _SHRUNK_SPREAD:
        return f"the embeddings are shrinking to a point (standard deviation {now[key]:.2g}, at first {first[key]:.2g})"
    key = "embedding_tail"
    if fell(key, _FLAT_TAIL) and now["feature_rankme"] < _FLAT_RANK * first["feature_rankme"]:
        return (
            f"the embeddings vary in only one or two directions (the others hold {now[key]:.1%} of the variance, "
            f"at first {first[key]:.0%})"
        )
    return None


@dataclass
class CollapseAlarm:
    """Follows the symptoms from check to check. Its fields are plain values, so that a manifest can hold them."""

    first: Signs = field(default_factory=dict)
    """These are the figures of the first check."""
    ringing: bool = False
    streak: int = 0
    """This many checks in a row spoke against `ringing`."""
    fired_at: int | None = None
    """It last began to ring at this step."""

    @property
    def may_ring(self) -> bool:
        """Return whether it could be ringing after one more check."""
        return self.ringing or self.streak == PATIENCE - 1

    def check(self, signs: Signs, step: int) -> str | None:
        """Return what to tell the user, when the alarm starts or ends."""
        self.first = signs | self.first
        found = symptom(signs, self.first)
        if bool(found) == self.ringing:
            self.streak = 0
        else:
            self.streak += 1
        if self.streak < PATIENCE:
            return None
        self.ringing = not self.ringing
        self.streak = 0
        if not self.ringing:
            return f"The features have recovered from their collapse by step {step}."
        self.fired_at = step
        return f"The features have collapsed by step {step}: {found}. {_ADVICE}"
