"""Tells whether a config continues the same training as a checkpoint's."""

from typing import Any

from sslrun.config.schema import Config, former_values, settings_of

_OF_THE_INDEX = ("data.repeated_rows", "data.label_separator")
"""These keys only shape the list of images, and a run from before them has its own."""


def changed_settings(before: dict[str, Any], config: Config) -> list[str]:
    """Return a line for each key that alters the training and differs from the stored config `before`."""
    # These only feed `optim.lr` and the number of steps, which are compared.
    derived = {"optim.base_lr", "optim.lr_scaling"} | ({"train.epochs"} if config.train.steps else set())
    lines = []
    for key, value, rules in settings_of(config):
        section, _, name = key.rpartition(".")
        node = getattr(config, section) if section else config
        old = (before.get(section, {}) if section else before).get(name, former_values(type(node)).get(name))
        if key == "data.channels" and "auto" in (old, value):  # A run from before this key took all images as RGB.
            old, value = ("rgb" if channels == "auto" else channels for channels in (old, value))
        if key in _OF_THE_INDEX and name not in before["data"]:
            continue
        if old != value and not rules.operational and key not in derived:
            lines.append(f"{key}: {old} before, {value} now")
    return lines
