"""One call of the Python API, as the caller hands it to its child process."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sslrun.errors import UserError, brief
from sslrun.plugins import register_class


@dataclass(frozen=True)
class Request:
    command: str
    overrides: list[str]
    keys: dict[str, Any]
    """The values of `config=`, by dotted key."""
    dataset: Any
    val_dataset: Any
    scratch: Path
    """A folder that lasts as long as the call."""
    job_number: int
    """How many earlier calls have run on ranks. Under srun or torchrun it tells their jobs apart."""

    @property
    def outcome_file(self) -> Path:
        """Return the JSON file in which the child leaves its `result` or its `failure`."""
        return self.scratch / "outcome.json"


def checked_overrides(overrides: Sequence[object]) -> list[str]:
    """Return the positional arguments of a call, or raise a UserError if one is not a string."""
    for override in overrides:
        if not isinstance(override, str):
            raise UserError(
                f'Each override is a string such as "train.epochs=10", and one is a {type(override).__name__}.\n'
                "Pass a list as *overrides, a dict as config=, and images as dataset=."
            )
    return [str(override) for override in overrides]


def dotted_keys(config: object) -> dict[str, Any]:
    """Return a nested `config=` as plain values by dotted key."""
    if config is None:
        return {}
    if not isinstance(config, Mapping):
        raise UserError(f'config= is a {type(config).__name__}.\nPass a dict, such as {{"train": {{"epochs": 10}}}}.')
    try:
        return dict(_flattened(config, prefix=""))
    except RecursionError:
        raise UserError("config= contains itself, or is nested without end.\nPass plain keys and values.") from None


def _flattened(node: Mapping, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in _resolved(node).items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{key}.")
        else:
            yield key, _plain(key, value)


def _resolved(node: Any) -> Any:
    """Resolve a config of the caller's own Hydra here, where its interpolations have their meaning."""
    if not isinstance(node, DictConfig | ListConfig):
        return node
    try:
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"config= cannot be resolved: {brief(error)}") from None


def _plain(key: str, value: Any) -> Any:
    value = _resolved(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(key, item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, type):
        return register_class(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise UserError(
        f"config= holds a {type(value).__name__} for {key}.\n"
        "Give a number, text, a path, a list or None, or for a method or a backbone its class."
    )
