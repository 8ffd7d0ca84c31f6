"""Holds this version to every release: what users wrote against one still works, and what it stored still opens.

`tools/store_release.py` made each release_N folder. Never regenerate one. release_1 is commit 8d8d4c4,
release_2 is bdf988f, release_3 is 5339dda, and release_4 is 3fa6274.
"""

import contextlib
import functools
import inspect
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import sslrun
import sslrun.extend
from sslrun.apps.cli import main
from tests.support.commands import Command, metrics, saved_state, status_of, train
from tests.support.ranks import on_ranks
from tests.support.tensorboard import scalars

RELEASES = sorted(Path(__file__).parent.glob("release_*"))
STOPPED_RUNS = [(release, name) for release in RELEASES for name in json.loads((release / "stopped.json").read_text())]
for_every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def unpack(release):
    """Copy the release's files into the test's folder, and return its record of the stopped runs."""
    shutil.copytree(release, ".", dirs_exist_ok=True)
    return json.loads(Path("stopped.json").read_text())


def find_the_plugin():
    sys.path.append(str(Path("plugin").absolute()))


def assert_ends_as(folder, unbroken):
    for key in ("train/loss", "val/loss"):
        assert [value for _, value in metrics(folder, key)] == pytest.approx(unbroken[key], abs=1e-9, rel=0)
    sums = {name: float(tensor.abs().sum()) for name, tensor in saved_state(folder).items()}
    assert sums == pytest.approx(unbroken["sums"], abs=1e-7, rel=0)


@pytest.mark.parametrize(("release", "name"), STOPPED_RUNS, ids=lambda value: getattr(value, "name", value))
def test_a_stopped_run_continues_under_the_same_command_as_the_release_would(release, name):
    unbroken, folder = unpack(release)[name], f"stopped/{name}"
    output = train(f"run.dir={folder}", *unbroken["arguments"], before=find_the_plugin)
    assert "Continuing from step 3" in output and status_of(folder)["state"] == "finished"
    assert_ends_as(folder, unbroken)
    assert [step for step, _ in scalars(folder, "train/loss")] == [1, 2, 3, 4, 5, 6]


@for_every_release
def test_a_stopped_run_continues_from_its_stored_config(release):
    unbroken = unpack(release)["dino"]
    moved = ["data.path=images/train", "data.val_path=images/val"]
    train(*moved, "--config-path", "stopped/dino", "--config-name", "config")
    assert_ends_as("stopped/dino", unbroken)


@for_every_release
def test_the_example_plugin_trains_from_the_start_as_it_did(release):
    unbroken = unpack(release)["with_plugin"]
    train("run.dir=new", *unbroken["arguments"], before=find_the_plugin)
    assert_ends_as("new", unbroken)


@for_every_release
@pytest.mark.parametrize(
    "arguments",
    [
        "run.dir=finished data=folder data.path=images/train",
        "run.dir=finished data=packed data.path=pack",
        "model=convnet model.width=4 model.weights=exports/backbone.safetensors data=folder data.path=images/train",
        "model=convnet model.width=4 model.weights=exports/backbone.pt data=folder data.path=images/train",
        "model.weights=exports/backbone.pt data=folder data.path=images/train",
    ],
)
def test_runs_packs_and_exports_give_the_releases_features(release, arguments):
    unpack(release)
    Command("embed", *arguments.split(), "out=now.npz").wait()
    now, then = np.load("now.npz"), np.load("features.npz")
    assert set(now) >= set(then)
    np.testing.assert_allclose(now["features"], then["features"], atol=1e-5)
    assert now["labels"].tolist() == then["labels"].tolist() and now["classes"].tolist() == then["classes"].tolist()


@for_every_release
def test_a_finished_run_loads_evaluates_and_exports(release):
    unpack(release)
    backbone, preprocess = sslrun.load(run="finished", checkpoint="newest")
    with torch.no_grad():
        features = backbone(preprocess("images/train/ant/00.png")[None])
    np.testing.assert_allclose(features[0], np.load("features.npz")["features"][0], atol=1e-5)
    images = ["data=folder", "data.path=images/train", "data.val_path=images/val"]
    Command("evaluate", "run.dir=finished", "run.checkpoint=best", *images, "out=scores.json").wait()
    scores = json.loads(Path("scores.json").read_text())
    assert scores["top1"] == pytest.approx(dict(metrics("finished", "val/knn_top1"))[scores["step"]])
    Command("export", "run.dir=finished", "out=now.safetensors").wait()
    assert Path("now.safetensors").read_bytes() == Path("exports/backbone.safetensors").read_bytes()


def features_of_the_first_image(export):
    backbone, preprocess = sslrun.load(export)
    return backbone(preprocess("images/train/ant/00.png")[None])[0].detach()


@for_every_release
@pytest.mark.parametrize("suffix", ["safetensors", "pt", "onnx"])
def test_an_export_loads_in_python(release, suffix):
    unpack(release)
    # In a fork, because onnxruntime starts threads, and later tests fork from this process.
    (features,) = on_ranks(1, features_of_the_first_image, f"exports/backbone.{suffix}")
    np.testing.assert_allclose(features, np.load("features.npz")["features"][0], atol=1e-5)


def dotted(node, prefix=""):
    for key, value in node.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def lost_keys(released):
    lost = {}
    for command, keys in released.items():
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
            assert main([*command.split(), "--cfg", "job"]) == 0, command
        lost[command] = sorted(set(keys) - set(dotted(yaml.safe_load(output.getvalue()))))
    return {command: keys for command, keys in lost.items() if keys}


@pytest.mark.parametrize("with_options", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_command_option_and_key_is_still_there(with_options):
    """Composing is slow, so each command is composed once, for the keys of all releases."""
    released = {}
    for release in RELEASES:
        for command, keys in json.loads((release / "keys.json").read_text()).items():
            released[command] = released.get(command, []) + keys
    chosen = {command: keys for command, keys in released.items() if ("=" in command) == with_options}
    assert len(chosen) >= 7
    assert on_ranks(1, lost_keys, chosen) == [{}]


@for_every_release
def test_every_name_for_extending_is_still_there_with_its_arguments(release):
    for name, parameters in json.loads((release / "extend.json").read_text()).items():
        thing = functools.reduce(getattr, name.split("."), sslrun.extend)
        assert name.partition(".")[0] in sslrun.extend.__all__
        if parameters is not None:
            now = list(inspect.signature(thing).parameters.values())
            assert [parameter.name for parameter in now[: len(parameters)]] == parameters, name
            assert all(added.default is not added.empty for added in now[len(parameters) :]), name
