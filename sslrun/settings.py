"""Declares a config key: its default, meaning and valid range, in one place."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Rules:
    doc: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    choices: Sequence[str] | None = None
    length: int | None = None
    interval: bool = False
    """The value is a list [low, high]."""
    operational: bool = False
    """The key does not alter the training, so a run may continue with another value."""
    text: bool = False
    """The command line's value is taken as typed, whatever Hydra's grammar would make of it."""
    path: bool = False
    """Text that is also made absolute."""


def setting(doc: str, default: Any = dataclasses.MISSING, **rules: Any) -> Any:
    """A dataclass field with `Rules`. Bounds on a list hold for each of its items."""
    metadata = {"rules": Rules(doc, **rules)}
    if isinstance(default, list):
        return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def probability(doc: str, default: Any = dataclasses.MISSING) -> Any:
    return setting(doc, default, at_least=0, at_most=1)


def rules_of(field: dataclasses.Field) -> Rules:
    return field.metadata.get("rules", Rules(""))
