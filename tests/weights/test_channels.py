"""RGB weights start a network with any channels, and weights with other channels say so."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import sslrun
from sslrun.data.images.pixel_format import PixelFormat
from sslrun.errors import UserError
from sslrun.models.build import build_backbone
from sslrun.models.config import ConvNetConfig, LibraryConfig, ResNetConfig, ViTConfig
from sslrun.settings import frozen_copy
from sslrun.weights.load import backbone_with
from sslrun.weights.weights import Weights
from tests.support.commands import ROOT, with_sslrun
from tests.support.methods import full

CONVNET = ConvNetConfig("convnet", 4)
VIT = ViTConfig("vit_tiny", width=64, depth=1, patch_size=8, heads=1)


def images_of(channels, side=32):
    return torch.randn(2, channels, side, side, generator=torch.Generator().manual_seed(channels))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


def started(source, model, **keys):
    weights = Weights(dict(source.plain().state_dict()), "a file")
    backbone, report = backbone_with(weights, frozen_copy(model, **keys), 32)
    return backbone.eval(), report, weights


@pytest.mark.parametrize(
    "model",
    [
        CONVNET,
        VIT,
        LibraryConfig("timm", "test_resnet"),
        LibraryConfig("torchvision", "shufflenet_v2_x0_5"),
        full(ResNetConfig("resnet18", stem="small_padded")),
        full(ResNetConfig("resnet18", stem="standard")),
        full(LibraryConfig("timm", "test_vit")),
        full(LibraryConfig("timm", "mobileone_s0")),  # Its stem has five branches.
        full(LibraryConfig("torchvision", "convnext_tiny")),
        full(LibraryConfig("torchvision", "vit_b_32")),
    ],
    ids=lambda model: getattr(model, "arch", model.name),
)
def test_the_start_is_the_rgb_network_on_the_named_channels_or_on_their_mean(model):
    source = build_backbone(model, 32).eval().requires_grad_(False)
    # Inner layers have 8, 16 or 64 channels too, and must stay as they are.
    for count, rgb in [(16, [3, 2, 1]), (3, [2, 1, 0]), (2, [0, 1, 1]), (1, None), (8, None), (256, [255, 0, 64])]:
        backbone, _, weights = started(source, model, in_channels=count, rgb_channels=rgb)
        images = images_of(count)
        shown = images[:, rgb] if rgb else images.mean(dim=1, keepdim=True).expand(-1, 3, -1, -1)
        assert_close(backbone(images), source(shown))
        assert weights.has_new_channels == (count != 3) and backbone.in_channels == count and not weights.warnings


def test_weights_with_other_channels_are_loaded_as_they_are_or_refused():
    source = build_backbone(frozen_copy(VIT, in_channels=5), 32).eval()
    backbone, _, weights = started(source, VIT, in_channels=5, rgb_channels=[2, 1, 0])
    assert torch.equal(backbone(images_of(5)), source(images_of(5))) and not weights.has_new_channels
    for count in (3, 13):
        with pytest.raises(UserError, match=f"gets {count} channels, and the first layer of .* a file takes 5"):
            started(source, VIT, in_channels=count)


@pytest.mark.full
def test_first_layers_that_cannot_keep_their_function_are_named():
    model = LibraryConfig("timm", "test_nfnet")
    assert "standardises its filters" in started(build_backbone(model, 32), model, in_channels=4)[2].warnings[0]
    model = LibraryConfig("timm", "tresnet_m")
    with pytest.raises(UserError, match="begins with no convolution of the images"):
        started(build_backbone(model, 32), model, in_channels=4)


@pytest.mark.parametrize("model", [VIT, full(ResNetConfig("resnet18"))], ids=["vit", "resnet"])
def test_a_bare_file_tells_its_channels_and_no_scaling(model):
    source = build_backbone(frozen_copy(model, in_channels=5), 32).eval()
    save_file(source.state_dict(), "five.safetensors")
    backbone, preprocess = sslrun.load("five.safetensors", model={"heads": 1} if model is VIT else None)
    assert_close(backbone(images_of(5)), source(images_of(5)).detach())
    with pytest.raises(UserError, match="takes 5 bands, and its weights do not tell how a file's values are scaled"):
        preprocess(torch.zeros(5, 32, 32))


@pytest.mark.full
@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_a_published_multi_band_model_brings_its_channels(library):
    images = images_of(6)
    if library == "timm":
        import timm

        theirs = timm.create_model("test_convnext", in_chans=6, num_classes=0).eval()
        timm.models._hub.save_for_hf(theirs, "model", model_args={"in_chans": 6}, safe_serialization=True)
        expected = theirs(images)
    else:
        from transformers import Dinov2Config, Dinov2Model

        config = Dinov2Config(
            hidden_size=48, num_hidden_layers=1, num_attention_heads=3, num_channels=6, image_size=32, patch_size=8
        )
        theirs = Dinov2Model(config).eval()
        theirs.save_pretrained("model")
        expected = theirs(images).pooler_output
    assert_close(sslrun.load("model")[0](images), expected.detach())


def require_published_start(name):
    from sslrun.config.network import take_network
    from sslrun.weights.network import load_network

    bands = PixelFormat(13, tuple(range(13)), (0.0,) * 13, (1.0,) * 13, rgb_bands=(3, 2, 1))
    try:
        choice = take_network({"model": {"weights": f"hf://{name}"}})
        ours = load_network(frozen_copy(choice, pixel_format=bands)).backbone
    except UserError as error:
        print(error)
        sys.exit(3)
    images = images_of(13, 56)
    if name.startswith("timm/"):
        import timm

        expected = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()(images[:, [3, 2, 1]])
    else:
        from transformers import AutoModel

        expected = AutoModel.from_pretrained(name).eval()(images[:, [3, 2, 1]]).pooler_output
    assert_close(ours(images), expected.detach())


@pytest.mark.full
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "timm/resnet18.a1_in1k"])
def test_a_published_model_starts_as_its_library_computes_it_on_the_rgb_bands(name):
    # A new interpreter, because the download's threads do not belong in the process that the tests fork.
    code = f"import runpy; runpy.run_path({__file__!r})['require_published_start']({name!r})"
    result = subprocess.run([sys.executable, "-c", code], env=with_sslrun(), cwd=ROOT, capture_output=True, text=True)
    if result.returncode == 3 and "Cannot download" in result.stdout:
        pytest.skip(f"needs {name} from the model hub")
    assert result.returncode == 0, result.stdout + result.stderr
