"""Gives a training the defaults that follow from its start: from its weights, or from the run that it continues.

They yield to every key that the user has set.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf, open_dict

from sslrun.adapt.defaults import Architecture, adaptation_keys, adapts, settled_name
from sslrun.checkpoint.manifest import newest_manifest
from sslrun.config.continuing import begun_with
from sslrun.config.from_weights import follow_weights
from sslrun.config.parse import SECTIONS, absolute_path
from sslrun.config.schema import Values, defaults_of, escaped
from sslrun.config.shipped import ConfigFile, defaults_checksum, keys_by_origin
from sslrun.config.validate import checked, fill, shown
from sslrun.errors import UserError
from sslrun.launch.environment import is_first_process
from sslrun.models.config import VIT_WIDTHS
from sslrun.models.registry import model_schema
from sslrun.run_folder import RunFolder
from sslrun.settings import Rules

log = logging.getLogger(__name__)

_SOURCES_WITH_LABEL_CELLS = ("filelist", "catalog", "shards", "parquet")
_KEYS_OF_LABEL_CELLS = ("data.label_separator", "data.repeated_rows")
"""For other sources these keys make no difference to the training, and are not worth a warning."""

_MARK = "<default>"


def settle_start(
    config: DictConfig,
    typed_keys: Iterable[str],
    recompose: Callable[[Values], DictConfig],
    read_files: Callable[[], list[ConfigFile]],
) -> None:
    """Decide `adapt=auto` in a composed config, and set the keys that follow from the weights or from a checkpoint.

    `recompose` composes the same config files again, without the typed keys and with Hydra's own node. Its argument
    lies between the defaults and the user's files. `read_files` returns these files.
    """
    values = _resolved(config)
    # `parse` explains a section that is no section.
    if not all(isinstance(values.get(name), dict) for name in SECTIONS) or "name" not in values["adapt"]:
        return
    typed_keys = set(typed_keys)
    previous = _stored_config(values["run"].get("dir"))
    began_under = _checksum_at_start(values, previous)
    if previous is None or began_under == defaults_checksum():
        _follow_start(config, values, typed_keys, previous, recompose)
    else:
        shipped, users = keys_by_origin(_own_values(config, resolve=False), typed_keys, read_files())
        _follow_start(config, values, typed_keys, previous, recompose)
        _keep(config, begun_with(_resolved(config), previous, shipped, users))
    _update(config, {"train.defaults": began_under})


def _checksum_at_start(values: Values, previous: Values | None) -> str | None:
    """Return the checksum of the defaults that the run has its values from, or None for a release without one."""
    if previous is not None:
        return previous["train"].get("defaults")
    # A whole config, such as that of a job in Slurm's queue, may have been written by an earlier version.
    if "defaults" not in values["train"]:
        return None
    return values["train"]["defaults"] or defaults_checksum()


def _keep(config: DictConfig, kept: Mapping[str, Any]) -> None:
    """Set the keys that a run keeps from its start, and tell which of them a new run would not get."""
    differing = [key for key, value in kept.items() if OmegaConf.select(config, key, default=value) != value]
    if config.data.name not in _SOURCES_WITH_LABEL_CELLS:
        differing = [key for key in differing if key not in _KEYS_OF_LABEL_CELLS]
    differences = [f"{key}={shown(kept[key])}" for key in differing]
    _update(config, kept)
    if differences and is_first_process():
        log.warning(f"The run began under other defaults, and keeps its own: {' '.join(differences)}")


def _follow_start(
    config: DictConfig,
    values: Values,
    typed_keys: set[str],
    previous: Values | None,
    recompose: Callable[[Values], DictConfig],
) -> None:
    """Set the keys that follow from the weights, and those of an adaptation."""
    defaults = defaults_of(SECTIONS["data"])
    as_default = (f"data.{key}" in typed_keys and values["data"].get(key) == defaults[key] for key in ("mean", "std"))
    if any(as_default) and "data.estimate_normalization" not in typed_keys:
        # Nothing else would tell these values from the defaults, which an estimate replaces.
        _update(config, {"data.estimate_normalization": False})
    # Without weights, only a model of timm has keys that follow from something.
    if not values["model"].get("weights") and values["model"].get("name") != "timm":
        config.adapt.name = settled_name(values, None, Architecture())
        return
    chosen = typed_keys - {"loss", "data"} | _set_by_files(values, recompose)
    _update(config, follow_weights(values, chosen, previous))
    values = _resolved(config)
    if not adapts(values, previous):
        config.adapt.name = settled_name(values, previous, Architecture())
        return
    # The choice of a model says nothing about its training.
    _update(config, adaptation_keys(values, chosen - {"model"}, previous, _architecture(values)))


def _architecture(values: Values) -> Architecture:
    """Build the backbone without memory for its weights, and look at it."""
    from sslrun.models.build import build_backbone  # These import torch, which help does not wait for.
    from sslrun.models.placeholders import placeholder_weights
    from sslrun.models.sync_batchnorm import batch_norms

    name = str(values["model"].get("name"))
    if name in VIT_WIDTHS:
        return Architecture()
    try:
        size = checked("data.size", values["data"].get("size"), int, Rules("", at_least=1))
        with placeholder_weights():
            backbone = build_backbone(fill(model_schema(name), values["model"], "model"), size)
    except UserError:  # Parsing and the plan report it, in their turn.
        return Architecture()
    return Architecture(has_blocks=bool(backbone.units()), has_batch_norm=bool(batch_norms(backbone)))


def _resolved(config: DictConfig) -> Values:
    return _own_values(config, resolve=True)


def _own_values(config: DictConfig, resolve: bool) -> Values:
    own_keys = [str(key) for key in config if key != "hydra"]
    return cast(Values, OmegaConf.to_container(OmegaConf.masked_copy(config, own_keys), resolve=resolve))


def _set_by_files(values: Values, recompose: Callable[[Values], DictConfig]) -> set[str]:
    """Return the keys and the groups that the user's config files and recipes have set.

    Hydra does not tell where a value came from. So every default is replaced by a mark, and what is no mark is theirs.
    """
    marked = recompose({name: dict.fromkeys(values[name], _MARK) for name in SECTIONS})
    chosen = set()
    for name in SECTIONS:
        section = cast(Values, OmegaConf.to_container(marked[name]))
        chosen |= {f"{name}.{key}" for key in values[name] if section.get(key, _MARK) != _MARK}
    # A file of the data group comes before the marks, and may be the user's own.
    chosen |= {
        f"data.{key}" for key, value in defaults_of(SECTIONS["data"]).items() if values["data"].get(key) != value
    }
    options = marked.hydra.runtime.choices
    chosen |= {group for group in ("optim", "views") if options.get(group) != options.get("loss")}
    if options.get("loss") != values["loss"].get("name"):
        chosen.add("loss")
    return chosen


def _stored_config(run_dir: Any) -> Values | None:
    """Return the config of the newest checkpoint in the run folder, if there is one."""
    if not isinstance(run_dir, str):
        return None
    manifest = None
    with contextlib.suppress(OSError):  # The plan explains a folder that cannot be used.
        manifest = newest_manifest(RunFolder(str(absolute_path("run.dir", run_dir))).checkpoints)
    if manifest is None:
        return None
    return manifest["config"]


def _update(config: DictConfig, keys: Mapping[str, Any]) -> None:
    with open_dict(config):
        for key, value in keys.items():
            OmegaConf.update(config, key, escaped(value), merge=False, force_add=True)
