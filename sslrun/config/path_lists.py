"""Lets a list of paths through Hydra's grammar, which would refuse `run (2)` and turn `1e3` into a number."""

import re

from sslrun.config.arguments import _quoted

# An item in quotes or a mapping is Hydra's to read. Any other reaches to the next comma.
_ITEM = re.compile(
    r"""\s*(?:(?P<as_typed>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\})|(?P<path>[^,]*?))"""
    r"\s*(?:,|\Z)",
    re.DOTALL,
)


def with_quoted_items(argument: str, key: str) -> str:
    """Return the argument with its paths in quotes if it sets `key`, with or without brackets, and else as it is."""
    name, equals, value = argument.partition("=")
    if not equals or name.lstrip("+") != key:
        return argument
    if value.startswith("[") and value.endswith("]"):
        value = value[1:-1]
    items = []
    for match in _ITEM.finditer(value):
        if match["as_typed"]:
            items.append(match["as_typed"])
        elif match["path"]:
            items.append(_quoted(match["path"]))
    return f"{name}=[{','.join(items)}]"
