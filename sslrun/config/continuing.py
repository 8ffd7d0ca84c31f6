"""Lets a run continue with the values that it began with, where sslrun's defaults or recipes have changed since.

Only a value that comes with sslrun yields to the run's. What the user has typed, or has written in a file of their
own, stands, and the plan refuses it if it differs from the checkpoint's.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from sslrun.config.parse import SECTIONS, schema_of
from sslrun.config.schema import Values, former_values
from sslrun.settings import rules_of

_NAMED_BY_THE_USER = ("data", "model", "adapt")
"""Another `name` in one of these sections is the user's choice, since no default ever changes it."""


def begun_with(
    values: Values, previous: Mapping[str, Any], shipped: Collection[str], users: Collection[str]
) -> dict[str, Any]:
    """Return the keys that keep the values of `previous`, which is the config in the run's checkpoint.

    `shipped` are the keys that sslrun's own files set, and `users` are the keys and groups that the user sets.
    """
    if values["loss"].get("name") != previous["loss"]["name"]:
        return {}
    kept = {}
    for section in SECTIONS:
        stored = previous.get(section, {})
        if _is_another_choice(section, values[section], stored, users, shipped):
            continue
        schema = schema_of(section, values[section])
        before = former_values(schema) | stored
        for field in dataclasses.fields(schema):
            key = f"{section}.{field.name}"
            rules = rules_of(field)
            if rules.operational or key in users or field.name not in before:
                continue
            has_former_default = rules.former is not dataclasses.MISSING and before[field.name] == rules.former
            if key in shipped or has_former_default:
                kept[key] = before[field.name]
    return kept


def _is_another_choice(
    section: str, now: Values, stored: Mapping[str, Any], users: Collection[str], shipped: Collection[str]
) -> bool:
    """Return whether the user has chosen another option for the section, to which the stored values do not apply."""
    is_renamed = "name" in stored and now.get("name") != stored["name"]
    chose_the_name = section in users and f"{section}.name" not in shipped
    return is_renamed and (section in _NAMED_BY_THE_USER or chose_the_name)
