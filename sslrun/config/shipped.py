"""Tells the values that come with sslrun from those that the user has chosen."""

import functools
import hashlib
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from sslrun.config.schema import Values

CONFIG_PACKAGE = "sslrun.configs"


class ConfigFile(NamedTuple):
    """Holds one of the files that make up a config."""

    option: str
    """This is its name within its group, such as `sgd`."""
    keys: dict[str, Any]
    """These are its values, unresolved, under their whole keys."""
    is_shipped: bool


@functools.cache
def defaults_checksum() -> str:
    """Return a checksum of the options of all groups that come with sslrun, the recipes among them."""
    digest = hashlib.sha256()
    groups = (entry for entry in resources.files(CONFIG_PACKAGE).iterdir() if entry.is_dir())
    options = {f"{group.name}/{file.name}": file for group in groups for file in group.iterdir()}
    for name in sorted(options):
        if name.endswith(".yaml"):
            digest.update(name.encode() + options[name].read_bytes())
    return digest.hexdigest()[:12]


def read_config_file(name: str, package: str, search_path: Iterable[tuple[str, str]]) -> ConfigFile:
    """Read a file such as `loss/dino`, whose keys lie in `package`, from the first place in Hydra's search path.

    A place is a schema and a path. A node of Hydra's store has no file, and gives no keys.
    """
    option = Path(name).name.removesuffix(".yaml")
    for schema, path in search_path:
        if schema not in ("file", "pkg"):
            continue
        folder = resources.files(path) if schema == "pkg" else Path(path)
        file = folder / f"{name.removesuffix('.yaml')}.yaml"
        if file.is_file():
            content = OmegaConf.to_container(OmegaConf.create(file.read_text(encoding="utf-8-sig")))
            return ConfigFile(option, dict(_dotted(content, package)), is_shipped=path == CONFIG_PACKAGE)
    return ConfigFile(option, {}, is_shipped=False)


def keys_by_origin(unresolved: Values, typed_keys: set[str], files: Iterable[ConfigFile]) -> tuple[set[str], set[str]]:
    """Return the keys whose values come from sslrun's own files, and those that the user has set.

    All other keys have the default of their dataclass. Of the `files`, a later one wins.
    """
    last_files = {key: file for file in files for key in file.keys}
    shipped = set()
    for key, value in _dotted(unresolved, ""):
        file = last_files.get(key)
        # A value that is not the file's has come in some other way, such as a node in Hydra's store.
        if not (file and file.is_shipped and file.keys[key] == value):
            continue
        # `optim=sgd` names the optimizer, where `optim=dino` leaves it to the file.
        is_typed_name = key.removesuffix(".name") in typed_keys and value == file.option
        if key not in typed_keys and not is_typed_name:
            shipped.add(key)
    return shipped, (typed_keys | last_files.keys()) - shipped


def _dotted(node: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield each value in nested sections, with its whole key."""
    if not isinstance(node, dict):
        yield prefix, node
        return
    for name, value in node.items():
        yield from _dotted(value, f"{prefix}.{name}".removeprefix("."))
