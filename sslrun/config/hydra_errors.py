"""Rewords the errors of Hydra, OmegaConf and YAML for users."""

import re

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from sslrun.config.parse import SECTIONS, common_keys
from sslrun.config.schema import defaults_of
from sslrun.config.validate import UnknownKey
from sslrun.errors import UserError, not_an_option
from sslrun.evaluation.protocols.registry import PROTOCOLS

CONFIG_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)


def reworded(error: Exception) -> UserError:
    """Return one of the CONFIG_ERRORS as a message that names the cause and the cure."""
    message = str(error).strip()
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        return not_an_option(group, choice, error.options)
    if isinstance(error, OverrideParseException):
        return UserError(
            f"Cannot read the argument {error.override!r}.\n"
            "Write key=value, and quote a value that has special characters: \"key='a (b)'\"."
        )
    match = re.match(r"Could not override '([^']+)'", message)
    if match:
        return _of_another_protocol(error.__cause__, match[1]) or UnknownKey(
            match[1], _keys_near(error.__cause__, match[1])
        )
    if isinstance(error, OmegaConfBaseException) and error.full_key:
        if message.startswith("Missing mandatory value"):
            return UserError(f"{error.full_key} needs a value.")
        return UserError(f"{error.full_key}: {message.splitlines()[0]}")
    cause = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
    return UserError(message.partition("\nConfig search path")[0].strip() + cause)


def _of_another_protocol(cause: BaseException | None, key: str) -> UserError | None:
    """Explain a key of `eval` that the chosen protocol lacks and another one has."""
    section, _, name = key.partition(".")
    owners = [f"eval={owner}" for owner, protocol in PROTOCOLS.items() if name in defaults_of(protocol.Config)]
    if section != "eval" or not owners or not _is_a_protocol(cause):
        return None
    return UserError(f"{key} is not a config key of this protocol.\nIt goes with {' or '.join(owners)}.")


def _is_a_protocol(cause: BaseException | None) -> bool:
    parent = getattr(cause, "parent_node", None)
    return isinstance(parent, DictConfig) and "name" in parent


def _keys_near(cause: BaseException | None, key: str) -> list[str]:
    """Return the keys to suggest. Those of the model and the method come from the section that lacked the key."""
    known = [*common_keys(), *SECTIONS, "recipe"]
    section = key.partition(".")[0]
    if section == "eval" and _is_a_protocol(cause):  # A training's keys of that section do not apply.
        known = [other for other in known if not other.startswith("eval.")]
    parent = getattr(cause, "parent_node", None)
    if isinstance(parent, DictConfig) and "." in str(getattr(cause, "full_key", "")):
        known += [f"{section}.{name!s}" for name in parent]
    elif isinstance(parent, DictConfig):  # A command's own keys, such as `out`.
        known += [str(name) for name in parent]
    return list(dict.fromkeys(known))
