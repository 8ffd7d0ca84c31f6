"""`features_and_map` gives what `forward` and `feature_maps` give, from one pass that can be trained."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from sslrun.adapt.adaptation import adapted_method
from sslrun.adapt.config import AdaptConfig
from sslrun.data.batch import Batch
from sslrun.methods.base import EXTRA_LOSS, Method
from sslrun.models.backbone import NoFeatureMaps
from sslrun.models.build import build_backbone
from sslrun.models.config import ConvNetConfig
from sslrun.models.convnet import ConvNet
from sslrun.models.wrapped import Wrapped
from tests.support.methods import full
from tests.support.objects import config_of

IMAGES = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
KEYS = np.arange(3, dtype=np.uint64)
VIT = "model=vit_tiny model.width=64 model.depth=2 model.patch_size=8 model.registers=1 model.drop_path=0.5"
CONVNET = "model=convnet model.width=4"
TIMM = "model=timm model.arch=test_efficientnet model.drop_path=0.5"


def built(keys):
    return build_backbone(config_of(*keys.split()).model, 32)


def assert_one_pass_gives_both(backbone):
    with torch.no_grad():
        expected = backbone.eval()(IMAGES), backbone.feature_maps(IMAGES)[-1]
        torch.testing.assert_close(backbone.features_and_map(IMAGES), expected, rtol=1e-5, atol=1e-5)
        in_training = backbone.train()(IMAGES, KEYS)
    calls = []
    first = next(layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d))
    first.register_forward_hook(lambda *_: calls.append(1))
    features, last = backbone.features_and_map(IMAGES, KEYS)
    assert calls == [1]
    torch.testing.assert_close(features, in_training, rtol=1e-5, atol=1e-5)
    for output in (features, last):
        (gradient,) = torch.autograd.grad(output[0, 0].sum(), first.weight, retain_graph=True)
        assert gradient.shape == first.weight.shape


@pytest.mark.parametrize(
    "keys",
    [
        CONVNET,
        VIT,
        TIMM,
        "model=torchvision model.arch=mobilenet_v3_small",
        full("model=resnet18"),
        full("model=timm model.arch=mobilenetv3_small_100"),
        full("model=timm model.arch=mobilenetv4_conv_small"),
        full("model=timm model.arch=test_vit"),
        full("model=timm model.arch=convnext_atto"),
        full("model=torchvision model.arch=mobilenet_v2"),
        full("model=torchvision model.arch=efficientnet_b0"),
        full("model=torchvision model.arch=swin_t"),
        full("model=torchvision model.arch=vit_b_32"),
    ],
)
def test_one_pass_gives_both(keys):
    assert_one_pass_gives_both(built(keys))


def test_one_pass_gives_both_for_a_users_network():
    blocks = [nn.Sequential(nn.Conv2d(inputs, 4, 3, 2), nn.Dropout(0.5)) for inputs in (3, 4)]
    assert_one_pass_gives_both(Wrapped(nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()), 4))


class Inverting(Wrapped):
    def forward(self, images, keys=None):
        return super().forward(-images, keys)


class InvertingWithMaps(Inverting):
    def feature_maps(self, images, layers=None):
        return [-images]


def test_a_subclass_keeps_its_own_forward_and_maps():
    features, last = InvertingWithMaps(nn.Flatten(), 3072).features_and_map(IMAGES)
    assert torch.equal(features, -IMAGES.flatten(1)) and torch.equal(last, -IMAGES)
    for backbone in (Inverting(nn.Flatten(), 3072), Wrapped(nn.Sequential(nn.Flatten()), 3072)):
        with pytest.raises(NoFeatureMaps):
            backbone.features_and_map(IMAGES)


class OwnConvNet(ConvNet):
    def forward(self, images, keys=None):
        return self.layers(images).amax(dim=(2, 3))


def test_a_second_pass_leaves_batch_norms_statistics_alone():
    backbone = OwnConvNet(ConvNetConfig("convnet", 4))
    once = copy.deepcopy(backbone)
    once(IMAGES)
    features, last = backbone.features_and_map(IMAGES)
    (features.sum() + last.sum()).backward()
    torch.testing.assert_close(backbone.state_dict(), once.state_dict(), rtol=0, atol=0)


class Encoding(Method):
    def encode(self, batch):
        if self.config == "with_map":
            return {"features": self.backbone.features_and_map(batch.views[0], batch.keys)[0]}
        return {"features": self.backbone(batch.views[0], batch.keys)}

    def loss(self, outputs, progress):
        return outputs["features"].sum()


@pytest.mark.parametrize("keys", [CONVNET, VIT, TIMM])
def test_the_anchor_hears_the_pass(keys):
    batch = Batch([IMAGES], torch.zeros(3, dtype=torch.int64), np.arange(3), KEYS)
    losses = []
    for way in ("plain", "with_map"):
        torch.manual_seed(0)
        config = AdaptConfig("last_blocks")
        method = adapted_method(config, built(keys), 32, lambda backbone, way=way: Encoding(way, backbone, None))
        for weight in method.backbone.units()[-1].parameters():
            weight.data += torch.randn_like(weight)
        losses.append(method.train()(batch)[EXTRA_LOSS])
    assert losses[0].min() > 1e-3 and losses[1].requires_grad
    torch.testing.assert_close(*losses)
