import pytest
import timm
import torch
import torchvision
from timm.optim import Lars, param_groups_layer_decay

from sslrun.models.build import build_backbone
from sslrun.models.config import ViTConfig
from sslrun.optim.build import apply_schedules, build_optimizer, learning_rate
from sslrun.optim.config import OptimConfig
from sslrun.optim.groups import Treatment, decays, treatments
from sslrun.schedules import Progress
from tests.support.objects import config_of


def trained(make_optimizer):
    torch.manual_seed(0)
    weights = {"conv.weight": torch.randn(4, 3, 3, 3), "bn.bias": torch.randn(4), "zero.weight": torch.zeros(2, 2)}
    weights = {name: weight.double() for name, weight in weights.items()}
    weights["conv.weight"] = weights["conv.weight"].to(memory_format=torch.channels_last)
    optimizer = make_optimizer(weights)
    for step in range(5):
        for name, weight in weights.items():
            thawed = name != "zero.weight" or step > 1
            weight.grad = torch.empty_like(weight).copy_(torch.randn(weight.shape)) if thawed else None
        for group in optimizer.param_groups:
            group["lr"] = 0.1 / (1 + step)
        optimizer.step()
    return weights


def built(config, weights):
    return build_optimizer(
        config, weights, {name: Treatment(decays(name, w)) for name, w in weights.items()}, lambda x: x
    )


def ours(name):
    return trained(lambda weights: built(OptimConfig(name, weight_decay=0.2, trust=0.02), weights))


def groups_of(weights):
    return [
        {"params": [w for w in weights.values() if (w.ndim > 1) == big], "weight_decay": 0.2 * big} for big in (1, 0)
    ]


def test_sgd_and_adamw_equal_torchs_unfused_ones():
    sgd = trained(lambda weights: torch.optim.SGD(groups_of(weights), momentum=0.9, foreach=False))
    adamw = trained(lambda weights: torch.optim.AdamW(groups_of(weights), foreach=False))
    torch.testing.assert_close([ours("sgd"), ours("adamw")], [sgd, adamw], atol=1e-12, rtol=0)


class FormulaLars(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                update = weight.grad + group["weight_decay"] * weight
                if weight.ndim > 1 and weight.norm() > 0:
                    update *= 0.02 * weight.norm() / update.norm()
                self.state[weight]["velocity"] = 0.9 * self.state[weight].get("velocity", 0) + update
                weight -= group["lr"] * self.state[weight]["velocity"]


def test_lars_equals_its_formula():
    torch.testing.assert_close(
        ours("lars"), trained(lambda weights: FormulaLars(groups_of(weights))), atol=1e-12, rtol=0
    )


def test_lars_equals_timms_without_decay():
    """With decay they differ: timm bounds |g + decay * w| by the sum of the two norms."""
    config = OptimConfig("lars", weight_decay=0, trust=0.02)
    mine = trained(lambda weights: built(config, weights))
    theirs = trained(lambda weights: Lars(weights.values(), momentum=0.9, trust_coeff=0.02, eps=0, always_adapt=True))
    torch.testing.assert_close(mine["conv.weight"], theirs["conv.weight"], atol=1e-12, rtol=0)


@pytest.mark.parametrize("trust", [0.002, 0.04])  # Never capped, and capped from the third step on.
def test_clipped_lars_equals_timms(trust):
    mine = trained(lambda weights: built(OptimConfig("lars", weight_decay=0, trust=trust, trust_clip=True), weights))
    theirs = trained(
        lambda weights: Lars(
            weights.values(), momentum=0.9, trust_coeff=trust, eps=0, trust_clip=True, always_adapt=True
        )
    )
    torch.testing.assert_close(mine["conv.weight"], theirs["conv.weight"], atol=1e-12, rtol=0)


def test_only_the_matrices_of_a_vit_decay():
    network = build_backbone(ViTConfig("vit_tiny", depth=1), 32)
    layers = ["patch_embed.proj", "blocks.0.attn.qkv", "blocks.0.attn.proj", "blocks.0.mlp.fc1", "blocks.0.mlp.fc2"]
    assert [name for name, weight in network.named_parameters() if decays(name, weight)] == [
        f"{n}.weight" for n in layers
    ]


@pytest.mark.parametrize("arch", ["convnext_tiny", "swin_t", "vit_b_32"])
def test_only_the_layers_of_torchvisions_models_decay(arch):
    with torch.device("meta"):
        network = torchvision.models.get_model(arch)
    decayed = [name for name, weight in network.named_parameters() if decays(name, weight)]
    assert decayed and all(name.endswith("weight") for name in decayed)


def test_layer_decay_equals_timms():
    backbone = build_backbone(ViTConfig("vit_tiny", depth=3), 32)
    ours = treatments(OptimConfig(layer_decay=0.7), torch.nn.ModuleDict({"backbone": backbone}))
    model = timm.create_model("vit_tiny_patch16_224", depth=3)
    factors = {
        id(w): group["lr_scale"] for group in param_groups_layer_decay(model, layer_decay=0.7) for w in group["params"]
    }
    theirs = {f"backbone.{name}": factors[id(w)] for name, w in model.named_parameters() if not name.startswith("head")}
    theirs |= {
        "backbone.norm.weight": 1,
        "backbone.norm.bias": 1,
    }  # As in BEiT and DINOv2. timm counts it to the last block.
    assert {name: treatment.lr_factor for name, treatment in ours.items()} == pytest.approx(theirs)


@pytest.mark.parametrize("name", ["sgd", "lars"])
def test_factors_and_the_decay_schedule_reach_each_parameter(name):
    config = OptimConfig(name, lr=0.1, warmup_fraction=0, momentum=0, trust=1, weight_decay=0.2, final_weight_decay=0.6)
    config.bias_lr_factor, config.constant_lr = 0.1, ["1"]
    root = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).double()
    weights = dict(root.named_parameters())
    optimizer = build_optimizer(config, weights, treatments(config, root), lambda x: x)
    expected = {}
    for key, rate, decay in [
        ("0.weight", 0.05, 0.4),
        ("0.bias", 0.005, 0),
        ("1.weight", 0.1, 0.4),
        ("1.bias", 0.01, 0),
    ]:
        weights[key].grad = torch.ones_like(weights[key])
        update = 1 + decay * weights[key]
        expected[key] = weights[key] - rate * update * (
            weights[key].norm() / update.norm() if decay and name == "lars" else 1
        )
    assert apply_schedules(optimizer, config, 256, Progress(5, 10, 1)) == pytest.approx(0.05)
    optimizer.step()
    torch.testing.assert_close(weights, expected, atol=1e-12, rtol=0)


