"""Turns composed values into a `Config`, and refuses keys that contradict each other."""

import dataclasses
import os
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from sslrun.config.schema import PATH_KEYS, Config
from sslrun.config.validate import UnknownKey, checked, fill
from sslrun.errors import UserError
from sslrun.models.config import HUB_PREFIX, PRETRAINED, ModelConfig
from sslrun.models.registry import MODEL_CONFIGS, model_schema
from sslrun.settings import rules_of
from sslrun.teacher.config import TeacherConfig

SECTIONS: dict[str, Any] = {
    name: hint for name, hint in typing.get_type_hints(Config).items() if dataclasses.is_dataclass(hint)
}


def common_keys() -> list[str]:
    """Return the keys that exist whatever the model and the method."""
    return [
        "seed",
        *(f"{name}.{f.name}" for name, schema in SECTIONS.items() for f in dataclasses.fields(schema)),
    ]


def parse_config(values: Mapping[str, Any]) -> Config:
    """Return the frozen config of a training, or raise a UserError."""
    if "recipe" in values:
        raise UserError("The recipe's keys ended up under `recipe`.\nStart its file with `# @package _global_`.")
    for name, value in values.items():
        if name not in SECTIONS and name != "seed":
            inner = f".{next(iter(value))}" if isinstance(value, Mapping) and value else ""
            raise UnknownKey(f"{name}{inner}", [*common_keys(), *SECTIONS, "recipe"])
    sections: dict[str, Any] = {}
    # The method comes last, because finding its schema imports torch.
    for name in sorted(SECTIONS, key=lambda name: name == "loss"):
        section = values.get(name, {})
        if name == "teacher":
            section = _with_model_keys_apart(section)
        try:
            sections[name] = fill(schema_of(name, section), section, name, common_keys())
        except UnknownKey:
            if name == "model" and isinstance(values.get("loss"), Mapping):
                from sslrun.methods.registry import require_fitting_model

                # The key may be a ViT's, from the YAML of a method that needs one.
                require_fitting_model(str(values["loss"].get("name")), str(section.get("name")))
            raise
    seed = next(field for field in dataclasses.fields(Config) if field.name == "seed")
    config = Config(**sections, seed=checked("seed", values.get("seed", seed.default), int, rules_of(seed)))
    _make_paths_absolute(config)
    config.data.check()
    config.adapt.check(has_weights=bool(config.model.weights))
    config.distributed.check()
    _check_teacher(config)
    return config.with_keys({"optim.lr": config.optim.peak_lr(config.train.batch_size)})


def schema_of(section: str, values: Any) -> type:
    """Return a section's dataclass. That of the model and of the method follows from their `name`."""
    if section not in ("model", "loss"):
        return SECTIONS[section]
    name = str(values.get("name") if isinstance(values, Mapping) else values)
    if section == "loss":
        from sslrun.methods.registry import method_class

        return method_class(name).Config
    return model_schema(name)


def _with_model_keys_apart(teacher: Any) -> Any:
    """Return the `teacher` section with the keys that it shares with `model` moved to `teacher.model`."""
    if not isinstance(teacher, Mapping):
        return teacher  # `fill` refuses it.
    if not isinstance(teacher.get("model") or {}, Mapping):
        raise UserError(f"teacher.model holds keys, and not a name.\nWrite teacher.name={teacher['model']}.")
    own_names = [field.name for field in dataclasses.fields(TeacherConfig)]
    own = {name: value for name, value in teacher.items() if name in own_names}
    model = dict(teacher.get("model") or {}) | {name: value for name, value in teacher.items() if name not in own}
    schemas: Iterable[type] = MODEL_CONFIGS.values()
    if "name" in model:
        schemas = [model_schema(str(model["name"]))]
    known = dict.fromkeys([*own_names, *(field.name for schema in schemas for field in dataclasses.fields(schema))])
    for name in model:
        if name not in known:
            raise UnknownKey(f"teacher.{name}", [f"teacher.{other}" for other in known])
    return own | {"model": model or None}


def _check_teacher(config: Config) -> None:
    from sslrun.methods.registry import method_class

    config.teacher.check(config.loss.name, method_class(config.loss.name).needs_teacher)
    if config.teacher.cache_views and config.views.rand_augment is not None:
        raise UserError(
            "views.rand_augment moves a view's pixels away from the teacher's cached patches.\n"
            "Leave it out, or set teacher.cache_views=0."
        )


def _make_paths_absolute(config: Config) -> None:
    for key in PATH_KEYS:
        section, name = key.split(".")
        setattr(getattr(config, section), name, absolute_path(key, getattr(getattr(config, section), name)))
    make_weights_absolute(config.model)
    make_weights_absolute(config.teacher, "teacher.weights")


def make_weights_absolute(section: ModelConfig | TeacherConfig, key: str = "model.weights") -> None:
    if section.weights != PRETRAINED and not str(section.weights).startswith(HUB_PREFIX):
        section.weights = absolute_path(key, section.weights)


def absolute_path(key: str, path: str | None) -> str | None:
    """Return the path as an absolute one, with `~` expanded. `key` names it in errors."""
    if path is not None and (not path or "\0" in path):
        raise UserError(f"{key}={path!r} is not a path. Is a shell variable unset?")
    return None if path is None else os.path.abspath(os.path.expanduser(path))
