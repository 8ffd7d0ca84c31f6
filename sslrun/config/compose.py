"""Composes a command's config files and overrides into plain values, with Hydra."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from sslrun.config.arguments import as_addition
from sslrun.config.hydra_errors import CONFIG_ERRORS, reworded
from sslrun.config.hydra_folders import UNPLACED
from sslrun.config.limits import within_limits
from sslrun.config.parse import SECTIONS, parse_config
from sslrun.config.resolvers import register_resolvers
from sslrun.config.schema import Config, Values, defaults_of
from sslrun.config.shipped import CONFIG_PACKAGE, ConfigFile, read_config_file
from sslrun.config.start import settle_start
from sslrun.errors import UserError
from sslrun.models.registry import MODEL_CONFIGS

_MARKS = "marks"
"""The name of the node in configs/train.yaml that lies between the defaults and the user's files."""


class Composed(NamedTuple):
    """The input of one job."""

    values: Values
    typed_keys: list[str]
    """The keys that the user has overridden."""


def compose(command: str, overrides: Sequence[str]) -> DictConfig:
    """Compose configs/COMMAND.yaml with the overrides, Hydra's own node included. Call it within `composing`."""
    with hydra.initialize_config_module(CONFIG_PACKAGE, job_name=command, version_base="1.3"):
        return hydra.compose(command, list(overrides), return_hydra_config=True)


def forget_other_application() -> None:
    """Let `compose` work in a fork of a program that runs under Hydra itself."""
    GlobalHydra.instance().clear()
    register_defaults.cache_clear()  # That program may have stored its own nodes under our names.


def plain_values(config: DictConfig, overrides: Iterable[str], hydra_node: Any = None) -> Composed:
    """Resolve a composed config, without Hydra's own node. Call it within `composing`.

    `overrides` name the keys that the user has set. `hydra_node` is that node, where the config has lost it.
    """
    typed_keys = settle(config, overrides, hydra_node)
    own_keys = [str(key) for key in config if key != "hydra"]
    values = OmegaConf.to_container(OmegaConf.masked_copy(config, own_keys), resolve=True, throw_on_missing=True)
    return Composed(cast(Values, values), typed_keys)


def settle(config: DictConfig, overrides: Iterable[str], hydra_node: Any = None) -> list[str]:
    """Set the keys of a training that follow from its weights, and return the keys that the user has typed."""
    typed_keys = [_key_of(override) for override in _as_typed(overrides)]
    if "adapt" in config:
        node = hydra_node or config.hydra
        settle_start(config, typed_keys, functools.partial(_compose_files_again, node), lambda: _config_files(node))
    return typed_keys


def _as_typed(overrides: Iterable[str]) -> list[str]:
    """Return the overrides as text. Reading Hydra's list of them one by one would resolve a `${...}` in it."""
    if OmegaConf.is_list(overrides):
        return cast(list[str], OmegaConf.to_container(overrides))
    return list(overrides)


def _key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def _choosing_overrides(hydra_node: Any) -> list[str]:
    """Return those of a job's overrides that choose files."""
    choosing = {*hydra_node.runtime.choices, "hydra.searchpath"}
    typed = _as_typed(hydra_node.overrides.task) + _as_typed(hydra_node.overrides.hydra)
    return [override for override in typed if _key_of(override) in choosing]


def _config_files(hydra_node: Any) -> list[ConfigFile]:
    """Read the files of a job's config, in the order in which Hydra merges them."""
    with contextlib.ExitStack() as stack:
        if not GlobalHydra.instance().is_initialized():
            stack.enter_context(hydra.initialize_config_module(CONFIG_PACKAGE, version_base="1.3"))
        loader = GlobalHydra.instance().config_loader()
        listed = loader.compute_defaults_list(hydra_node.job.config_name, _choosing_overrides(hydra_node), RunMode.RUN)
    search_path = [(source.schema, source.path) for source in hydra_node.runtime.config_sources]
    entries = (entry for entry in listed.defaults if not entry.config_path.startswith("hydra/"))
    return [read_config_file(entry.config_path, entry.package, search_path) for entry in entries]


def _compose_files_again(hydra_node: Any, marks: Values) -> DictConfig:
    """Compose the files of a job's config once more, with no override but those that choose files."""
    overrides = _choosing_overrides(hydra_node)
    ConfigStore.instance().store(_MARKS, marks)
    try:
        if GlobalHydra.instance().is_initialized():
            return hydra.compose(hydra_node.job.config_name, overrides, return_hydra_config=True)
        return compose(hydra_node.job.config_name, overrides)
    finally:
        ConfigStore.instance().store(_MARKS, {})


def compose_config(*overrides: str) -> Config:
    """Return the config that `sslrun train` would get, for tools and tests."""
    with composing({}):
        composed = plain_values(compose("train", list(map(as_addition, overrides))), overrides)
    return parse_config(composed.values)


@contextlib.contextmanager
def composing(defaults: Mapping[str, Any]) -> Iterator[None]:
    """Make Hydra ready for a command with these further `defaults`, and turn its errors into UserErrors."""
    register_defaults()
    for path, node in defaults.items():
        # A path such as `eval/knn` makes the node an option of a group. It holds whole sections either way.
        group, _, name = path.rpartition("/")
        ConfigStore.instance().store(name, node, group or None, package="_global_")
    try:
        with within_limits(), _reading_headers_leniently():
            yield
    except UnicodeDecodeError as error:
        raise UserError(f"A config file is not in UTF-8 ({error.reason}).\nSave it as UTF-8.") from None
    except CONFIG_ERRORS as error:
        raise reworded(error) from None


@functools.cache
def register_defaults() -> None:
    """Give Hydra the dataclasses' defaults. It gets them untyped, so that one checker words every error."""
    store = ConfigStore.instance()
    store.store("defaults", {name: defaults_of(schema) for name, schema in SECTIONS.items()} | defaults_of(Config))
    store.store(_MARKS, {})
    store.store("sslrun", UNPLACED, group="hydra/output", package="hydra")
    for name, schema in MODEL_CONFIGS.items():
        store.store(f"{name}_defaults", {"name": name, **defaults_of(schema)})
    register_resolvers()


@contextlib.contextmanager
def _reading_headers_leniently() -> Iterator[None]:
    """Let Hydra find `# @package` behind a byte-order mark, a comment or `---`, for which it has no public hook."""
    read = ConfigSource._get_header_dict

    def lenient(config_text: str) -> dict[str, str | None]:
        lines = (line.strip() for line in config_text.removeprefix("\ufeff").splitlines())
        top = itertools.takewhile(lambda line: line.startswith(("#", "---")) or not line, lines)
        return read("\n".join(line for line in top if re.match(r"#\s*@package\b", line)))

    ConfigSource._get_header_dict = staticmethod(lenient)  # type: ignore[method-assign]
    try:
        yield
    finally:
        ConfigSource._get_header_dict = staticmethod(read)  # type: ignore[method-assign]
