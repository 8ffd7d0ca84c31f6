"""Exports of networks for deep and multi-band images carry their channels and their pixel format."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch

import sslrun
from sslrun.config.compose import compose_config
from sslrun.data.images.pixel_format import PixelFormat
from sslrun.errors import RunError, UserError
from sslrun.models.config import ConvNetConfig, LibraryConfig, ResNetConfig, ViTConfig
from sslrun.weights.band_code import preprocess_function, verify_preprocess
from sslrun.weights.config import ExportConfig, NetworkChoice, NetworkRunConfig
from sslrun.weights.export import export
from sslrun.weights.network import load_network
from sslrun.weights.preprocessing import Preprocessing
from tests.support.bands import tile, write_tile_splits
from tests.support.commands import TINY, Command, refused, train
from tests.support.methods import full
from tests.support.ranks import on_ranks

FIVE_OF_SEVEN = PixelFormat(
    7, (6, 0, 2, 3, 4), (1500, 1100, 700, 400, 800), (3300, 1500, 1300, 1400, 1600), rgb_bands=(3, 2, 0)
)
BGR = PixelFormat(3, (0, 1, 2), (1100, 800, 700), (1500, 1400, 1300), rgb_bands=(2, 1, 0))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Return a folder with images of 13 bands, a run on them and its export, and the overrides for the images."""
    root = tmp_path_factory.mktemp("bands")
    images = write_tile_splits(root, side=23)
    train(*images, *TINY, "train.steps=2", "data.rgb_bands=[3,2,1]", f"run.dir={root / 'run'}")
    Command("export", f"run.dir={root / 'run'}", f"out={root / 'w.safetensors'}").wait()
    return root, images


def test_an_exported_13_band_model_with_its_preprocess_equals_embed(trained):
    root, _ = trained
    embedded = sslrun.embed(f"run.dir={root / 'run'}", "data=folder", f"data.path={root / 'val'}")
    paths = [root / "val" / path for path in embedded["paths"]]
    expected = torch.from_numpy(embedded["features"])
    assert len(paths) == 15 and expected.std(dim=0).max() > 1e-3
    arrays = [tifffile.imread(path) for path in paths]

    code = runpy.run_path(f"{root / 'w.safetensors'}.py")
    found = code["model"](torch.stack([code["preprocess"](values) for values in arrays]))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)

    backbone, preprocess = sslrun.load(root / "w.safetensors")
    tensors = [torch.from_numpy(values.astype(np.float32)).permute(2, 0, 1) for values in arrays]
    for inputs in (paths, [path.read_bytes() for path in paths], arrays, tensors):
        torch.testing.assert_close(backbone(torch.stack([*map(preprocess, inputs)])), expected, rtol=0, atol=1e-5)
    with pytest.raises(UserError, match=r"shape \[16, 16, 5\], and it has 5 bands, .* has 13 bands"):
        preprocess(tile(np.random.default_rng(0), bands=5))
    with pytest.raises(ValueError, match=r"not \[height, width, 13\]"):
        code["preprocess"](arrays[0].transpose(2, 0, 1))


@pytest.mark.parametrize("source", ["run", "w.safetensors"])
def test_a_training_takes_over_the_bands_of_its_weights(trained, source):
    root, images = trained
    stored = json.loads((root / "w.safetensors.json").read_text())
    start = [*images, f"model.weights={root / source}"]
    config = compose_config(*start)
    assert PixelFormat.of(config.data).keys() == stored["pixel_format"] and config.model.in_channels == 13
    assert (config.data.mean, config.data.std) == (stored["mean"], stored["std"])
    rescaled = compose_config(*start, "data.scaling=image").data
    assert rescaled.rgb_bands == [3, 2, 1] and rescaled.low is None and rescaled.mean != stored["mean"]
    assert compose_config(*start, "data.channels=[0,1]").data.low is None


def test_weights_for_other_bands_than_the_images_have_are_refused(trained, images):
    root, bands = trained
    start = [*TINY[:4], f"model.weights={root / 'w.safetensors'}"]
    assert "gets 2 channels, and the first layer of" in refused(*bands, *start, "data.channels=[0,1]")
    assert "13 bands" in refused(*images, *start)


def test_only_an_export_with_a_pixel_format_has_the_second_layout(trained):
    assert json.loads((trained[0] / "w.safetensors.json").read_text())["sslrun_export"] == 2
    export(load_network(NetworkChoice(NetworkRunConfig(), ConvNetConfig("convnet", 4), 16)), ExportConfig("rgb.pt"))
    content = json.loads(Path("rgb.pt.json").read_text())
    assert content["sslrun_export"] == 1 and "pixel_format" not in content
    assert content["model"] == {"name": "convnet", "weights": None, "width": 4}


