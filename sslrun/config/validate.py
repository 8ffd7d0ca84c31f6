"""Fills a dataclass from plain values, refusing unknown keys, wrong types and values out of range."""

import contextlib
import dataclasses
import difflib
import math
import operator
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from sslrun.errors import UserError, not_an_option
from sslrun.settings import Rules, rules_of

Schema = TypeVar("Schema")

_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


class UnknownKey(UserError):
    """Refuses a key, and suggests the nearest of the `known` ones."""

    def __init__(self, key: str, known: Iterable[str]) -> None:
        known = [other for other in known if other != key]
        section, _, name = key.rpartition(".")
        siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section]
        # The right name in the wrong section is a likelier slip than a look-alike.
        nearest = [other for other in known if other.rpartition(".")[2] == name]
        nearest = difflib.get_close_matches(key.lower(), nearest or known, n=1, cutoff=0 if nearest else 0.5)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        listing = f"\nThe keys of {section} are: {', '.join(siblings)}." if section and siblings else ""
        super().__init__(f"{key} is not a config key.{hint}{listing}")


def fill(schema: type[Schema], values: Any, section: str, other_keys: Iterable[str] = ()) -> Schema:
    """Return the section with these values, each checked. Errors may also suggest one of the `other_keys`."""
    fields = {field.name: field for field in dataclasses.fields(schema)}  # type: ignore[arg-type]
    if not isinstance(values, Mapping):
        raise UserError(f"{section} is a section. Set one of its keys, such as {section}.{next(iter(fields))}.")
    for name in values:
        if name not in fields:
            raise UnknownKey(f"{section}.{name}", dict.fromkeys([*(f"{section}.{f}" for f in fields), *other_keys]))
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"{section}.{name} needs a value.")
    hints = typing.get_type_hints(schema)
    return schema(
        **{name: checked(f"{section}.{name}", v, hints[name], rules_of(fields[name])) for name, v in values.items()}
    )


def checked(key: str, value: Any, hint: Any, rules: Rules) -> Any:
    """Return the value as the type that `hint` gives, or raise a UserError if it breaks the rules."""
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        return _one_of(key, value, typing.get_args(hint), rules)
    if typing.get_origin(hint) is dict:
        if not (isinstance(value, dict) and all(isinstance(name, str) and name.isidentifier() for name in value)):
            raise UserError(f"{key}={shown(value)} must hold names with values.\nWrite {key}.NAME=VALUE.")
        return value
    if typing.get_origin(hint) is not list:
        return _scalar(key, value, hint, rules)
    (item_type,) = typing.get_args(hint)
    items = [_scalar(key, item, item_type, rules) for item in (value if isinstance(value, list) else [value])]
    if rules.interval and not (len(items) == 2 and items[0] <= items[1]):
        raise UserError(f"{key}={shown(value)} must be [low,high].")
    if rules.length and len(items) != rules.length:
        raise UserError(f"{key}={shown(value)} must be a list of {rules.length} numbers.")
    if not items and item_type is not str:
        raise UserError(f"{key} must not be empty.")
    return items


def _one_of(key: str, value: Any, hints: tuple[Any, ...], rules: Rules) -> Any:
    """Check a value against a union. In `str | list[...]`, the choices are for text, and other rules for the list."""
    takes_a_word_or_a_list = hints[0] is str and typing.get_origin(hints[1]) is list and rules.choices
    if not takes_a_word_or_a_list:
        return None if value is None else checked(key, value, hints[0], rules)
    if value is None and types.NoneType in hints:
        return None
    if type(as_number(value)) in (list, int, float):
        return checked(key, value, hints[1], dataclasses.replace(rules, choices=None))
    if value not in (rules.choices or ()):
        raise not_an_option(key, shown(value), [*(rules.choices or ()), "a list of numbers"])
    return value


def as_number(value: Any) -> Any:
    """Return the number that a text spells, as one from an environment variable does, and any other value as it is."""
    if not isinstance(value, str):
        return value
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(value)
    return value


def _scalar(key: str, value: Any, kind: type, rules: Rules) -> Any:
    value = as_number(value) if kind in (int, float) else value
    if type(value) in (int, float) and kind in (int, float):
        if not abs(value) < 2**63:
            raise UserError(f"{key}={value} must be {'smaller' if value == value else 'a number'}.")
        if kind is int and value != math.floor(value):
            raise UserError(f"{key}={value} must be a whole number, such as {round(value)}.")
        value = kind(value)
    elif type(value) is int and kind is str:
        value = str(value)
    if kind in _TYPE_NAMES and type(value) is not kind and not rules.choices:
        raise UserError(f"{key}={shown(value)} must be {_TYPE_NAMES[kind]}.")
    if rules.choices and value not in rules.choices:
        raise not_an_option(key, shown(value), rules.choices)
    bounds = {name: getattr(rules, name) for name in _BOUNDS if getattr(rules, name) is not None}
    if not all(_BOUNDS[name](value, bound) for name, bound in bounds.items()):
        allowed = " and ".join(f"{name.replace('_', ' ')} {bound}" for name, bound in bounds.items())
        raise UserError(f"{key}={value} is out of range: it must be {allowed}.")
    return value


def shown(value: Any) -> str:
    """Return the value as it is typed on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(shown, value))}]"
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)
