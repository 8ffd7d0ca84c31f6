"""The settings that a run should change if it makes its network worse."""

from sslrun.adapt.config import AdaptConfig
from sslrun.adapt.freezing import trained_blocks
from sslrun.config.schema import Config
from sslrun.models.backbone import Backbone

_STEP = 4
"""A rate or a weight changes by this factor, since a smaller change seldom shows."""
_STEP_FROM_SCRATCH = 25
"""About this far below the rates for random weights, good weights stay good."""


def advice_if_worse(config: Config, backbone: Backbone) -> str:
    """Return a sentence with values for a new run, each of which changes the network less than this run's own."""
    rate = config.optim.lr
    assert rate is not None
    if not config.model.weights:
        return f"Features can get worse before they get better. Try a longer run, or optim.lr={rate / _STEP:.2g}."
    if not config.adapt.enabled:
        return (
            "With adapt=none, every weight trains as if it were random. In a new run, try adapt=last_blocks without "
            f"any optim keys, or optim.lr={rate / _STEP_FROM_SCRATCH:.2g}."
        )
    changes = [
        f"optim.lr={rate / _STEP:.2g}",
        f"adapt.anchor={max(AdaptConfig.anchor, _STEP * config.adapt.anchor):g}",
        *_fewer_trained_weights(config.adapt, backbone),
    ]
    return f"In a new run, try one or more of these: {' '.join(changes)}"


def _fewer_trained_weights(adapt: AdaptConfig, backbone: Backbone) -> list[str]:
    blocks = trained_blocks(adapt, backbone)
    if adapt.name == "full" and blocks > 0:
        return ["adapt=last_blocks"]
    changes = []
    if blocks > 1:
        changes.append(f"adapt.blocks={blocks // 2}")
    if adapt.name == "lora" and adapt.rank > 1:
        changes.append(f"adapt.rank={adapt.rank // 2}")
    return changes
