"""Models that transformers has saved give transformers' features, from `model.weights` alone."""

import os
import subprocess
import sys

import pytest
import torch

from sslrun.errors import UserError
from sslrun.weights.preprocessing import Preprocessing
from tests.support.commands import ROOT, with_sslrun
from tests.support.published import assert_same, edit_json, opened, shaken

pytestmark = pytest.mark.slow  # Importing transformers takes many seconds.

VIT = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 40, "patch_size": 8}
V3 = VIT | {"intermediate_size": 56, "num_register_tokens": 2}
VITS = {
    "dinov2": ("Dinov2Model", VIT),
    "dinov2 classifier": ("Dinov2ForImageClassification", VIT | {"qkv_bias": False, "mlp_ratio": 2}),
    "dinov2 swiglu": ("Dinov2Model", VIT | {"use_swiglu_ffn": True, "mlp_ratio": 3}),
    "dinov2 registers": ("Dinov2WithRegistersModel", VIT),
    "dinov3": ("DINOv3ViTModel", V3),
    "dinov3 gated": ("DINOv3ViTModel", V3 | {"use_gated_mlp": True, "hidden_act": "silu", "rope_theta": 30.0}),
    "dinov3 no biases": ("DINOv3ViTModel", VIT | {"query_bias": False, "value_bias": False}),
    "dinov3 key bias": ("DINOv3ViTModel", V3 | {"key_bias": True}),
    "vit": ("ViTModel", VIT | {"intermediate_size": 56}),
    "vit classifier": ("ViTForImageClassification", VIT | {"intermediate_size": 56, "layer_norm_eps": 0.1}),
    "mae": ("ViTMAEForPreTraining", VIT | {"intermediate_size": 56, "decoder_num_hidden_layers": 0, "mask_ratio": 0.0}),
}
CONVNEXT = {"depths": [1, 1, 2, 1], "hidden_sizes": [8, 16, 16, 24]}
CONVNETS = {
    "resnet18": ("ResNetModel", {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}),
    "narrow resnet": ("ResNetForImageClassification", {"depths": [1, 2, 1, 1], "hidden_sizes": [32, 64, 64, 96]}),
    "dinov3 convnext": ("DINOv3ConvNextModel", CONVNEXT),
    "convnext classifier": ("ConvNextForImageClassification", CONVNEXT),
    "convnext v2": ("ConvNextV2Model", CONVNEXT),
}


def saved(name, **saving):
    import transformers

    class_name, values = (VITS | CONVNETS)[name]
    model_class = getattr(transformers, class_name)
    network = shaken(model_class(model_class.config_class(**values)))
    network.save_pretrained("w", **saving)
    return network if class_name.endswith("Model") else network.base_model


