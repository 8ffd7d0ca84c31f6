import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file

import sslrun
from sslrun.errors import UserError
from sslrun.models.config import ConvNetConfig, LibraryConfig, ResNetConfig, ViTConfig
from sslrun.weights import export as exporting
from sslrun.weights.config import ExportConfig, NetworkChoice, NetworkRunConfig
from sslrun.weights.network import load_network
from tests.support.commands import SMALL, TINY, Command, checkpoints, refused, saved_state, train, with_sslrun
from tests.support.images import texture, write_image
from tests.support.methods import full, small
from tests.support.ranks import on_ranks

NORMALIZATION = ["data.mean=[0.1,0.2,0.3]", "data.std=[0.5,0.6,0.7]"]


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(
        *images, *TINY, *NORMALIZATION, "train.steps=2", "distributed=fsdp", "distributed.nproc=3", f"run.dir={folder}"
    )
    return folder


def export(*arguments, status=0, **options):
    return Command("export", *arguments, **options).wait(status)


def network_of(model, size):
    return load_network(NetworkChoice(NetworkRunConfig(), model, size))


def test_a_sharded_run_loads_without_sslrun(run):
    out = Path("new folder/it's (1).safetensors")
    output = export(f"run.dir={run}", f"out={out}")
    assert Path(f"{out}.py").read_text() in output and "Verified" in output
    state = {name.removeprefix("model/backbone."): t for name, t in saved_state(run).items() if "l/backbone" in name}
    torch.testing.assert_close(load_file(out), state, rtol=0, atol=0)
    description = json.loads(Path(f"{out}.json").read_text())
    assert [description[key] for key in ("size", "mean", "crop_fraction", "step")] == [16, [0.1, 0.2, 0.3], 1, 2]
    assert len(os.listdir(out.parent)) == 3 and out.stat().st_mode == Path(f"{out}.py").stat().st_mode

    write_image(Path("cat.png"), 16, 23)
    code = description["code"] + "np.save('f', model(preprocess(Image.open('cat.png'))[None]).detach())"
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['sslrun'] = None\n{code}"], check=True)
    backbone, preprocess = sslrun.load(run)
    np.testing.assert_allclose(np.load("f.npy"), backbone(preprocess("cat.png")[None]).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "size", "kind", "out"),
    [
        (ResNetConfig("resnet18"), 32, "torchvision", "w.pt"),
        full(ResNetConfig("resnet18", stem="small_padded"), 32, "torchvision", "w.pt"),
        (ResNetConfig("resnet18"), 72, "timm", "w.safetensors"),
        (ViTConfig("vit_tiny", depth=1), 16, "timm", "w.safetensors"),
        (ViTConfig("vit_small", depth=2, width=128, registers=3, layer_scale=0.5), 16, "timm", "w.pth"),
        (LibraryConfig("timm", "test_efficientnet", drop_path=0.2), 32, "timm", "w.pt"),
        (LibraryConfig("timm", "test_vit", options={"depth": 1}), 32, "timm", "w.pt"),
        (LibraryConfig("torchvision", "mobilenet_v3_small"), 32, "torchvision", "w.safetensors"),
        (ConvNetConfig("convnet", 4), 16, "onnx", "w.onnx"),
        full(ViTConfig("vit_tiny", depth=1, registers=1), 16, "onnx", "w.onnx"),
        full(LibraryConfig("torchvision", "convnext_tiny"), 32, "torchvision", "w.pt"),
        full(LibraryConfig("torchvision", "resnext50_32x4d", stem="small"), 16, "torchvision", "w.pt"),
        full(LibraryConfig("timm", "test_efficientnet", drop_path=0.2), 32, "onnx", "w.onnx"),
        full(LibraryConfig("timm", "test_vit", options={"depth": 1}), 32, "onnx", "w.onnx"),
    ],
)
def test_the_code_gives_the_same_features_and_the_file_reads_back(model, size, kind, out):
    # In a fork, because onnxruntime starts threads, and later tests fork from this process.
    on_ranks(1, export_and_compare, model, size, kind, out, timeout_s=200)


