"""LoRA against peft's."""

import copy

import pytest
import torch

import sslrun
from sslrun.adapt.config import AdaptConfig
from sslrun.adapt.freezing import choose_what_trains
from sslrun.models.build import build_backbone
from sslrun.models.lora import LoRA, merged_tensors
from tests.support.commands import SMALL, saved_state, train
from tests.support.objects import config_of, started_learner
from tests.support.starts import NETWORKS, start, tensors_of


@pytest.mark.slow
@pytest.mark.parametrize("network", ["vit", "convnet"])
def test_training_and_merging_equal_pefts(network):
    peft = pytest.importorskip("peft")
    ours = build_backbone(config_of(*NETWORKS[network]).model, 16)
    ours.load_state_dict(tensors_of(network))
    theirs = copy.deepcopy(ours)
    choose_what_trains(AdaptConfig("lora", rank=3, alpha=5.0), ours, 16)
    layers = {name: layer for name, layer in ours.named_modules() if isinstance(layer, LoRA)}
    assert len(layers) == {"vit": 12, "convnet": 4}[network]
    theirs = peft.get_peft_model(theirs, peft.LoraConfig(r=3, lora_alpha=5, target_modules=list(layers)))
    for name, layer in layers.items():
        their_a = theirs.base_model.model.get_submodule(name).lora_A["default"].weight
        assert layer.lora_a.abs().max().item() == pytest.approx(their_a.abs().max().item(), rel=0.1)
        their_a.data.copy_(layer.lora_a)

    images = torch.randn(5, 3, 16, 16, dtype=torch.float64)
    for model in (ours.double().eval(), theirs.double().eval()):
        optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(images)[:, 0].sum().backward()
            optimizer.step()
    assert all(layer.lora_b.abs().max() > 0 for layer in layers.values())
    torch.testing.assert_close(ours(images), theirs(images), rtol=0, atol=1e-12)
    merged = merged_tensors(ours.state_dict(), 5 / 3)
    torch.testing.assert_close(merged, dict(theirs.merge_and_unload().state_dict()), rtol=0, atol=1e-12)


def test_a_teacher_averages_the_merged_weights():
    keys = ["adapt=lora", "adapt.head_warmup_fraction=0", "optim.lr=0.05", "train.precision=fp64", "train.steps=4"]
    config = config_of(*SMALL, *start("vit", "byol"), *keys, "loss.momentum=0.7", "loss.final_momentum=0.7")
    learner, steps = started_learner(config, 3)
    layer = learner.method.backbone.blocks[0].attn.qkv
    expected = layer.weight.detach().clone()
    for step in steps:
        learner.step(*step)
        expected = 0.7 * expected + 0.3 * (layer.weight + 16 / 8 * layer.lora_b @ layer.lora_a)
    averaged = learner.method.teacher["backbone"].blocks[0].attn.qkv.weight
    torch.testing.assert_close(averaged, expected, rtol=0, atol=1e-14)
    assert (averaged - layer.weight).abs().max() > 1e-3


def test_the_export_is_a_plain_model_that_computes_what_was_trained(images):
    keys = [*images, *SMALL, *start("vit"), "adapt=lora", "optim.lr=0.02", "train.steps=3", "eval.every_steps=0"]
    train(*keys, "run.dir=run")
    trained = started_learner(config_of(*keys), 1)[0].method.backbone.eval()
    state = saved_state("run")
    trained.load_state_dict({name: state[f"model/backbone.{name}"] for name in trained.state_dict()})
    backbone, _ = sslrun.load(sslrun.export("run.dir=run", "out=plain.safetensors"))
    assert backbone.state_dict().keys() == tensors_of("vit").keys()
    assert not torch.equal(backbone.blocks[0].attn.qkv.weight, tensors_of("vit")["blocks.0.attn.qkv.weight"])
    pixels = torch.randn(4, 3, 16, 16)
    torch.testing.assert_close(backbone(pixels), trained(pixels), rtol=0, atol=1e-4)


def test_a_layer_whose_weight_is_only_read_gets_no_adapter():
    backbone = build_backbone(config_of("model=torchvision", "model.arch=swin_t").model, 32)
    choose_what_trains(AdaptConfig("lora", blocks=1), backbone, 32)
    backbone.eval()(torch.randn(1, 3, 32, 32))[:, 0].sum().backward()
    trained = [weight for weight in backbone.parameters() if weight.requires_grad]
    assert len(trained) == 4 and all(weight.grad is not None for weight in trained)
