"""What an adaptation changes, when, and what it leaves exactly as it was."""

import math

import pytest
import torch
from torch import nn

from sslrun.adapt.config import AdaptConfig
from sslrun.adapt.freezing import choose_what_trains
from sslrun.methods.registry import METHODS
from sslrun.models.backbone import Backbone
from sslrun.models.build import build_backbone
from tests.support.commands import SMALL, refused
from tests.support.methods import full
from tests.support.objects import assert_same, config_of, started_learner
from tests.support.starts import start, tensors_of

SCHEDULE = [*SMALL, "train.steps=6", "adapt.head_warmup_fraction=0.34", "optim.lr=0.01", "optim.weight_decay=0.1"]
TRAINED = {
    ("vit", "last_blocks"): ("blocks.2.", "norm."),
    ("vit", "full"): ("",),
    ("vit", "lora"): (),
    ("convnet", "last_blocks"): ("layers.3.",),
    ("convnet", "lora"): (),
}


def changed(backbone, network):
    state = backbone.plain().state_dict()
    return {name for name, tensor in tensors_of(network).items() if not torch.equal(state[name], tensor)}


@pytest.mark.parametrize(("network", "mode"), TRAINED)
def test_heads_go_first_and_frozen_tensors_never_move(network, mode):
    config = config_of(*start(network, "byol"), *SCHEDULE, f"adapt={mode}", "adapt.update_batch_norm=false")
    learner, steps = started_learner(config, 4)
    method = learner.method
    source = build_backbone(config.model, 16).eval()
    source.load_state_dict(tensors_of(network))
    images = steps[0][0].views[0]
    head = method.head[0].weight.clone()
    for step in steps[:2]:
        with learner.engine.evaluation():
            torch.testing.assert_close(method.features(images), source(images), rtol=0, atol=1e-5)
        learner.step(*step)
    assert changed(method.backbone, network) == set() and not torch.equal(method.head[0].weight, head)
    for step in steps[2:]:
        learner.step(*step)

    expected = {name for name, _ in source.named_parameters() if name.startswith(TRAINED[network, mode])}
    assert changed(method.backbone, network) == expected
    if mode != "lora":
        assert changed(method.teacher["backbone"], network) == expected
    for name, weight in method.backbone.named_parameters():
        trains = name in expected or "lora_" in name
        assert (weight.grad is not None) == (weight in learner.optimizer.state) == trains, name


def test_batch_norm_learns_statistics_only_in_blocks_that_train():
    keys = [*SCHEDULE, "adapt.blocks=2", "adapt.update_batch_norm=true"]
    learner, steps = started_learner(config_of(*start("convnet", "byol"), *keys), 1)
    learner.step(*steps[0])
    for backbone in (learner.method.backbone, learner.method.teacher["backbone"]):
        assert {name.partition(".bn.")[0] for name in changed(backbone, "convnet")} == {"layers.2", "layers.3"}


def test_the_backbones_rate_warms_up_after_the_heads_steps():
    keys = ["train.steps=10", "adapt.head_warmup_fraction=0.2", "optim.warmup_fraction=0.25", "optim.lr=0.01"]
    learner, steps = started_learner(config_of(*SMALL, *start("convnet"), *keys, "adapt.head_lr_factor=3"), 10)
    rates = {"backbone.layers.3.conv.weight": [], "head.0.weight": []}
    for step in steps:
        learner.step(*step)
        for name, seen in rates.items():
            shard = learner.engine.shards[name]
            seen += [group["lr"] for group in learner.optimizer.param_groups if shard in set(group["params"])]
    falling = [0.005 * (1 + math.cos(math.pi * step / 6)) for step in range(6)]
    assert rates["backbone.layers.3.conv.weight"] == pytest.approx([0, 0, 0.005, 0.01, *falling])
    assert rates["head.0.weight"][:3] == pytest.approx([0.015, 0.03, 0.03])


@pytest.mark.parametrize("mode", ["last_blocks", full("lora"), full("full")])
@pytest.mark.parametrize("method", [name for name in METHODS if name != "probe"])
def test_every_method_adapts_without_a_graph_through_frozen_blocks(images, method, mode):
    learner, steps = started_learner(config_of(*images, *start("vit", method), *SCHEDULE, f"adapt={mode}"), 3)
    backbone = learner.method.backbone
    needs_grad = []
    backbone.blocks[1].mlp.register_forward_hook(lambda _, __, output: needs_grad.append(output.requires_grad))
    for step in steps:
        assert learner.step(*step).loss.isfinite()
    assert set(needs_grad) == {mode != "last_blocks"}
    assert mode == "lora" or "blocks.2.attn.qkv.weight" in changed(backbone, "vit")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["last_blocks", "lora"])
@pytest.mark.parametrize("network", ["timm_vit", "timm_resnet"])
def test_a_librarys_model_adapts(network, mode):
    learner, steps = started_learner(config_of(*start(network), *SCHEDULE, f"adapt={mode}"), 4)
    backbone = learner.method.backbone
    first_block = {name: tensor.clone() for name, tensor in backbone.units()[0].state_dict().items()}
    anchor = {name: tensor.clone() for name, tensor in learner.method.adapt_anchor.state_dict().items()}
    for step in steps:
        learner.step(*step)
    assert_same(dict(learner.method.adapt_anchor.state_dict()), anchor)
    moved = [name for name, tensor in backbone.units()[0].state_dict().items() if (tensor != first_block[name]).any()]
    assert bool(moved) == (mode == "lora") and all("lora_" in name for name in moved)
    assert bool(changed(backbone, network)) == (mode == "last_blocks")


class StemLast(Backbone):
    """It defines its layers against their order, and its blocks take a short cut in eval mode."""

    feature_dim = 8

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True) for _ in range(2)))
        self.stem = nn.Conv2d(3, 8, 4, 4)

    def forward(self, images, keys=None):
        return self.blocks(self.stem(images).flatten(2).mT).mean(dim=1)

    def units(self):
        return list(self.blocks)


def test_what_comes_before_the_blocks_is_frozen_wherever_it_is_defined():
    backbone = StemLast()
    choose_what_trains(AdaptConfig("last_blocks"), backbone, 16)
    trained = {name for name, weight in backbone.named_parameters() if weight.requires_grad}
    assert trained == {f"blocks.1.{name}" for name, _ in backbone.blocks[1].named_parameters()}


@torch.no_grad()
def test_adapters_act_in_eval_mode_too():
    backbone = StemLast()
    choose_what_trains(AdaptConfig("lora"), backbone, 16)
    backbone.blocks[1].linear2.lora_b.normal_()
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(backbone.eval()(images), backbone.train()(images))


def test_what_cannot_adapt_is_refused():
    assert "model.weights is not set" in refused("adapt=lora")
    assert "adapt.blocks has no meaning with adapt=full" in refused(*start("convnet"), "adapt=full", "adapt.blocks=1")
    assert "Add adapt=lora" in refused(*start("convnet"), "adapt.rank=4")
    assert "the backbone has 4 blocks" in refused(*start("convnet"), "adapt.blocks=5")