def test_the_schedule_equals_torchs_warm_up_and_cosine():
    optimizer, schedulers = torch.optim.SGD([torch.zeros(1)], lr=0.4), torch.optim.lr_scheduler
    phases = [schedulers.LinearLR(optimizer, 1 / 10, total_iters=9), schedulers.CosineAnnealingLR(optimizer, 40, 0.04)]
    schedule = schedulers.SequentialLR(optimizer, phases, [10])
    config = OptimConfig(lr=0.4, warmup_fraction=0.2, final_lr_fraction=0.1)
    for step in range(50):
        assert learning_rate(config, 1024, Progress(step, 50, 7)) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize(("scaling", "peak"), [("linear", 4.8), ("sqrt", 1.2), ("none", 0.3)])
def test_the_rate_scales_with_the_batch(scaling, peak):
    assert OptimConfig(base_lr=0.3, lr_scaling=scaling).peak_lr(4096) == pytest.approx(peak)


def test_nesterovs_momentum_equals_torchs():
    mine = trained(lambda weights: built(OptimConfig("sgd", weight_decay=0.2, nesterov=True), weights))
    theirs = trained(lambda weights: torch.optim.SGD(groups_of(weights), momentum=0.9, nesterov=True, foreach=False))
    torch.testing.assert_close(mine, theirs, atol=1e-12, rtol=0)


def test_larc_gives_plain_sgd_without_decay_to_a_zero_weight_or_gradient():
    weights = {"zero.weight": torch.zeros(2, 2), "unused.weight": torch.ones(2, 2), "usual.weight": torch.ones(2, 2)}
    optimizer = built(OptimConfig("larc", weight_decay=0.5, trust=0.02), weights)
    for weight, gradient in zip(weights.values(), (3.0, 0.0, -3.0), strict=True):
        weight.grad = torch.full_like(weight, gradient)
    optimizer.param_groups[0]["lr"] = 1.0
    optimizer.step()
    usual = 1 - (-3 + 0.5) * 0.02 * 2 / (6 + 0.5 * 2)
    assert [weight[0, 0].item() for weight in weights.values()] == pytest.approx([-3, 1, usual])


def test_drops_by_the_epoch_equal_torchs_multistep_schedule():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [30, 60, 90, 100])
    config = config_of("recipe=rotnet_imagenet_resnet50", "data.path=.").optim
    for epoch in range(105):
        rates = [learning_rate(config, 256, Progress(epoch * 5004 + step, 105 * 5004, 5004)) for step in (0, 5003)]
        assert rates == pytest.approx(2 * schedule.get_last_lr())
        optimizer.step()
        schedule.step()
