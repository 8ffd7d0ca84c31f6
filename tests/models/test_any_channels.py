"""Every method trains on any channels, and so does a user's backbone that reads `config.in_channels`."""

from dataclasses import dataclass

import pytest
from torch import nn

from sslrun.commands.train.plan import make_plan
from sslrun.errors import UserError
from sslrun.extend import ModelConfig, Wrapped
from sslrun.methods.registry import METHODS
from tests.support.bands import write_tile_splits
from tests.support.commands import SMALL
from tests.support.methods import small
from tests.support.objects import config_of, started_learner


@pytest.fixture(scope="module")
def bands(tmp_path_factory):
    return [*write_tile_splits(tmp_path_factory.mktemp("bands"), bands=5), *SMALL, "run.dir=run"]


def assert_every_channel_is_learnt_from(*keys):
    config = make_plan(config_of(*keys), world_size=1).config
    learner, steps = started_learner(config, 3)
    first = next(layer for layer in learner.method.backbone.modules() if isinstance(layer, nn.Conv2d))
    before = first.weight.detach().clone()
    for step in steps:
        learner.step(*step)
    moved = (first.weight - before).abs().sum(dim=(0, 2, 3))
    assert moved.shape == (config.model.in_channels,) and (moved > 0).all() and first.weight.grad.any()
    return config.model.in_channels


@pytest.mark.parametrize("method", [name for name in METHODS if name != "distill"])
def test_every_method_trains_on_five_bands(bands, method):
    assert assert_every_channel_is_learnt_from(*bands, *small(method)) == 5


def test_mae_predicts_a_single_band(bands):
    assert assert_every_channel_is_learnt_from(*bands, *small("mae"), "data.channels=[2]") == 1


@dataclass
class OwnConfig(ModelConfig):
    follows: bool = True


class Own(Wrapped):
    Config = OwnConfig

    def __init__(self, config, image_size):
        first = nn.Conv2d(config.in_channels if config.follows else 3, 4, 3)
        super().__init__(nn.Sequential(first, nn.AdaptiveAvgPool2d(1), nn.Flatten()), 4)


def test_a_users_backbone_takes_the_channels_or_is_refused(bands):
    keys = [*bands, f"model.name={__name__}.Own", "~model.width"]
    assert assert_every_channel_is_learnt_from(*keys) == 5
    with pytest.raises(UserError, match=r"(?s)takes 3 channels, and the images give it 5.*config\.in_channels"):
        make_plan(config_of(*keys, "model.follows=false"), world_size=1)
