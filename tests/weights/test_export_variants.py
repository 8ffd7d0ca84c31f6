"""Each kind of network, exported for transformers and each ViT for the other formats, loads there and reads back."""

import dataclasses
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import sslrun
from sslrun.errors import RunError, UserError
from sslrun.models.config import ConvNetConfig, LibraryConfig, ModelConfig, ResNetConfig, ViTConfig
from sslrun.models.vit import VisionTransformer
from sslrun.weights.config import ExportConfig, NetworkChoice, NetworkRunConfig
from sslrun.weights.export import export
from sslrun.weights.export_code import formats_of
from sslrun.weights.in_transformers import folder as transformers_folder
from sslrun.weights.network import load_network
from tests.support.commands import Command, refused
from tests.support.images import texture, write_image
from tests.support.methods import full
from tests.support.published import opened
from tests.support.ranks import on_ranks, wait_for


def vit(**keys):
    return ViTConfig("vit_tiny", **{"depth": 2, "width": 48, "heads": 3, "patch_size": 8} | keys)


DINOV2 = {"layer_scale": 0.5, "position_grid": 5, "position_antialias": False}
DINOV3 = {"layer_scale": 0.5, "rope_base": 100.0, "rope_rescale": 2.0, "norm_eps": 1e-5, "registers": 4}
VITS = {
    "plain": (vit(), "ViTModel"),
    "google": (vit(norm_eps=1e-12, mlp_width=70, position_grid=5, position_antialias=False), "ViTModel"),
    "mean, no bias": (vit(pooling="mean", qkv_bias="none", sincos=True, norm_eps=0.01), "ViTModel"),
    "dinov2": (vit(**DINOV2), "Dinov2Model"),
    "dinov2, trained here": (vit(layer_scale=0.5, position_grid=5, qkv_bias="query_value"), "Dinov2Model"),
    "swiglu": (vit(swiglu=True, mlp_width=128), "Dinov2Model"),
    "registers": (vit(registers=3, position_grid=5, pooling="mean"), "Dinov2WithRegistersModel"),
    "registers, no antialias": (vit(**DINOV2, registers=1, swiglu=True, mlp_width=128), "Dinov2WithRegistersModel"),
    "dinov3": (vit(**DINOV3, qkv_bias="query_value"), "DINOv3ViTModel"),
    "dinov3, gated": (vit(**DINOV3, qkv_bias="none", swiglu=True, mlp_width=70, pooling="mean"), "DINOv3ViTModel"),
    "bare rotary": (vit(rope_base=30.0), "DINOv3ViTModel"),
    "odd mlp": (vit(**DINOV2, mlp_width=49), "TimmWrapperModel"),
}


def convnext(arch, **options):
    return LibraryConfig("timm", arch, options={"depths": [1, 1, 2, 1], "dims": [8, 16, 16, 24]} | options)


CONVNEXTS = {
    "convnext": (convnext("convnext_base", drop_path_rate=0.1), "ConvNextModel"),
    "convnext with convolutions": (convnext("convnext_atto"), "ConvNextModel"),
    "convnext v2": (convnext("convnextv2_atto"), "ConvNextV2Model"),
    "dinov3 convnext": (convnext("convnext_small.dinov3_lvd1689m"), "DINOv3ConvNextModel"),
    "convnext, other stem": (convnext("convnext_atto_ols"), "TimmWrapperModel"),
    "convnext, other norm": (convnext("convnext_tiny", norm_eps=1e-2), "TimmWrapperModel"),
    "convnext, norm first": (convnext("convnext_tiny_hnf"), "TimmWrapperModel"),
    "convnext, other activation": (convnext("convnext_tiny", act_layer="relu"), "TimmWrapperModel"),
}
OTHERS = {
    "resnet18": (ResNetConfig("resnet18", stem="standard"), "ResNetModel"),
    "resnet with stochastic depth": (
        LibraryConfig("timm", "resnet18", options={"channels": [8, 16, 16, 32]}, drop_path=0.1),
        "ResNetModel",
    ),
    "timm's resnet": (LibraryConfig("timm", "resnet26", options={"channels": [8, 16, 16, 32]}), "ResNetModel"),
    "timm's other resnet": (LibraryConfig("timm", "test_resnet"), "TimmWrapperModel"),
    "timm's vit": (LibraryConfig("timm", "test_vit", options={"depth": 1, "patch_size": 8}), "ViTModel"),
    "timm's other vit": (LibraryConfig("timm", "test_vit", options={"depth": 1, "qk_norm": True}), "TimmWrapperModel"),
}
SIZE = 24


