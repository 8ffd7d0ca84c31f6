import pytest
import torch
from torch import nn

from sslrun.errors import UserError
from sslrun.evaluation.patches.sizing import find_sizing
from sslrun.models.backbone import NoFeatureMaps
from sslrun.models.build import build_backbone
from sslrun.models.wrapped import Wrapped
from tests.support.objects import config_of

IMAGES = torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))


def built(keys, size=64):
    return build_backbone(config_of(*keys.split()).model, size).eval().requires_grad_(False)


def full(keys):
    return pytest.param(keys, marks=pytest.mark.full)


@pytest.mark.parametrize(
    "keys",
    [
        "model=convnet model.width=4",
        "model=resnet18",
        "model=torchvision model.arch=shufflenet_v2_x0_5",
        full("model=torchvision model.arch=mobilenet_v3_small"),
        full("model=torchvision model.arch=efficientnet_b0"),
        full("model=torchvision model.arch=regnet_y_400mf"),
        full("model=torchvision model.arch=densenet121"),
        full("model=torchvision model.arch=swin_t"),
        full("model=torchvision model.arch=swin_v2_t"),
        full("model=timm model.arch=resnet10t"),
        full("model=timm model.arch=swin_tiny_patch4_window7_224"),
    ],
)
def test_the_last_map_is_what_the_backbone_pools(keys):
    backbone = built(keys)
    (last,) = backbone.feature_maps(IMAGES)
    assert last.shape[3] == 1.5 * last.shape[2]
    torch.testing.assert_close(last.mean(dim=(2, 3)), backbone(IMAGES), rtol=1e-4, atol=1e-6 * float(last.abs().max()))
    again, first = backbone.feature_maps(IMAGES, [-1, 0])
    assert torch.equal(again, last) and first.shape[2] > last.shape[2]
    with pytest.raises(UserError, match="there is no layer 9"):
        backbone.feature_maps(IMAGES, [9])


@pytest.mark.full
def test_resnets_layers_are_those_of_timm_and_torchvision():
    ours = built("model=resnet18 model.stem=standard model.zero_init_residual=false")
    expected = ours.feature_maps(IMAGES, range(5))
    for library in ("timm", "torchvision"):
        theirs = built(f"model={library} model.arch=resnet18")
        theirs.plain().load_state_dict(ours.state_dict())
        torch.testing.assert_close(theirs.feature_maps(IMAGES, range(5)), expected)


def test_torchvisions_vit_gives_its_own_tokens_and_takes_other_shapes():
    from torchvision.models import VisionTransformer

    network = VisionTransformer(64, 16, num_layers=2, num_heads=2, hidden_dim=8, mlp_dim=8).eval()
    tokens = []
    network.encoder.register_forward_hook(lambda *call: tokens.append(call[2]))
    network(IMAGES[..., :64])
    backbone = Wrapped(network, 1000).eval()
    torch.testing.assert_close(backbone.feature_maps(IMAGES[..., :64])[0].flatten(2).mT, tokens[0][:, 1:])
    assert backbone.feature_maps(IMAGES)[0].shape == (2, 8, 4, 6)
    assert find_sizing(backbone, 64) == (64, 16)


@pytest.mark.slow
@pytest.mark.slow
def test_a_model_of_timm_that_cannot_normalise_its_maps_gives_them_plain():
    backbone = built("model=timm model.arch=hieradet_small model.options.embed_dim=8")
    assert backbone.feature_maps(torch.zeros(1, 3, 64, 64))[0].shape == (1, 64, 2, 2)


def test_timms_vit_gives_its_patch_tokens_after_the_norm():
    backbone = built("model=timm model.arch=test_vit")
    expected = backbone.plain().forward_features(IMAGES)[:, 1:]
    torch.testing.assert_close(backbone.feature_maps(IMAGES)[0].flatten(2).mT, expected)
    assert find_sizing(backbone, 64) == (64, 16)


def test_a_backbone_that_takes_only_squares_is_found_out():
    network = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Flatten(), nn.Linear(64, 5))
    assert find_sizing(Wrapped(network, 5).eval(), 16) == (16, None)


class Inverting(Wrapped):
    def forward(self, images, keys=None):
        return super().forward(-images, keys)


@pytest.mark.parametrize("backbone", [Wrapped(nn.Sequential(nn.Flatten()), 3), Inverting(nn.Conv2d(3, 3, 1), 3)])
def test_a_backbone_without_maps_is_refused(backbone):
    with pytest.raises(NoFeatureMaps, match=r"gives no patch features.\nGive the backbone a method feature_maps"):
        find_sizing(backbone.eval(), 16)
