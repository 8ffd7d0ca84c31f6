"""The settings that a run should change if it makes its network worse."""

from sslrun.config.schema import Config


def advice_if_worse(config: Config) -> str:
    """Return a sentence with values to try, each of which changes the network less than this run's own."""
    assert config.optim.lr is not None
    lower_rate = f"optim.lr={config.optim.lr / 4:.2g}"
    if not config.model.weights:
        return f"Try more train.epochs, since features can get worse before they get better, or {lower_rate}."
    return f"Try {lower_rate}."
