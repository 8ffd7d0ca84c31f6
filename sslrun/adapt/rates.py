"""Warns of a learning rate that is meant for random weights, as a recipe or `optim=NAME` may bring one."""

import dataclasses

from sslrun.adapt.config import AdaptConfig
from sslrun.adapt.defaults import Architecture, mode_keys
from sslrun.optim.config import OptimConfig

_MOST_TIMES_THE_DEFAULT = 3


def rate_warnings(adapt: AdaptConfig, optim: OptimConfig, batch_size: int, architecture: Architecture) -> list[str]:
    """Return a warning if the run adapts with another optimizer than the default, or with a much higher rate."""
    if not adapt.enabled:
        return []
    keys = mode_keys(adapt.name, architecture)
    default = dataclasses.replace(optim, lr=None, base_lr=keys["optim.base_lr"], lr_scaling=keys["optim.lr_scaling"])
    usual = default.peak_lr(batch_size)
    rate = optim.peak_lr(batch_size)
    if optim.name == keys["optim.name"] and rate <= _MOST_TIMES_THE_DEFAULT * usual:
        return []
    return [
        f"This run adapts with {optim.name} at {rate:.2g}, where the default is {keys['optim.name']} at {usual:.2g}. "
        "A rate that suits random weights can ruin good ones. For the default, leave out the recipe, optim=NAME and "
        "the keys of the optimizer and its rate."
    ]