def trained(model, size=SIZE):
    """Return the network with no tensor at its start, where a zero or a one would hide a wrong name."""
    network = load_network(NetworkChoice(NetworkRunConfig(), model, size, [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]))
    generator = torch.Generator().manual_seed(0)
    for name, tensor in network.backbone.state_dict().items():
        if tensor.is_floating_point():
            scale = 0.02 if tensor.ndim == 4 or "running_var" in name else 0.1
            tensor += scale * torch.randn(tensor.shape, generator=generator)
    return network


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5 * expected.abs().max().item(), rtol=0)


def images_for(network):
    return torch.randn(2, 3, network.preprocessing.size, network.preprocessing.size)


def assert_reads_back(path, network):
    images = images_for(network)
    backbone, preprocess = sslrun.load(path)
    assert_same(backbone(images), network.backbone(images))
    assert preprocess == network.preprocessing


def in_a_fork(function, *arguments):
    """The libraries start threads, and later tests fork from this process."""
    on_ranks(1, function, *arguments, timeout_s=200)


@torch.no_grad()
def through_transformers(cases, size=SIZE):
    from transformers import AutoModel

    for name, (model, class_name) in cases.items():
        network = trained(model, size)
        export(network, ExportConfig(os.path.abspath("draft"), "transformers"))
        folder = Path("draft").rename(name)
        theirs, problems = AutoModel.from_pretrained(folder, output_loading_info=True)
        assert type(theirs).__name__ == class_name and not any(problems.values()), (name, problems)
        images = images_for(network)
        output = theirs(images)
        features = output.pooler_output.flatten(1)
        if getattr(model, "pooling", None) == "mean":
            features = output.last_hidden_state[:, -9:].mean(dim=1)
        assert_same(features, network.backbone(images))
        if name in ("dinov2", "dinov3"):  # These also take other sizes as they did before.
            wide = torch.randn(2, 3, 32, 56)
            assert_same(theirs(wide).pooler_output, network.backbone(wide))
        assert_reads_back(folder, network)


@pytest.mark.slow
def test_auto_model_loads_each_network_as_its_native_class_and_it_reads_back():
    in_a_fork(through_transformers, VITS | OTHERS)


@pytest.mark.slow
def test_a_convnext_gets_a_native_class_only_if_that_computes_the_same():
    in_a_fork(through_transformers, CONVNEXTS, 64)


@torch.no_grad()
def through_a_file(models, out):
    for model in models:
        network = trained(model)
        export(network, ExportConfig(os.path.abspath(out)))
        if not out.endswith(".onnx"):
            images = torch.randn(2, 3, SIZE, SIZE)
            assert_same(runpy.run_path(f"{out}.py")["model"](images), network.backbone(images))
        assert_reads_back(out, network)


@pytest.mark.parametrize("out", ["w.safetensors", full("w.onnx")])
def test_each_vit_loads_in_the_other_formats_and_reads_back(out):
    in_a_fork(through_a_file, [model for model, _ in VITS.values()], out)


@torch.no_grad()
def warnings_at_another_size():
    for kind, out, name in [("timm", "w.pt", "dinov2"), ("timm", "w.pt", "registers"), ("transformers", "w", "dinov2")]:
        network = trained(VITS[name][0])
        exported = export(network, ExportConfig(os.path.abspath(out), kind))
        again = opened(out, size=2 * SIZE)
        images = images_for(again)
        is_equal = torch.allclose(again.backbone(images), network.backbone(images), atol=1e-4)
        assert is_equal == ((kind, name) != ("timm", "dinov2"))
        assert again.warnings == exported.warnings and bool(again.warnings) != is_equal
        assert not opened(out).warnings


@pytest.mark.slow
def test_an_export_that_holds_at_one_size_only_says_so():
    in_a_fork(warnings_at_another_size)


def processed_alike():
    for size in (24, 72, 224):
        network = trained(vit(depth=1), size)
        export(network, ExportConfig(os.path.abspath("model"), "transformers"))
        processor = runpy.run_path("model/load_model.py")["processor"]
        for shape in [(64, 64), (375, 500), (413, 304)]:
            image = Image.fromarray(texture(*shape))
            pixels = processor(image, return_tensors="pt").pixel_values[0]
            torch.testing.assert_close(pixels, network.preprocessing(image), atol=1e-5, rtol=0)
    right = transformers_folder._processor
    transformers_folder._processor = lambda preprocessing: right(preprocessing) | {"do_center_crop": False}
    with pytest.raises(RunError, match="preprocessor is off"):
        export(network, ExportConfig(os.path.abspath("wrong"), "transformers"))
    assert os.listdir() == ["model"]