def export_and_compare(model, size, kind, out):
    network = network_of(model, size)
    for weight in network.backbone.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    exporting.export(network, ExportConfig(os.path.abspath(out), kind))
    names, images = runpy.run_path(f"{out}.py"), torch.randn(5, 3, size, size)
    expected = network.backbone(images)
    if kind == "onnx":
        features = torch.from_numpy(names["session"].run(None, {"images": images.numpy()})[0])
    else:
        features = names["model"](images)
        assert type(names["model"]).__module__.startswith(kind)
        model.weights = out
        torch.testing.assert_close(network_of(model, None).backbone(images), expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(features, expected, atol=1e-5, rtol=1e-4)
    backbone, preprocess = sslrun.load(moved(out))
    torch.testing.assert_close(backbone(images), expected, atol=1e-5, rtol=1e-4)
    assert preprocess == network.preprocessing and backbone.feature_dim == expected.shape[1] and not backbone.training


def moved(out):
    """Move and rename an export, and put code into both its files that fails the test if it runs."""
    target = Path("elsewhere", f"renamed{Path(out).suffix}")
    target.parent.mkdir()
    os.rename(out, target)
    code = "raise SystemExit('the code was run')"
    Path(f"{target}.py").write_text(code)
    Path(f"{target}.json").write_text(json.dumps(json.loads(Path(f"{out}.json").read_text()) | {"code": code}))
    return target


@pytest.mark.parametrize(("size", "side"), [(32, 200), (96, 175)])
def test_the_preprocessing_is_a_centre_crop(size, side):
    network = network_of(ConvNetConfig("convnet", 1), size)
    exporting.export(network, ExportConfig("w.pt"))
    image = Image.fromarray(texture(200, 260))
    image.save("image.png")
    top, left = (200 - side) // 2, (260 - side) // 2
    transforms = torchvision.transforms.functional
    cropped = transforms.to_tensor(transforms.resized_crop(image, top, left, side, side, [size, size]))
    expected = transforms.normalize(cropped, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    for found in (
        network.preprocessing(image),
        network.preprocessing("image.png"),
        runpy.run_path("w.pt.py")["preprocess"](image),
    ):
        torch.testing.assert_close(found, expected, atol=1.01 / 255 / 0.224, rtol=0)


def test_a_wrong_export_replaces_nothing(run):
    def write_zeros():
        save = exporting.save_file
        exporting.save_file = lambda tensors, path: save({name: 0 * t for name, t in tensors.items()}, path)

    Path("w.safetensors").write_text("earlier")
    assert "features differ" in export(f"run.dir={run}", "out=w.safetensors", before=write_zeros, status=1)
    assert os.listdir() == ["w.safetensors"] and Path("w.safetensors").read_text() == "earlier"


def test_the_best_checkpoint_and_a_sweep(run):
    (best,) = (run / "checkpoints/best").iterdir()
    before = sorted(run.rglob("*"))
    assert (
        export(f"run.dir={run}", "run.checkpoint=best", "out=w.pt", "data.size=16,24", "-m").count(f"from {best}") == 2
    )
    assert len(os.listdir()) == 6 and sorted(run.rglob("*")) == before


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("out=w.pt", "No network is given"),
        ("run.dir=RUN", "Add out="),
        ("run.dir=RUN model=convnet out=w.pt", "both name a network"),
        ("run.dir=nowhere out=w.pt", "does not exist"),
        ("model.weights=w.pt out=x.pt", "No such file"),
        ("run.dir=RUN out=w.zip", "must end in .safetensors or .pt or .pth or .onnx"),
        ("run.dir=RUN out=w.pt format=onnx", "must end in .onnx for format=onnx"),
        ("run.dir=RUN out=w.pt format=tim", "Did you mean timm?"),
        ("run.dir=RUN out=w.pt formt=timm", "Did you mean format?"),
        ("run.dir=RUN out=w.pt format=timm", "Use format=torchvision or format=onnx"),
        ("run.dir=RUN out=w.pt run.checkpoint=last", "newest, best"),
        ("run.dir=RUN out=CHECKPOINT/w.pt", "inside a checkpoint"),
        ("run.dir=RUN out=RUN/config.yaml/w.pt", "Cannot write"),
    ],
)
def test_refused(run, arguments, expected):
    arguments = arguments.replace("RUN", str(run)).replace("CHECKPOINT", str(checkpoints(run)[-1]))
    assert expected in refused(*arguments.split(), command="export")
    assert not os.listdir()


def test_autocast_changes_no_pixel(run):
    preprocess, image = sslrun.load(run)[1], Image.fromarray(texture(23, 23) | 0xF0)
    with torch.autocast("cpu"):
        pixels = preprocess(image)
    assert torch.equal(pixels, preprocess(image))


def test_a_hook_on_a_loaded_vit_sees_every_token(images):
    train(*images, *SMALL, *small("simclr", vit=True), "train.steps=1", "run.dir=vit")
    (backbone, preprocess), seen = sslrun.load("vit"), []
    backbone.blocks[-1].register_forward_hook(lambda block, inputs, output: seen.extend([inputs[0], output]))
    backbone(preprocess(Image.fromarray(texture(16, 16)))[None])
    assert seen[0].shape == seen[1].shape and seen[0].shape[1] > 1


def test_the_python_api(run):
    state = torch.get_rng_state()
    backbone, preprocess = sslrun.load(checkpoints(run)[-1])
    assert not backbone.training and preprocess.std == [0.5, 0.6, 0.7] and torch.equal(state, torch.get_rng_state())
    with pytest.raises(UserError, match="does not exist"):
        sslrun.load("nowhere")
    code = "import sys, sslrun; sslrun.load; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], env=with_sslrun(), check=True)


@pytest.mark.parametrize("kind", ["16 bits", "float", "transparent"])
def test_the_exported_preprocessing_reads_deep_and_transparent_images_as_training_does(run, kind):
    pixels = texture(16, 16)
    array = {
        "16 bits": pixels[..., 0].astype("u2") * 257,
        "float": pixels[..., 0].astype("f4") / 255,
        "transparent": np.dstack([pixels, pixels[::-1, :, 0]]),
    }[kind]
    Image.fromarray(array).save("a.tif")
    export(f"run.dir={run}", "out=a.pt")
    theirs = runpy.run_path("a.pt.py")["preprocess"](Image.open("a.tif"))
    torch.testing.assert_close(theirs, sslrun.load(run)[1]("a.tif"))


def test_a_model_folder_keeps_its_file_and_a_tag_gives_its_preprocessing():
    timm = pytest.importorskip("timm")
    Path("hub").mkdir()
    save_file(timm.create_model("test_vit").state_dict(), "hub/model.safetensors")
    model = ["model=timm", "model.arch=test_vit.r160_in1k", "model.weights=hub"]
    assert "would replace model.weights" in export(*model, "out=hub/model.safetensors", status=2)
    assert "160 pixels, mean [0.5, 0.5, 0.5]" in export(*model, "out=a.pt")
