"""The commands on deep and multi-band images."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
import yaml
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sslrun
from sslrun.checkpoint.manifest import read_manifest, write_manifest
from sslrun.data.config import DataConfig
from sslrun.data.images.pixel_format import FORMAT_KEYS
from sslrun.methods.registry import METHODS
from sslrun.models.build import build_backbone
from tests.support.bands import stored_config, tile, write_tiff, write_tile_splits, write_tiles
from tests.support.commands import SMALL, TINY, Command, checkpoints, difference, metrics, refused, saved_state, train
from tests.support.masks import write_scenes
from tests.support.methods import full, small
from tests.support.objects import config_of

WITHOUT_TEACHER = [name for name in METHODS if name not in ("probe", "distill")]
SCALING = (*FORMAT_KEYS, "mean", "std")
RUN = [*TINY, "train.steps=4", "train.precision=fp64", "data.rgb_bands=[3,2,1]"]


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    return write_tile_splits(tmp_path_factory.mktemp("tiles"))


@pytest.fixture(scope="module")
def run(tiles, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    train(*tiles, *RUN, f"run.dir={folder}")
    return folder


def scaling_in(config):
    return {key: config["data"][key] for key in SCALING}


def evaluated(*arguments, command="evaluate"):
    Command(command, *arguments, "out=scores.json").wait()
    return json.loads(Path("scores.json").read_text())


def embedded(*arguments):
    Command("embed", *arguments, "out=features.npz").wait()
    return np.load("features.npz")["features"]


def convnet(channels):
    return build_backbone(config_of(*TINY, f"model.in_channels={channels}").model, 16)


def brighten(folder):
    for path in Path(folder).rglob("*.tif"):
        write_tiff(path, 2 * tifffile.imread(path))


def test_a_few_levels_of_one_band_are_learnt_with_the_defaults():
    data = [*write_tile_splits("tiles", train=192, val=60), "data.size=16", "train.batch_size=32", "train.steps=30"]
    train(*data, "model.width=16", "run.dir=all")
    assert metrics("all", "val/knn_top1")[-1][1] > 90
    others = ",".join(str(band) for band in range(13) if band != 9)
    assert evaluated(*data[:4], "model=convnet", "model.width=16", f"data.channels=[{others}]")["top1"] < 60


def test_the_estimates_are_printed_stored_and_shown(run):
    config = stored_config(run)
    data = config["data"]
    assert (data["band_count"], config["model"]["in_channels"], config["model"]["rgb_channels"]) == (13, 13, [3, 2, 1])
    assert scaling_in(yaml.safe_load((run / "config.yaml").read_text())) == scaling_in(config)
    assert f"9 {data['low'][9]:g} {data['high'][9]:g}" in " ".join(next(run.glob("*.log")).read_text().split())
    assert EventAccumulator(str(run / "tensorboard")).Reload().Tags()["images"]


@pytest.mark.parametrize(
    "options",
    [
        "distributed=fsdp distributed.nproc=2 data.cache_mb=0",
        full("distributed=ddp distributed.nproc=3 data.workers=1"),
        full("distributed=sharded_ddp distributed.nproc=2"),
    ],
)
def test_engines_and_ranks_equal_one_process(tiles, run, options):
    train(*tiles, *RUN, "run.dir=other", *options.split())
    assert scaling_in(stored_config("other")) == scaling_in(stored_config(run))
    assert difference("other", run) < 1e-9


def test_a_run_continues_exactly_and_keeps_its_scaling(tiles, run):
    train(*tiles, *RUN, "run.dir=broken", "train.stop_at=2")
    assert "cannot change its number" in refused(*tiles, *RUN, "run.dir=broken", "data.channels=[3,2,1]")
    shutil.copytree("broken", "moved")
    train(*tiles, *RUN, "run.dir=broken")
    assert difference("broken", run) == 0
    brighter = write_tile_splits("brighter")
    brighten("brighter")
    train(*brighter, *RUN, "run.dir=moved", "run.accept_changes=true")
    assert scaling_in(stored_config("moved")) == scaling_in(stored_config(run))


def test_a_run_from_before_the_keys_keeps_its_eight_bits():
    deep = [*write_tile_splits("grey", bands=1), *TINY, "train.steps=4"]
    train(*deep, "data.channels=rgb", "run.dir=unbroken")
    train(*deep, "data.channels=rgb", "run.dir=old", "train.stop_at=2")
    for checkpoint in checkpoints("old"):
        manifest = read_manifest(checkpoint)
        manifest["config"]["data"] = {k: v for k, v in manifest["config"]["data"].items() if k not in FORMAT_KEYS}
        write_manifest(checkpoint, manifest)
    assert evaluated("run.dir=old")["config"]["data"]["channels"] == "rgb"
    assert "reduced to 8-bit RGB" in train(*deep, "run.dir=old")
    assert difference("old", "unbroken") == 0


@pytest.mark.parametrize("method", [name if name == "mae" else full(name) for name in WITHOUT_TEACHER])
def test_every_method_trains(tiles, method):
    train(*tiles, *SMALL, *small(method), "train.steps=2", "run.dir=run")
    assert np.isfinite([loss for _, loss in metrics("run", "train/loss")]).tolist() == [True, True]


def test_embed_scales_other_images_as_the_run_did(run):
    write_tiles("new", 3, seed=5)
    brighten("new")
    data = stored_config(run)["data"]
    values = np.stack([tifffile.imread(path) for path in sorted(Path("new").rglob("*.tif"))]).astype(float)
    scaled = ((values - data["low"]) / np.subtract(data["high"], data["low"])).clip(-2, 3)
    images = torch.from_numpy((scaled - data["mean"]) / data["std"]).permute(0, 3, 1, 2)
    network = convnet(channels=13).double().eval()
    state = saved_state(run)
    network.load_state_dict({name: state[f"model/backbone.{name}"] for name in network.state_dict()})
    np.testing.assert_allclose(embedded(f"run.dir={run}", "data.path=new"), network(images).detach(), atol=1e-4)


@pytest.mark.parametrize(
    "protocol",
    [
        full("knn"),
        "finetune train.steps=2 train.batch_size=12",
        full("linear eval.augment=true eval.epochs=1"),
        full("low_shot"),
        full("retrieval"),
        full("health"),
    ],
)
def test_every_protocol_keeps_the_runs_scaling(run, protocol):
    other = write_tile_splits("other", train=48)
    brighten("other")
    scores = evaluated(f"run.dir={run}", *other, *f"eval={protocol}".split())
    assert scaling_in(scores["config"]) == scaling_in(stored_config(run)) and not scores["skipped"]
    if "dir" in scores:
        assert scaling_in(stored_config(scores["dir"])) == scaling_in(stored_config(run))


def test_segmentation_sees_a_band_beyond_rgb():
    data = write_scenes("scenes")
    for path in Path("scenes").glob("*/images/*.png"):
        classes = np.array(Image.open(path.parents[1] / "masks" / path.name)) % 255
        values = np.full((*classes.shape, 5), 1000, np.uint16)
        values[..., 4] += classes
        write_tiff(path.with_suffix(".tif"), values)
        path.unlink()
    train(*data, *TINY, "data.size=32", "train.steps=1", "run.dir=run")
    scores = evaluated("run.dir=run", "eval=segmentation", "data.size=128")
    assert metrics("run", "val/miou") and scores["miou"] > 50 and Path(scores["picture"]).exists()


def test_compare_scores_a_run_its_start_and_rgb_weights(run):
    torch.save(convnet(channels=3).state_dict(), "rgb.pth")
    models = f"compare.models=[{run},{{name:convnet,width:4,size:16,weights:rgb.pth}}]"
    ours, published = evaluated(models, command="compare")["rows"]
    assert scaling_in(ours["config"]) == scaling_in(ours["start"]["config"]) == scaling_in(stored_config(run))
    assert published["config"]["model"]["rgb_channels"] == [3, 2, 1]
    assert published["config"]["data"]["mean"][3:0:-1] == DataConfig().mean


@pytest.mark.full
def test_a_run_starts_from_a_multi_band_run_with_its_scaling(run):
    other = write_tile_splits("other")
    brighten("other")
    command = [*other, f"model.weights={run}", "train.batch_size=12", "train.steps=2", "run.dir=next"]
    train(*command, "train.stop_at=1")
    assert "Continuing from step 1" in train(*command)
    assert scaling_in(stored_config("next")) == scaling_in(stored_config(run))


def test_rgb_weights_adapt_to_one_deep_band_and_continue(images):
    train(*images, *TINY, "train.steps=1", "data.mean=[0.2,0.5,0.8]", "run.dir=rgb")
    xrays = write_tile_splits("xrays", bands=1)
    command = [*xrays, "model.weights=rgb", "train.batch_size=12", "train.steps=2", "run.dir=run"]
    assert "normalised otherwise" not in train(*command, "train.stop_at=1")
    assert "Continuing from step 1" in train(*command)
    config = stored_config("run")
    assert (config["model"]["in_channels"], config["data"]["mean"]) == (1, [0.5])
    assert 900 < config["data"]["low"][0] < config["data"]["high"][0] < 1700


@pytest.mark.full
def test_an_rgb_run_takes_other_bands_only_when_told_which(images, tiles):
    train(*images, *TINY, "train.steps=1", "run.dir=rgb")
    assert "They have 13 bands" in refused("run.dir=rgb", *tiles, command="evaluate")
    scores = evaluated("run.dir=rgb", *tiles, "data.channels=rgb", "data.rgb_bands=[3,2,1]")
    assert scores["config"]["data"]["channels"] == [3, 2, 1]


def test_check_prints_the_bands_lists_a_stray_file_and_pictures_the_rgb_bands():
    for number in range(12):
        values = tile(np.random.default_rng(number))
        values[..., 3], values[..., 2], values[..., 1] = 5000, 0, 2500
        write_tiff(f"tiles/{number}.tif", values)
    write_tiff("tiles/stray.tif", values[..., :12])
    keys = ["data.rgb_bands=[3,2,1]", "data.low=0", "data.high=5000", "data.max_bad_fraction=0.2", "check.seconds=0.1"]
    output = Command("check", "data=folder", "data.path=tiles", *TINY, *keys, "out=views.png").wait()
    assert "13 of 13 bands" in output and "stray.tif': it has 12 bands, and the data set has 13 bands" in output
    assert Image.open("views.png").getpixel((20, 20)) == pytest.approx((255, 0, 128), abs=1)


@pytest.mark.full
def test_typed_values_stand_even_if_they_are_the_defaults():
    deep = [*write_tile_splits("deep", bands=3), *TINY, "train.steps=1", "eval.every_steps=0"]
    train(*deep, "data.mean=[0.485,0.456,0.406]", "data.std=0.5", "run.dir=run")
    data = stored_config("run")["data"]
    assert (data["channels"], data["mean"], data["std"]) == ("all", DataConfig().mean, [0.5] * 3)


@pytest.mark.full
def test_the_python_functions_take_a_dataset_of_tensors():
    random = np.random.default_rng(0)
    tiles = [(torch.from_numpy(tile(random, n % 3).astype(np.int16)).permute(2, 0, 1), n % 3) for n in range(12)]
    run = sslrun.train(*TINY, "train.steps=1", "run.dir=run", dataset=tiles)
    assert stored_config(run.dir)["data"]["band_count"] == 13
    features = sslrun.embed("run.dir=run", dataset=tiles)["features"]
    backbone, preprocess = sslrun.load("run")
    with torch.no_grad():
        np.testing.assert_allclose(
            features, backbone(torch.stack([preprocess(image) for image, _ in tiles])), atol=1e-4
        )


def test_a_network_for_13_bands_refuses_other_images(run, images):
    assert "it has 3 bands, and the data set has 13 bands" in refused(f"run.dir={run}", *images, command="evaluate")
    assert "takes 13 bands" in refused(f"run.dir={run}", "data.channels=[3,2,1]", command="embed")


def test_a_large_scene_is_refused_by_its_limit_or_read_in_regions():
    Path("scenes").mkdir()
    for number in range(4):  # The files are sparse, and take no room.
        np.lib.format.open_memmap(f"scenes/{number}.npy", "w+", np.uint16, (10_000, 10_000, 13))
    scenes = ["data=folder", "data.path=scenes", *TINY, "train.batch_size=4", "train.steps=1", "run.dir=run"]
    message = refused(*scenes)
    assert "limit of 134,217,728 values" in message and "data.region=" in message
    assert "Finished at step 1" in train(*scenes, "data.region=16")
