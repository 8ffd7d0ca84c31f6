"""Runs one adaptation on real images, and scores the network that it ends with."""

import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import sslrun

_CIFAR_TRAIN_OF_A_CLASS = 500
_CIFAR_VAL_OF_A_CLASS = 200
_SHARE_IN_THE_BANK = 0.5
_ONLY_TRAINING = ("eval.every_steps=0", "monitor.probe=false", "train.log_every=50", "data.workers=0")


class Trial(NamedTuple):
    images: str
    """One of eurosat, cifar10 and camvid."""
    weights: str
    size: int
    steps: int = 0
    overrides: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """Return a file name that no other trial has."""
        return quote(
            ",".join([self.images, Path(self.weights).name, str(self.size), str(self.steps), *self.overrides]),
            safe=",=",
        )


def link_images(data: Path, folder: Path, held_out: bool) -> None:
    """Make folder/NAME/{train,val} for each data set. With `held_out`, both come from the training images."""
    for source in sorted(data.glob("eurosat_rgb/train/*")):
        train = sorted(source.iterdir())
        val = sorted((data / "eurosat_rgb/val" / source.name).iterdir())
        if held_out:
            val = train[::5]
            train = sorted(set(train) - set(val))
        link(train, folder / "eurosat/train" / source.name)
        link(val, folder / "eurosat/val" / source.name)
    for source in sorted(data.glob("cifar10/train/*")):
        train = sorted(source.iterdir())
        val = sorted((data / "cifar10/test" / source.name).iterdir())
        if held_out:
            val = train[_CIFAR_TRAIN_OF_A_CLASS:]
        link(train[:_CIFAR_TRAIN_OF_A_CLASS], folder / "cifar10/train" / source.name)
        link(val[:_CIFAR_VAL_OF_A_CLASS], folder / "cifar10/val" / source.name)
    for kind in ("images", "masks"):
        train = sorted(data.glob(f"camvid/train/{kind}/*"))
        val = sorted(data.glob(f"camvid/val/{kind}/*"))
        if held_out:
            # Neighbouring frames look alike, so the slice is the end of one drive.
            val = train[-67:]
            train = train[:-67]
        link(train, folder / "camvid/train" / kind)
        link(val, folder / "camvid/val" / kind)


def link(files: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True)
    for path in files:
        (folder / path.name).symlink_to(path.resolve())


def score_of(trial: Trial, folder: Path) -> dict[str, float]:
    """Return the score of the run's last checkpoint, and the minutes of its training. Without steps there is no run."""
    weights = f"model.weights={trial.weights}"
    if not trial.steps:
        return {"score": _score(trial, folder, weights)}
    with tempfile.TemporaryDirectory() as run_dir:
        start = time.monotonic()
        train_path, *_ = _paths(trial, folder)
        keys = ["data=folder", train_path, f"data.size={trial.size}", f"train.steps={trial.steps}", *_ONLY_TRAINING]
        sslrun.train(weights, f"run.dir={run_dir}", *keys, *trial.overrides)
        minutes = (time.monotonic() - start) / 60
        return {"score": _score(trial, folder, f"run.dir={run_dir}"), "minutes": minutes}


def _score(trial: Trial, folder: Path, network: str) -> float:
    """Return the mIoU on CamVid, and else the kNN accuracy."""
    protocol, score = ["eval=knn", f"data.fraction={_SHARE_IN_THE_BANK}"], "top1"
    if trial.images == "camvid":
        protocol, score = ["eval=segmentation"], "miou"
    with tempfile.TemporaryDirectory() as scratch:
        keys = [*_paths(trial, folder), f"data.size={trial.size}", "data.workers=0", f"out={scratch}/scores.json"]
        return sslrun.evaluate(network, *protocol, "data=folder", *keys)[score]


def _paths(trial: Trial, folder: Path) -> list[str]:
    paths = {"path": "train", "val_path": "val"}
    if trial.images == "camvid":
        paths = {"path": "train/images", "val_path": "val/images", "masks": "train/masks", "val_masks": "val/masks"}
    return [f"data.{key}={folder / trial.images / path}" for key, path in paths.items()]