@pytest.mark.slow
def test_the_processor_gives_sslruns_pixels_or_nothing_is_written():
    in_a_fork(processed_alike)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (ConvNetConfig("convnet", 4), "Use format=torchvision out=FILE.safetensors or format=onnx"),
        (ResNetConfig("resnet18"), "with the stem for small images does not exist in transformers"),
        (LibraryConfig("torchvision", "shufflenet_v2_x0_5"), "does not exist in transformers"),
        (vit(**DINOV2, mlp_width=49, norm_eps=1e-3), "Use format=timm"),
    ],
)
def test_a_network_that_transformers_cannot_hold_is_refused(model, expected):
    with pytest.raises(UserError, match=expected):
        export(trained(model), ExportConfig(os.path.abspath("model"), "transformers"))
    assert not os.listdir()


class OwnViT(VisionTransformer):
    Config = ViTConfig


def test_a_users_subclass_is_not_taken_for_the_class_it_extends():
    network = trained(vit())
    own = dataclasses.replace(network, backbone=OwnViT(network.model, SIZE), model=ModelConfig("lab.OwnViT"))
    assert formats_of(own) == ["onnx"]


def test_no_file_of_the_user_is_replaced():
    Path("mine").mkdir()
    Path("mine/config.json").write_text("{}")
    network = trained(vit())
    for out, expected in [("mine", "no export of sslrun"), ("mine/config.json", "is a file")]:
        with pytest.raises(UserError, match=expected):
            export(network, ExportConfig(os.path.abspath(out), "transformers"))
    assert os.listdir("mine") == ["config.json"] and Path("mine/config.json").read_text() == "{}"
    assert "writes a folder" in refused("model=convnet", "format=transformers", "out=a.pt", command="export")


WITHOUT_SSLRUN = """
import sys
sys.modules["sslrun"] = None
import numpy as np
from PIL import Image
from transformers import AutoImageProcessor, AutoModel
inputs = AutoImageProcessor.from_pretrained(sys.argv[1])(Image.open("images/cat.jpg"), return_tensors="pt")
np.save("theirs", AutoModel.from_pretrained(sys.argv[1])(**inputs).pooler_output.detach())
"""


@pytest.mark.full
def test_a_program_without_sslrun_gets_the_features_of_embed():
    folder = "it's my model (1)"
    model = ["model=vit_mini", "model.depth=1", "model.registers=2", "data.size=72"]
    assert str(sslrun.export(*model, "format=transformers", f"out={folder}")) == os.path.abspath(folder)
    assert len({path.stat().st_mode for path in Path(folder).iterdir()}) == 1
    assert json.loads(Path(folder, "sslrun.json").read_text())["code"] == Path(folder, "load_model.py").read_text()
    write_image(Path("images/cat.jpg"), 320, 451)
    subprocess.run([sys.executable, "-c", WITHOUT_SSLRUN, folder], check=True)
    Command("embed", f"model.weights={folder}", "data.path=images", "out=ours.npz").wait()
    np.testing.assert_allclose(np.load("theirs.npy"), np.load("ours.npz")["features"], atol=1e-5)
    again = refused(f"model.weights={folder}", "format=transformers", f"out={folder}", command="export")
    assert "would replace model.weights" in again


@torch.no_grad()
def round_trip(name):
    from transformers import AutoModel

    def features(model):
        output = model(images)
        # google/vit-base-patch16-224 has no trained pooler.
        return output.pooler_output.flatten(1) if "resnet" in name else output.last_hidden_state[:, 0]

    images = torch.randn(2, 3, 224, 224)
    published = AutoModel.from_pretrained(name)
    expected = features(published)
    exported = AutoModel.from_pretrained("model")
    assert type(exported) is type(published)
    found = {
        "hub": sslrun.load(f"hf://{name}")[0](images),
        "export in transformers": features(exported),
        "export in sslrun": sslrun.load("model")[0](images),
    }
    for way, ours in found.items():
        difference = ((ours - expected).abs().max() / expected.abs().max()).item()
        print(f"{name}, {way}: {difference:.1e}", flush=True)
        assert difference < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_a_published_model_keeps_its_features_through_the_export(name):
    command = Command("export", f"model.weights=hf://{name}", "format=transformers", "out=model")
    with command:
        wait_for(command.ended, 600)
    if "Cannot download" in command.output:
        pytest.skip(command.output)
    assert command.status == 0, command.output
    in_a_fork(round_trip, name)
