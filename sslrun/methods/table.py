"""The methods that `loss=` can select. A line here also enrols a method in the parity and resume tests."""

from sslrun.errors import not_an_option
from sslrun.methods.base import Method
from sslrun.methods.simclr import SimCLR
from sslrun.plugins import is_plugin, plugin_class

METHODS: dict[str, type[Method]] = {
    "simclr": SimCLR,
}


def method_class(name: str) -> type[Method]:
    if is_plugin(name):
        return plugin_class("loss.name", name, Method)
    if name not in METHODS:
        raise not_an_option("loss", name, METHODS)
    return METHODS[name]
