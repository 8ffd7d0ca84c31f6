"""Monitoring keeps the promise of one result, and its figures are those of the saved network."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from sslrun.commands.train.method import build_method
from sslrun.evaluation.health import health
from tests.support.commands import TINY, checkpoints, difference, metrics, saved_state, train
from tests.support.images import write_image
from tests.support.objects import assert_same, config_of

OFF = [f"monitor.{part}=false" for part in ("health", "projector", "neighbours", "patches", "probe", "hyperparameters")]


def figures(folder):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return {(row["step"], k): v for row in rows for k, v in row.items() if not k.startswith(("speed", "memory"))}


@pytest.fixture(scope="module")
def common(images):
    return [*images, *TINY, "train.steps=4", "train.precision=fp64", "eval.every_steps=2", "monitor.alarm_every=2"]


@pytest.fixture(scope="module")
def whole(common, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    train(*common, f"run.dir={folder}")
    return folder


def test_the_training_is_bit_identical_without_it(common, whole):
    train(*common, *OFF, "monitor.alarm=none", "checkpoint.best=none", "run.dir=off")
    watched = saved_state(whole)
    assert_same(saved_state("off"), {name: watched[name] for name in watched if not name.startswith("probe/")})
    assert watched["probe/weight"].any()
    assert not [key for _, key in figures("off") if key.startswith(("health", "spectrum")) or "probe" in key]
    assert len(list(Path("off/tensorboard").iterdir())) == len(list(Path("off/checkpoints").iterdir())) == 1


def test_no_figure_depends_on_engine_or_ranks(common, whole):
    train(*common, "distributed=fsdp", "distributed.nproc=3", "run.dir=run")
    expected = figures(whole)
    assert {"val/probe_top1", "train/probe_top1", "health/rankme", "health/batch_embedding_tail"} <= {
        key for _, key in expected
    }
    assert figures("run") == pytest.approx(expected, abs=1e-7) and difference("run", whole) < 1e-9
    for name in ("sprite.png", "labels.tsv"):
        path = Path("tensorboard/projector/newest", name)
        assert ("run" / path).read_bytes() == (whole / path).read_bytes()


def test_a_resumed_run_has_the_same_figures_and_state(common, whole):
    train(*common, "train.stop_at=3", "run.dir=run")
    train(*common, "run.dir=run")
    assert figures("run") == figures(whole) and difference("run", whole) == 0
    ours, theirs = (json.loads((checkpoints(run)[-1] / "manifest.json").read_text()) for run in ("run", whole))
    assert ours["alarm"] == theirs["alarm"]
    assert Path("run/tensorboard/projector_config.pbtxt").read_text().count("tensor_name") == 2


def test_without_labels_or_validation_the_sample_shows_the_saved_network():
    paths = [Path("flat", name).absolute() for name in ("a\tb\nc.png", *(f"n{index:02d}.png" for index in range(15)))]
    for seed, path in enumerate(paths):
        write_image(path, 16, 16, seed)
    overrides = ["data=folder", "data.path=flat", *TINY, "train.steps=2", "train.precision=fp64"]
    output = train(*overrides, "run.dir=run")
    config = config_of(*overrides)
    method = build_method(config).double().eval()
    method.load_state_dict({k[6:]: v for k, v in saved_state("run").items() if k.startswith("model/")})
    pixels = np.stack([Image.open(path) for path in paths])
    inputs = torch.from_numpy((pixels / 255 - config.data.mean) / config.data.std).permute(0, 3, 1, 2)
    features = method.backbone(inputs).detach()

    for key, value in health(features).items():
        assert metrics("run", f"health/{key}")[-1] == (2, pytest.approx(value))
    projector = Path("run/tensorboard/projector/newest")
    assert np.loadtxt(projector / "features.tsv") == pytest.approx(features.numpy(), rel=1e-4)
    sprite = np.array(Image.open(projector / "sprite.png"))
    assert all((sprite[16 * (i // 4) :, 16 * (i % 4) :][:16, :16] == image).all() for i, image in enumerate(pixels))
    rows = [line.split("\t") for line in (projector / "labels.tsv").read_text().splitlines()]
    assert len(rows) == 17 and rows[1][1].endswith(r"a\tb\nc.png") and {len(row) for row in rows} == {2}
    (_, untrained), *_, (_, trained) = metrics("run", "health/rankme")
    assert f"RankMe: {untrained:.1f} untrained, {trained:.1f} at step 2." in output
    assert "probe" not in output.replace(str(Path.cwd()), "") and "eval=health" in output
