"""`val/miou` and the picture of the patch features, in real runs and real TensorBoard files."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.decomposition import PCA
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sslrun
from sslrun.diagnostics.comparisons import compare_miou
from sslrun.methods.base import Method
from sslrun.methods.registry import METHODS
from tests.support.commands import ROOT, SMALL, TINY, Command, metrics, refused, train
from tests.support.images import write_image
from tests.support.ruin import RUINOUS, judgements, write_ruinable_scenes
from tests.support.tensorboard import scalars

slow = pytest.mark.slow
TILE = 96
FRAME = 2


def pictures(folder):
    """Return the picture of each step, as tiles [rows, images, side, side, 3]."""
    events = EventAccumulator(str(Path(folder) / "tensorboard"), {"images": 0}).Reload()
    found = {}
    if "patches" in events.Tags()["images"]:
        for event in events.Images("patches"):
            pixels = np.array(Image.open(io.BytesIO(event.encoded_image_string)))
            pitch = TILE + 2 * FRAME
            tiles = pixels.reshape(len(pixels) // pitch, pitch, -1, pitch, 3).swapaxes(1, 2)
            found[event.step] = tiles[:, :, FRAME:-FRAME, FRAME:-FRAME].astype(int)
    return found


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return [*write_ruinable_scenes(tmp_path_factory.mktemp("scenes")), RUINOUS]


@pytest.fixture(scope="module")
def ruined(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ruined")
    return folder, train(*scenes, f"run.dir={folder}")


def test_a_run_whose_miou_fell_is_told_and_keeps_its_start(ruined):
    folder, output = ruined
    (_, start), _, (_, end) = metrics(folder, "val/miou")
    assert f"\nWorse than the starting weights at step 4: mIoU went from {start:.2f}% to {end:.2f}%" in output
    assert f"Best checkpoint, with mIoU {start:.2f}%, is the starting weights" in output
    assert scalars(folder, "curves/miou")[-1] == (4, pytest.approx(end))


@slow
def test_the_miou_is_that_of_the_verdicts_evaluate_command(ruined):
    folder, output = ruined
    assert "run.checkpoint=best eval=segmentation" in output
    Command("evaluate", f"run.dir={folder}", "eval=segmentation", "train.precision=fp64", "out=scores.json").wait()
    assert json.loads(Path("scores.json").read_text())["miou"] == pytest.approx(metrics(folder, "val/miou")[-1][1])


@pytest.mark.parametrize(
    "engine", [pytest.param("fsdp", marks=slow), pytest.param("sharded_ddp", marks=pytest.mark.full)]
)
def test_miou_verdict_and_pictures_are_the_same_on_other_ranks_and_after_a_resume(scenes, ruined, engine):
    train(*scenes, "run.dir=run", "train.stop_at=3", f"distributed={engine}", "distributed.nproc=3")
    train(*scenes, "run.dir=run")
    assert dict(metrics("run", "val/miou")) == pytest.approx(dict(metrics(ruined[0], "val/miou")), abs=1e-9)
    assert judgements("run") == judgements(ruined[0])
    expected = pictures(ruined[0])
    assert list(pictures("run")) == list(expected) == [0, 2, 4]
    assert all(np.abs(tiles - expected[step]).max() <= 1 for step, tiles in pictures("run").items())


def test_a_sure_change_of_miou_counts_from_one_point():
    start = np.random.default_rng(0).normal(50, 10, 30)
    outcomes = [compare_miou("val/miou", start, start + change, 0.05).outcome for change in (-1.1, -0.9, 0.9, 1.1)]
    assert outcomes == ["worse", "no_change", "no_change", "better"]


@pytest.mark.parametrize("command", ["train", "check"])
def test_a_missing_mask_is_refused_before_anything_is_written(scenes, command):
    write_image(Path("masks/other.png"))
    assert "000.png" in refused(*scenes, "data.val_masks=masks", "run.dir=run", command=command)
    assert not Path("run").exists()


@slow
def test_check_accepts_good_masks_and_the_best_metric_needs_them(scenes, images):
    Command("check", *scenes, "checkpoint.best=val/miou", "check.seconds=0.1", "out=null").wait()
    assert "needs data.masks and data.val_masks" in refused(*images, *TINY, "checkpoint.best=val/miou")


def test_the_picture_has_the_images_the_start_and_scikit_learns_components_of_the_saved_network():
    paths = [Path("flat", f"{index}.png") for index in range(8)]
    for seed, path in enumerate(paths):
        write_image(path, 16, 16, seed)
    network = ["model=vit_mini", "model.depth=1", "model.width=64", "model.patch_size=4"]
    common = [*SMALL, *network, "loss.hidden_dim=16", "train.batch_size=8", "train.steps=2", "eval.every_steps=2"]
    train("data=folder", "data.path=flat", *common, "run.dir=run")
    (_, at_start), (shown, start, now) = pictures("run").values()
    assert (start == at_start).all() and (start != now).any()
    assert np.abs(shown[:, ::6, ::6] - np.stack([Image.open(path) for path in paths])).max() <= 1

    backbone, preprocess = sslrun.load(run="run")
    with torch.no_grad():
        (maps,) = backbone.feature_maps(torch.stack([preprocess(path) for path in paths]))
    components = PCA(3, whiten=True).fit_transform(maps.permute(0, 2, 3, 1).flatten(0, 2).double()).clip(-2, 2)
    correlations = np.corrcoef(components.T, now[:, ::24, ::24].reshape(-1, 3).T)[:3, 3:]
    assert np.abs(correlations).max(axis=1).min() > 0.999


@slow
def test_a_users_backbone_without_feature_maps_gets_no_picture_and_no_warning(images, scenes):
    plugin = ROOT / "tests/compatibility/release_1/plugin"

    def findable():
        sys.path.append(str(plugin))

    common = [*SMALL, "loss.hidden_dim=16", "train.steps=1", "model=patchnet", "--config-dir", plugin / "configs"]
    assert "warning" not in train(*images, "run.dir=run", *common, before=findable) and pictures("run") == {}
    data = [key for key in scenes if key.startswith("data")]
    assert "PatchNet gives no patch features" in refused(*data, *common, before=findable)


@slow
def test_a_users_method_with_the_released_forward_still_trains(images, scenes):
    def replace_forward():
        METHODS["simclr"].forward = lambda self, batch, features_only=False: Method.forward(self, batch, features_only)

    train(*images, *TINY, "train.steps=1", "run.dir=run", before=replace_forward)
    assert pictures("run") == {} and "takes no maps_only" in refused(*scenes, before=replace_forward)
