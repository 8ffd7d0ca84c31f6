"""Writes the overrides in the commands that sslrun suggests, so that a path comes back as it is."""

import os
import shlex

from sslrun.config.schema import escape_interpolations


def override(key: str, path: str | os.PathLike[str]) -> str:
    """Return `key=path` as an argument of a Python function."""
    return f"{key}={escape_interpolations(os.fspath(path))}"


def shell_override(key: str, path: str | os.PathLike[str]) -> str:
    """Return `key=path` as a word of a shell's command line."""
    return f"{key}={shlex.quote(escape_interpolations(os.fspath(path)))}"