def their_tokens(network, images):
    arguments = {}
    if network.config.model_type in ("vit", "vit_mae"):
        arguments["interpolate_pos_encoding"] = True
    if network.config.model_type == "vit_mae":  # Rising noise keeps the patches in their order.
        arguments["noise"] = torch.arange(images[0, 0].numel() // 64.0).expand(len(images), -1)
    return network(images, **arguments).last_hidden_state


@pytest.mark.parametrize("name", VITS)
def test_vits_at_any_size_and_shape(name):
    theirs = saved(name)
    network = opened("w")
    assert network.preprocessing.size == 40
    for height, width in [(40, 40), (16, 16), (24, 56)]:
        images = torch.randn(2, 3, height, width)
        tokens = their_tokens(theirs, images)
        assert_same(network.backbone(images), tokens[:, 0])
        (patches,) = network.backbone.feature_maps(images)
        assert patches.shape[2:] == (height // 8, width // 8)
        assert_same(patches.flatten(2).mT, tokens[:, -height * width // 64 :])


def test_dinov2_in_timms_class_is_equal_at_its_own_size_and_warns_of_others():
    theirs = saved("dinov2")
    options = {"embed_dim": 48, "depth": 2, "num_heads": 3, "patch_size": 8}
    network = opened("w", size=40, name="timm", arch="vit_small_patch14_dinov2", options=options)
    images = torch.randn(2, 3, 40, 40)
    assert_same(network.backbone(images), their_tokens(theirs, images)[:, 0])
    assert any("timm resizes the positions otherwise" in warning for warning in network.warnings)
    assert not opened("w").warnings


@pytest.mark.parametrize("name", CONVNETS)
def test_convnets(name):
    theirs = saved(name)
    images = torch.randn(2, 3, 32, 32)
    assert_same(opened("w", size=32).backbone(images), theirs(images).pooler_output.flatten(1))


@pytest.mark.parametrize(
    "name", ["dinov2 swiglu", "dinov2 registers", "dinov3", "vit", "resnet18", "dinov3 convnext", "convnext v2"]
)
def test_a_state_dict_without_its_config(name):
    """transformers' classes name their tensors otherwise than its files do."""
    theirs = saved(name)
    torch.save(theirs.state_dict(), "bare.pt")
    keys = {}
    if name in VITS:
        with pytest.raises(UserError, match=r"add model\.heads=NUMBER"):
            opened("bare.pt")
        keys = {"heads": 3}
    images = torch.randn(2, 3, 32, 32)
    assert_same(opened("bare.pt", size=32, **keys).backbone(images), opened("w", size=32).backbone(images))


def test_shards_in_half_precision():
    theirs = saved("dinov2").half()
    os.remove("w/model.safetensors")
    theirs.save_pretrained("w", max_shard_size="30KB")
    images = torch.randn(2, 3, 40, 40)
    wanted = theirs.float()(images).pooler_output
    assert_same(opened("w").backbone(images), wanted)
    assert_same(opened("w/model.safetensors.index.json").backbone(images), wanted)
    shards = sorted(name for name in os.listdir("w") if name.endswith(".safetensors"))
    os.remove(f"w/{shards[1]}")
    with pytest.raises(UserError, match=f"lacks {shards[1]}"):
        opened("w")


def test_the_preprocessor_gives_size_and_normalisation():
    import transformers

    saved("vit")
    assert "its normalisation is not known" in opened("w").warnings[0]
    statistics = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]}
    transformers.BitImageProcessor(size={"shortest_edge": 30}, crop_size=24, **statistics).save_pretrained("w")
    network = opened("w")
    assert network.preprocessing == Preprocessing(24, [0.1, 0.2, 0.3], [0.5, 0.6, 0.7])
    assert not network.warnings
    edit_json("w/preprocessor_config.json", do_normalize=False, do_center_crop=False)
    assert opened("w").preprocessing == Preprocessing(32, [0, 0, 0], [1, 1, 1])  # Whole patches.


def test_other_heads_than_the_config_states_are_refused():
    saved("vit")
    with pytest.raises(UserError, match=r"Use model\.heads=3"):
        opened("w", heads=2)


def require_published_features(name):
    import transformers

    try:
        network = opened(f"hf://{name}")
    except UserError as error:
        print(error)
        sys.exit(3)
    images = network.preprocessing(torch.rand(3, 256, 256))[None]
    assert images.shape == (1, 3, 224, 224)
    output = transformers.AutoModel.from_pretrained(name).eval()(images)
    theirs = output.pooler_output.flatten(1) if "resnet" in name else output.last_hidden_state[:, 0]
    assert (network.backbone(images) - theirs).abs().max() < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_published_models_at_224_pixels(name):
    # A new interpreter, because the download's threads do not belong in the process that the tests fork.
    code = f"import runpy; runpy.run_path({__file__!r})['require_published_features']({name!r})"
    result = subprocess.run([sys.executable, "-c", code], env=with_sslrun(), cwd=ROOT, capture_output=True, text=True)
    if result.returncode == 3 and ("Cannot download" in result.stdout or "denies access" in result.stdout):
        pytest.skip(f"needs {name} from the model hub")
    assert result.returncode == 0, result.stdout + result.stderr
