"""The anchor's loss against its formula, computed from two whole networks."""

import pytest
import torch
import torch.nn.functional as F

from sslrun.methods.base import EXTRA_LOSS
from sslrun.models.build import build_backbone
from tests.support.commands import SMALL
from tests.support.objects import config_of, started_learner
from tests.support.starts import start, tensors_of


def features_and_relations(backbone, images):
    (grid,) = backbone.feature_maps(images)
    patches = F.normalize(grid.flatten(2), dim=1)
    return backbone(images), torch.einsum("ncp,ncq->npq", patches, patches)


@pytest.mark.parametrize(
    ("network", "mode"), [("vit", "last_blocks"), ("vit", "lora"), ("vit", "full"), ("convnet", "last_blocks")]
)
def test_the_loss_and_its_gradient_are_the_formulas(network, mode):
    keys = [*SMALL, "data.size=32" if network == "convnet" else "model.drop_path=0", "train.precision=fp64"]
    keys = [*start(network), *keys, f"adapt={mode}", "adapt.anchor_feature_weight=0.3", "views.local_count=1"]
    keys += ["adapt.update_batch_norm=false"]
    results = []
    for weight in (0, 2.5):
        config = config_of(*keys, f"adapt.anchor={weight}")
        learner, [(batch, progress)] = started_learner(config, 1)
        trained = [weight for weight in learner.method.backbone.parameters() if weight.requires_grad]
        torch.manual_seed(1)
        for tensor in trained:
            tensor.data += 0.05 * torch.randn(tensor.shape)
        loss, _ = learner.backprop(batch, progress, 1.0)
        results.append([loss, *(tensor.grad.clone() for tensor in trained)])

    source = build_backbone(config.model, config.data.size).double().eval()
    source.load_state_dict(tensors_of(network))
    images = torch.cat(batch.views[:2])
    features, relations = features_and_relations(learner.method.backbone.eval(), images)
    start_features, start_relations = features_and_relations(source, images)
    gram = (relations - start_relations).square().mean()
    expected = 2.5 * (gram + 0.3 * (1 - F.cosine_similarity(features, start_features)).mean())
    assert gram > 1e-6
    added = [anchored - free for free, anchored in zip(*results, strict=True)]
    torch.testing.assert_close(added, [expected, *torch.autograd.grad(expected, trained)], rtol=0, atol=1e-10)


def test_a_vits_frozen_blocks_run_once_for_both_networks():
    learner, steps = started_learner(config_of(*SMALL, *start("vit"), "adapt.blocks=1"), 1)
    calls = []
    for name, module in learner.method.named_modules():
        if name.endswith(".mlp"):
            module.register_forward_hook(lambda *_, name=name: calls.append(name))
    learner.step(*steps[0])
    assert calls == [*(f"backbone.blocks.{n}.mlp" for n in range(3)), "adapt_anchor.network.blocks.0.mlp"]


def test_a_method_may_name_the_backbones_arguments(monkeypatch):
    learner, [(batch, _)] = started_learner(config_of(*SMALL, *start("convnet")), 1)
    method = learner.method
    monkeypatch.setattr(method, "encode", lambda batch: {"features": method.backbone(keys=None, images=batch.views[0])})
    method.backbone.layers[3].conv.weight.data.neg_()
    assert method(batch)[EXTRA_LOSS].min() > 0.01