@pytest.mark.parametrize(
    "damage",
    [{"low": None}, {"high": [1.0]}, {"channels": [13]}, {"channels": "rgb"}, {"region": "x"}, {"rgb_bands": [0]}],
)
def test_a_damaged_pixel_format_is_refused(trained, damage):
    Path("w.safetensors").symlink_to(trained[0] / "w.safetensors")
    content = json.loads((trained[0] / "w.safetensors.json").read_text())
    content["pixel_format"] |= damage
    Path("w.safetensors.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"w.safetensors.json' is damaged"):
        sslrun.load("w.safetensors")


@pytest.mark.parametrize(
    ("model", "kind", "out", "pixel_format"),
    [
        (ConvNetConfig("convnet", 4), "torchvision", "w.pt", BGR),
        (ViTConfig("vit_tiny", depth=1), "timm", "w.safetensors", FIVE_OF_SEVEN),
        (LibraryConfig("torchvision", "mobilenet_v3_small"), "torchvision", "w.pt", FIVE_OF_SEVEN),
        full(ConvNetConfig("convnet", 4), "onnx", "w.onnx", FIVE_OF_SEVEN),
        full(ResNetConfig("resnet18"), "torchvision", "w.pt", FIVE_OF_SEVEN),
        full(ResNetConfig("resnet18", stem="standard"), "torchvision", "w.pt", FIVE_OF_SEVEN),
        full(ResNetConfig("resnet18", stem="standard"), "timm", "w.pt", FIVE_OF_SEVEN),
        full(ResNetConfig("resnet18", stem="standard"), "transformers", "w", FIVE_OF_SEVEN),
        full(ViTConfig("vit_tiny", depth=1), "transformers", "w", BGR),
        full(ViTConfig("vit_tiny", depth=1, registers=1), "transformers", "w", FIVE_OF_SEVEN),
        full(ViTConfig("vit_tiny", depth=1, rope_base=100.0), "transformers", "w", FIVE_OF_SEVEN),
        full(ViTConfig("vit_tiny", depth=1, rope_base=100.0), "timm", "w.pt", FIVE_OF_SEVEN),
        full(LibraryConfig("timm", "test_vit", options={"depth": 1}), "transformers", "w", FIVE_OF_SEVEN),
        full(LibraryConfig("timm", "convnext_atto"), "transformers", "w", FIVE_OF_SEVEN),
        full(LibraryConfig("timm", "test_efficientnet"), "transformers", "w", FIVE_OF_SEVEN),
        full(LibraryConfig("timm", "mobilenetv3_small_100"), "onnx", "w.onnx", FIVE_OF_SEVEN),
        full(LibraryConfig("torchvision", "mobilenet_v3_small"), "onnx", "w.onnx", FIVE_OF_SEVEN),
    ],
)
def test_every_format_reads_back_with_its_channels(model, kind, out, pixel_format):
    # In a fork, because onnxruntime starts threads, and later tests fork from this process.
    on_ranks(1, export_and_read_back, model, kind, out, pixel_format, timeout_s=300)


def export_and_read_back(model, kind, out, pixel_format):
    mean = [0.1 * channel for channel in range(pixel_format.channel_count)]
    choice = NetworkChoice(NetworkRunConfig(), model, 32, mean, [0.3], pixel_format=pixel_format)
    with pytest.raises(UserError, match=r"data.std has 1 values, and the network takes . channels"):
        load_network(choice)
    choice.std *= pixel_format.channel_count
    network = load_network(choice)
    if kind == "transformers":
        export(load_network(NetworkChoice(NetworkRunConfig(), model, 32)), ExportConfig(out, kind))
    export(network, ExportConfig(out, kind))
    assert not Path(out, "preprocessor_config.json").exists()
    backbone, preprocess = sslrun.load(out)
    assert preprocess == network.preprocessing and backbone.in_channels == pixel_format.channel_count
    images = preprocess(tile(np.random.default_rng(0), bands=pixel_format.band_count))[None]
    expected = network.backbone(images).detach()
    torch.testing.assert_close(backbone(images), expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


def exported_preprocess(preprocessing):
    names = {"np": np}
    exec(preprocess_function(preprocessing, as_tensor=False), names)
    return names["preprocess"]


@pytest.mark.parametrize("seed", range(24))
def test_the_exported_preprocess_gives_sslruns_pixels(seed):
    random = np.random.default_rng(seed)
    bands = int(random.choice([1, 3, 6]))
    channels = tuple(random.permutation(bands)[: random.integers(1, bands + 1)].tolist())
    keys = {"low": (90.0,) * len(channels), "high": (160.0,) * len(channels)} if seed % 2 else {"scaling": "image"}
    pixel_format = PixelFormat(
        bands, channels, nodata=[None, 7][seed // 2 % 2], region=[None, 40, 90][seed % 3], **keys
    )
    mean, std = random.uniform(0.2, 1, (2, len(channels))).tolist()
    preprocessing = Preprocessing(int(random.choice([16, 70])), mean, std, pixel_format)
    dtype = random.choice(["uint16", "int16", "float32"])
    values = random.uniform(80, 200, (*random.integers(2, 150, 2), bands)).astype(dtype)
    for fault in (7, 30_000, *([np.nan, -3e38] if dtype == "float32" else [])):
        values[random.random(values.shape) < 0.001 + 0.05 * (fault == 7)] = fault
    np.testing.assert_allclose(exported_preprocess(preprocessing)(values), preprocessing(values), atol=2e-4)


def test_a_preprocess_that_is_off_is_noticed():
    preprocessing = Preprocessing(16, [0.5] * 3, [0.2] * 3, BGR)
    preprocess = exported_preprocess(preprocessing)
    verify_preprocess(preprocess, preprocessing)
    with pytest.raises(RunError, match="preprocess is off by"):
        verify_preprocess(lambda values: preprocess(values + 1), preprocessing)
