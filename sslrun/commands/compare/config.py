"""Turns the composed values of `compare` into a checked list of models, and one evaluation for them all."""

import copy
import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sslrun.commands.evaluate import command as evaluate
from sslrun.commands.evaluate.config import Job
from sslrun.config.schema import Values
from sslrun.config.validate import fill, shown
from sslrun.errors import UserError
from sslrun.settings import Section, setting

EXAMPLE = "'compare.models=[runs/a,hf://facebook/dinov2-small]'"
WITH_KEYS = "To give one model its keys, list it as {weights:FILE,KEY:VALUE}, without `model.` before a key."


@dataclass
class CompareConfig(Section):
    models: list[Any] = setting(
        "These are compared: runs, checkpoints, weights files, exports and hf://OWNER/NAME models. "
        "An item may also be a mapping of `model` keys, `size`, `mean` and `std`, such as {weights:FILE,size:112}.",
        [],
    )
    start: bool = setting("Also score the network that each run started from, at the run's size.", True)


@dataclass(frozen=True)
class Entry:
    """Names one model. Nothing is known of it yet, since whatever is wrong with it belongs in its row."""

    label: str
    model: dict[str, Any]
    """These are its `model` keys."""
    data: dict[str, Any]
    """These are its `size`, `mean` and `std`, of which None follows the weights."""
    checkpoint: str = "newest"
    seed: int = 0
    """It initialises a model that has no weights."""
    is_final: bool = False
    """If true, the keys are those that a run began with, and none follows the weights."""
    bands: dict[str, Any] = field(default_factory=dict)
    """These are that run's keys of its pixel format."""


@dataclass(frozen=True)
class Comparison:
    entries: list[Entry]
    start: bool
    job: Job
    """It scores each model, once that has taken the place of its network."""
    names_protocol: bool
    """If this is false, the protocol is kNN only because the user has set no key of `eval`."""


def parse_comparison(values: Values, typed_keys: Sequence[str]) -> Comparison:
    values = copy.deepcopy(values)
    section = values.pop("compare")
    items = section.pop("models", None) if isinstance(section, dict) else None
    if not isinstance(items, list) or not items:
        raise UserError(f"compare needs a list of models.\nAdd {EXAMPLE}, with the quotes.")
    config = fill(CompareConfig, section, "compare")
    if "model" in values:
        raise UserError(f"compare takes its networks from compare.models, and no `model` keys.\n{WITH_KEYS}")
    # The stand-in lets `evaluate` check all the other keys, and names the default `out`.
    values["run"] = {**values["run"], "dir": "compare"}
    job = evaluate.parse(values, typed_keys)
    shared = job.network
    data = {"size": shared.size, "mean": shared.mean, "std": shared.std}
    entries = []
    for item in items:
        for label, keys in _labelled_keys(item):
            own_data = {key: keys.pop(key, value) for key, value in data.items()}
            entries.append(Entry(label, keys, own_data, shared.run.checkpoint, shared.seed))
    names_protocol = job.name != "knn" or any(key.partition(".")[0] == "eval" for key in typed_keys)
    return Comparison(entries, config.start, job, names_protocol)


def _labelled_keys(item: Any) -> list[tuple[str, dict[str, Any]]]:
    """Return the label and the keys of each model that an item of `compare.models` stands for."""
    if isinstance(item, dict):
        keys = [f"{key}={shown(value)}" for key, value in item.items() if key != "weights"]
        return [(" ".join([str(item.get("weights") or "untrained"), *keys]), dict(item))]
    if not isinstance(item, str) or not item:
        raise UserError(f"compare.models has {item!r}, which is no path and no name.\nWrite it as {EXAMPLE}.")
    path = os.path.expanduser(item)
    # No shell expands a pattern inside the list.
    matches = [] if os.path.exists(path) or glob.escape(path) == path else sorted(glob.glob(path))
    return [(source, {"weights": source}) for source in matches or [item]]
