import numpy as np
import pytest
import timm
import torch
import torchvision

from sslrun.models.build import build_backbone
from sslrun.models.config import ConvNetConfig, ResNetConfig, ViTConfig
from sslrun.seeding import derive


def test_the_convnet():
    network = build_backbone(ConvNetConfig("convnet"), 32)
    assert [(unit.conv.out_channels, unit.conv.stride[0]) for unit in network.units()] == [
        (32, 2),
        (64, 2),
        (128, 1),
        (256, 2),
    ]
    assert network(torch.randn(2, 3, 32, 32)).shape == (2, network.feature_dim) == (2, 256)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_resnets_load_into_torchvision(name):
    ours, theirs = build_backbone(ResNetConfig(name), 96).eval(), torchvision.models.get_model(name).eval()
    theirs.fc = torch.nn.Identity()
    theirs.load_state_dict(ours.state_dict())
    images = torch.randn(2, 3, 96, 96)
    assert torch.equal(ours(images), theirs(images)) and ours(images).shape[1] == ours.feature_dim


@pytest.mark.parametrize(
    ("size", "stem", "side"), [(32, "auto", 32), (64, "auto", 64), (96, "auto", 24), (32, "standard", 8)]
)
def test_the_stem_follows_the_image_size(size, stem, side):
    network = build_backbone(ResNetConfig("resnet18", stem), size)
    assert network.maxpool(network.conv1(torch.zeros(1, 3, size, size))).shape[-1] == side


@pytest.mark.parametrize("name", ["vit_tiny", "vit_small", "vit_base"])
@pytest.mark.parametrize("side", [64, 32, 96])
def test_vits_equal_timms_at_any_crop_size(name, side):
    torch.manual_seed(0)
    ours = build_backbone(ViTConfig(name, patch_size=16, depth=2), 64).eval()
    for weight in ours.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    theirs = timm.create_model(f"{name}_patch16_224", num_classes=0, depth=2, img_size=64, dynamic_img_size=True).eval()
    theirs.load_state_dict(ours.state_dict())
    images = torch.randn(2, 3, side, side)
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("size", "patch"), [(28, 4), (32, 4), (64, 8), (96, 8), (224, 16)])
def test_the_patch_size_follows_the_image_size(size, patch):
    assert build_backbone(ViTConfig("vit_tiny", depth=1), size).patch_embed.proj.kernel_size == (patch, patch)


def test_stochastic_depth_follows_the_sample_and_keeps_the_mean():
    network = build_backbone(ViTConfig("vit_tiny", depth=3, drop_path=0.5), 8).double()
    images, keys = torch.randn(1, 3, 8, 8).double().expand(8, -1, -1, -1), derive(np.arange(8))
    features = network(images, keys)
    torch.testing.assert_close(network(images[:3], keys[5:]), features[5:], atol=1e-12, rtol=0)
    assert features.std(dim=0).max() > 0.01 and network.eval()(images).std(dim=0).max() < 1e-12
    gates = torch.stack(network.train()._gates(derive(np.arange(10_000)), images)).flatten(1)
    assert (gates == 0).double().mean(dim=1).tolist() == pytest.approx([0, 0.25, 0.5], abs=0.015)
    assert gates.mean(dim=1).tolist() == pytest.approx([1, 1, 1], abs=0.03)
