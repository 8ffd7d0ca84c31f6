"""With other channels than its weights have, the first layer of a backbone learns, however much else is frozen."""

import json

import pytest
import torch
from safetensors.torch import save_file

from sslrun.adapt.adaptation import adapted_method
from sslrun.commands.train.backbone import starting_backbone
from sslrun.commands.train.plan import make_plan
from sslrun.methods.base import EXTRA_LOSS
from sslrun.methods.registry import method_class
from sslrun.models.first_layer import first_layers
from tests.adapt.test_one_result import DDP, FSDP, PARTS, SHARDED, STEPS
from tests.adapt.test_what_trains import SCHEDULE, TRAINED
from tests.support.bands import write_tile_splits
from tests.support.commands import checkpoints, difference, refused, train
from tests.support.methods import full
from tests.support.objects import config_of, started_learner, steps_of
from tests.support.starts import start, tensors_of

FIRST = {"vit": "patch_embed.proj.weight", "convnet": "layers.0.conv.weight"}


@pytest.fixture(scope="module")
def bands(tmp_path_factory):
    return [*write_tile_splits(tmp_path_factory.mktemp("bands"), bands=5), "data.rgb_bands=[3,2,1]"]


def planned(*keys):
    return make_plan(config_of(*keys, "run.dir=run"), world_size=1).config


@pytest.mark.parametrize(("network", "mode"), [pair for pair in TRAINED if pair[1] != "full"])
def test_the_first_layer_learns_the_new_bands_and_the_rest_stays_frozen(bands, network, mode):
    config = planned(*bands, *start(network, "byol"), *SCHEDULE, f"adapt={mode}", "adapt.update_batch_norm=false")
    before = starting_backbone(config, resumed=False).state_dict()
    learner, steps = started_learner(config, 4)
    for step in steps:
        learner.step(*step)
    first = FIRST[network]
    assert not before[first][:, [0, 4]].any()
    for backbone in (learner.method.backbone, learner.method.teacher["backbone"]):
        assert backbone.state_dict()[first][:, [0, 4]].all()
    backbone = learner.method.backbone
    changed = {name for name, tensor in before.items() if not torch.equal(backbone.state_dict()[name], tensor)}
    later = {name for name, _ in backbone.named_parameters() if name.startswith(TRAINED[network, mode])}
    assert changed == later | {first}


def test_it_stays_frozen_for_three_bands_or_when_told(bands):
    keys = [*bands, *start("vit"), *SCHEDULE]
    assert planned(*keys).adapt.first_layer
    assert not planned(*keys, "data.channels=[1,2,3]").adapt.first_layer
    assert not planned(*keys, "adapt.first_layer=false").adapt.first_layer


def test_its_rate_follows_the_size_of_its_weights_and_no_other_factor(bands):
    keys = [*bands, *start("vit"), *SCHEDULE, "adapt=full", "optim.patch_lr_factor=0", "adapt.head_warmup_fraction=0"]
    tensors = tensors_of("vit")
    factors = []
    for scale in (0.01, 0.1):
        save_file(tensors | {FIRST["vit"]: scale * tensors[FIRST["vit"]]}, "vit.safetensors")
        factors.append(planned(*keys).adapt.first_layer_lr_factor)
    assert factors[1] == pytest.approx(10 * factors[0]) and factors[1] < 1
    learner, steps = started_learner(planned(*keys, "adapt.first_layer_lr_factor=0.25", "optim.warmup_fraction=0"), 1)
    learner.step(*steps[0])
    # Adam's first step moves a weight by the rate.
    new_filters = learner.method.backbone.state_dict()[FIRST["vit"]][:, [0, 4]]
    assert new_filters.abs().median() == pytest.approx(0.25 * 0.01, rel=1e-3)


@pytest.mark.parametrize("network", ["vit", "convnet"])
def test_the_anchor_notices_a_change_of_the_first_layer(bands, network):
    config = planned(
        *bands,
        *start(network),
        *SCHEDULE,
        "adapt=last_blocks",
        "adapt.update_batch_norm=false",
        *["model.drop_path=0"] * (network == "vit"),
    )
    backbone = starting_backbone(config, resumed=False)
    method = adapted_method(
        config.adapt, backbone, 16, lambda backbone: method_class("simclr")(config.loss, backbone, config.views)
    )
    ((batch, _),) = steps_of(config, 1)
    assert method(batch)[EXTRA_LOSS].max() < 1e-6
    (layer,) = first_layers(backbone, 16)
    layer.weight.data[:, 0] += 10 * torch.randn_like(layer.weight[:, 0])
    assert method(batch)[EXTRA_LOSS].min() > 1e-3


@pytest.mark.parametrize(
    ("network", "method", "keys", "engine"),
    [
        pytest.param("vit", "dinov2", "adapt=last_blocks", f"{FSDP} {PARTS}", marks=pytest.mark.slow),
        full("vit", "mae", "adapt=lora", FSDP),
        full("convnet", "byol", "adapt=lora", SHARDED),
        full("convnet", "simclr", "adapt=last_blocks", FSDP),
        full("timm_resnet", "dino", "adapt=last_blocks", DDP),
    ],
)
def test_ranks_and_stops_change_nothing(bands, network, method, keys, engine):
    common = [*bands, *start(network, method), *STEPS, *keys.split(), "train.precision=fp64"]
    assert ", and the first layer" in train(*common, "run.dir=alone")
    for stop in ("train.stop_at=4", "train.stop_at=null"):
        train(*common, *engine.split(), stop, "run.dir=ranks")
    assert difference("ranks", "alone") < 1e-9
    assert json.loads((checkpoints("ranks")[-1] / "manifest.json").read_text())["config"]["adapt"]["first_layer"]
    assert "A run cannot change what trains" in refused(*common, "adapt.first_layer=false", "run.dir=alone")
