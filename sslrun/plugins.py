"""Finds a user's class by its dotted name, which a YAML file of theirs gives as `name`."""

import importlib
from typing import Any

from sslrun.errors import UserError


def is_plugin(name: str) -> bool:
    return "." in name


def plugin_class(key: str, name: str, base: type) -> Any:
    """The class `package.module.Class`, which must extend `base`. `key` names the setting in errors."""
    module_name, _, class_name = name.rpartition(".")
    if not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"{key}={name} is not of the form package.module.Class.")
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise UserError(f"{key}={name}: {error}.\nInstall its package, or add its folder to PYTHONPATH.") from None
    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{key}={name}: {module_name} has no subclass of {base.__name__} called {class_name}.")
    return found
