"""How a run's network compares with the one that it started from, as verdict.json and the checkpoints hold it."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sslrun.runtime.atomic_files import write_atomically

FORMAT = 1

BETTER = "better"
WORSE = "worse"
NO_CHANGE = "no_change"
UNKNOWN = "unknown"
"""Nothing could be compared, or only figures without labels, which showed no harm."""


@dataclass(frozen=True)
class Comparison:
    """One metric at step 0 and now, on the same images."""

    metric: str
    outcome: str
    start: float
    now: float
    images: int
    p_value: float | None
    """The two-sided p of the paired test. A figure without labels has none."""


@dataclass(frozen=True)
class Judgement:
    """What one validation step says about the training so far."""

    step: int
    outcome: str
    clearly_worse: bool
    """Whether the evidence is strong enough to stop a run, although it is looked at again and again."""
    comparisons: list[Comparison]
    summary: str
    """The outcome and its evidence in words."""
    caveat: str | None = None
    """This says so if validation images are also training images."""

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Judgement":
        """Return the judgement that `dataclasses.asdict` made `stored` of."""
        comparisons = [Comparison(**comparison) for comparison in stored["comparisons"]]
        return cls(
            stored["step"],
            stored["outcome"],
            stored["clearly_worse"],
            comparisons,
            stored["summary"],
            stored.get("caveat"),
        )


def write_judgements(path: Path, judgements: list[Judgement]) -> None:
    """Write the last judgement at the top level of the file, and the others under `earlier`."""
    if not judgements:
        path.unlink(missing_ok=True)
        return
    *earlier, last = map(dataclasses.asdict, judgements)
    write_atomically(path, json.dumps({"format": FORMAT, **last, "earlier": earlier}, indent=1) + "\n")


def read_judgements(path: Path, last_step: int) -> list[Judgement]:
    """Return the file's judgements up to this step, in order. A missing or damaged file has none."""
    try:
        content = json.loads(path.read_bytes())
        judgements = [Judgement.of(stored) for stored in [*content["earlier"], content]]
        return [judgement for judgement in judgements if judgement.step <= last_step]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []
