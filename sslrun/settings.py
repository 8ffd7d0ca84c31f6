"""Declares config keys, each with its default, meaning and valid range, and the sections that hold them."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar


@dataclasses.dataclass(frozen=True)
class Rules:
    """A key's help, and the values that it allows."""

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
    former: Any = dataclasses.field(default_factory=lambda: dataclasses.MISSING)
    """Earlier releases trained as with this value, and not as with the default. A run that they began keeps it."""


def setting(doc: str, default: Any = dataclasses.MISSING, **rules: Any) -> Any:
    """Return a dataclass field for a key, with its help and `Rules`. Bounds on a list hold for each item."""
    metadata = {"rules": Rules(doc, **rules)}
    if isinstance(default, list):
        return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def probability(doc: str, default: Any = dataclasses.MISSING) -> Any:
    """Return a `setting` whose value lies between 0 and 1."""
    return setting(doc, default, at_least=0, at_most=1)


def rules_of(field: dataclasses.Field) -> Rules:
    return field.metadata.get("rules", Rules(""))


class Section:
    """The base of the dataclasses that hold config keys. Once a section is frozen, its keys cannot be assigned.

    They are not frozen dataclasses, because users' own configs extend them as ordinary ones.
    """

    __slots__ = ("_frozen",)

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, "_frozen", False):
            raise dataclasses.FrozenInstanceError(f"cannot assign to {name!r}: the config is final")
        super().__setattr__(name, value)


AnySection = TypeVar("AnySection", bound=Section)


def frozen_copy(section: AnySection, **changes: Any) -> AnySection:
    """Return a copy with these values, in which neither it nor a section inside it can be changed."""
    return _copy(section, changes, frozen=True)


def editable_copy(section: AnySection) -> AnySection:
    """Return a copy that may be changed, for code that must not reach the original, such as a user's."""
    return _copy(section, {}, frozen=False)


def _copy(section: AnySection, changes: dict[str, Any], frozen: bool) -> AnySection:
    if changes.keys() - vars(section).keys():
        raise TypeError(f"{type(section).__name__} lacks one of {list(changes)}")
    result = copy.copy(section)
    for name, value in (vars(section) | changes).items():
        if isinstance(value, Section):
            vars(result)[name] = _copy(value, {}, frozen)
        else:
            vars(result)[name] = copy.deepcopy(value)
    object.__setattr__(result, "_frozen", frozen)
    return result
