"""The whole config. Importing it does not import torch, so help and most errors need not wait for that."""

import dataclasses
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf

from sslrun.adapt.config import AdaptConfig
from sslrun.checkpoint.config import CheckpointConfig
from sslrun.data.config import DataConfig
from sslrun.data.views.config import ViewsConfig
from sslrun.engines.config import DistributedConfig
from sslrun.evaluation.config import EvalConfig
from sslrun.methods.config import MethodConfig
from sslrun.models.config import ModelConfig
from sslrun.monitor.config import MonitorConfig
from sslrun.monitor.trackers.destinations import without_credentials
from sslrun.optim.config import OptimConfig
from sslrun.run_folder import RunConfig
from sslrun.settings import Rules, Section, frozen_copy, rules_of, setting
from sslrun.teacher.config import TeacherConfig
from sslrun.training.config import TrainConfig

Values = dict[str, Any]
"""A command's keys as plain nested values, before they are checked."""


@dataclass
class Config(Section):
    run: RunConfig
    data: DataConfig
    views: ViewsConfig
    model: ModelConfig
    loss: MethodConfig
    optim: OptimConfig
    adapt: AdaptConfig
    teacher: TeacherConfig
    train: TrainConfig
    eval: EvalConfig
    monitor: MonitorConfig
    checkpoint: CheckpointConfig
    distributed: DistributedConfig
    seed: int = setting(
        "This seed decides the initial weights, the order of the images and every random view.",
        0,
        at_least=0,
        below=2**63,
    )

    def with_keys(self, keys: Mapping[str, Any]) -> "Config":
        """Return a frozen copy with these values, whose keys are written as in `{"train.steps": 10}`."""
        config = frozen_copy(self)
        for key, value in keys.items():
            section, name = key.split(".")
            config = frozen_copy(config, **{section: frozen_copy(getattr(config, section), **{name: value})})
        return config

    def stored(self) -> dict[str, Any]:
        """Return the values as a run keeps them: without credentials, and with the keys of one invocation reset."""
        values = dataclasses.asdict(self)
        values["train"]["stop_at"] = None
        values["run"]["accept_changes"] = False
        if self.monitor.mlflow is not None:
            values["monitor"]["mlflow"] = without_credentials(self.monitor.mlflow)
        return values


def _keys_where(holds: Callable[[Rules], bool]) -> tuple[str, ...]:
    sections = {name: hint for name, hint in typing.get_type_hints(Config).items() if dataclasses.is_dataclass(hint)}
    fields = [(name, field) for name, schema in sections.items() for field in dataclasses.fields(schema)]
    return tuple(f"{name}.{field.name}" for name, field in fields if holds(rules_of(field)))


PATH_KEYS = _keys_where(lambda rules: rules.path)
TEXT_KEYS = _keys_where(lambda rules: rules.path or rules.text)


def settings_of(node: Any, prefix: str = "") -> Iterator[tuple[str, Any, Rules]]:
    """Yield each dotted key of a config, with its value and rules."""
    for field in dataclasses.fields(node):
        value = getattr(node, field.name)
        if dataclasses.is_dataclass(value):
            yield from settings_of(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value, rules_of(field)


def defaults_of(schema: type) -> dict[str, Any]:
    """Return the default of each key that has one."""
    fields = dataclasses.fields(schema)
    plain = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    return plain | {f.name: f.default_factory() for f in fields if f.default_factory is not dataclasses.MISSING}


def former_values(schema: type) -> dict[str, Any]:
    """Return the value that each key had in effect for a run from before the key. It is the default, unless stated."""
    stated = {field.name: rules_of(field).former for field in dataclasses.fields(schema)}
    return defaults_of(schema) | {name: value for name, value in stated.items() if value is not dataclasses.MISSING}


def to_yaml(values: dict[str, Any]) -> str:
    """Return YAML that Hydra reads back as the same values."""
    return OmegaConf.to_yaml(escaped(values))


def escaped(value: Any) -> Any:
    """Return the value with all its text safe from interpolation."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    return escape_interpolations(value) if isinstance(value, str) else value


def escape_interpolations(text: str) -> str:
    """Keep OmegaConf from reading `${` in the text, which may be the name of a folder."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
