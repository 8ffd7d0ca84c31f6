"""The methods that `loss=` can select. A line here also enrols a method in the parity and resume tests."""

from sslrun.methods.base import Method
from sslrun.methods.simclr import SimCLR

METHODS: dict[str, type[Method]] = {
    "simclr": SimCLR,
}
