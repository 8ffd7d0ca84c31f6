"""Runs one adaptation on real images, and scores the network before and after it."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import sslrun

_CIFAR_IMAGES_OF_A_CLASS = 500
_ONLY_THE_SCORE = (
    "eval.every_steps=1000000",
    "checkpoint.best=none",
    "monitor.probe=false",
    "monitor.projector=false",
    "monitor.neighbours=false",
    "train.log_every=100",
    "eval.mask_images=1000",
    "eval.patch_bank_size=100000",
    "data.workers=0",
)


class Trial(NamedTuple):
    images: str
    """One of eurosat, cifar10 and camvid."""
    weights: str
    size: int
    overrides: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """Return a file name that no other trial has."""
        return quote(",".join([self.images, Path(self.weights).name, str(self.size), *self.overrides]), safe=",=")


def link_images(data: Path, folder: Path, held_out: bool) -> None:
    """Make folder/NAME/{train,val} for each data set. With `held_out`, both come from the training images."""
    for source in sorted(data.glob("eurosat_rgb/train/*")):
        train = sorted(source.iterdir())
        val = sorted((data / "eurosat_rgb/val" / source.name).iterdir())
        if held_out:
            val = train[::5]
            train = sorted(set(train) - set(val))
        _link(train, folder / "eurosat/train" / source.name)
        _link(val, folder / "eurosat/val" / source.name)
    for source in sorted(data.glob("cifar10/train/*")):
        train = sorted(source.iterdir())
        val = sorted((data / "cifar10/test" / source.name).iterdir())
        if held_out:
            val = train[_CIFAR_IMAGES_OF_A_CLASS:]
        _link(train[:_CIFAR_IMAGES_OF_A_CLASS], folder / "cifar10/train" / source.name)
        _link(val[:_CIFAR_IMAGES_OF_A_CLASS], folder / "cifar10/val" / source.name)
    for kind in ("images", "masks"):
        train = sorted(data.glob(f"camvid/train/{kind}/*"))
        val = sorted(data.glob(f"camvid/val/{kind}/*"))
        if held_out:
            # Neighbouring frames look alike, so the slice is the end of one drive.
            val = train[-67:]
            train = train[:-67]
        _link(train, folder / "camvid/train" / kind)
        _link(val, folder / "camvid/val" / kind)


def _link(files: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True)
    for path in files:
        (folder / path.name).symlink_to(path.resolve())


def run_trial(trial: Trial, folder: Path) -> dict[str, float]:
    """Return the run's last metrics, with its score as `start` and `end`: mIoU on CamVid, and else kNN accuracy."""
    with tempfile.TemporaryDirectory() as run_dir:
        keys = [*_images_and_size(trial, folder), f"model.weights={trial.weights}", f"run.dir={run_dir}"]
        run = sslrun.train(*keys, *_ONLY_THE_SCORE, *trial.overrides)
        metric = "val/miou" if trial.images == "camvid" else "val/knn_top1"
        rows = map(json.loads, (run.dir / "metrics.jsonl").read_text().splitlines())
        scores = [row[metric] for row in rows if metric in row]
        return run.metrics | {"start": scores[0], "end": scores[-1]}


def frozen_score(trial: Trial, folder: Path) -> float:
    """Return the score of the trial's weights as they are."""
    protocol, key = ("segmentation", "miou") if trial.images == "camvid" else ("knn", "top1")
    with tempfile.TemporaryDirectory() as scratch:
        keys = [*_images_and_size(trial, folder), f"model.weights={trial.weights}", f"out={scratch}/scores.json"]
        return sslrun.evaluate(*keys, f"eval={protocol}")[key]


def _images_and_size(trial: Trial, folder: Path) -> list[str]:
    paths = {"path": "train", "val_path": "val"}
    if trial.images == "camvid":
        paths = {"path": "train/images", "val_path": "val/images", "masks": "train/masks", "val_masks": "val/masks"}
    keys = [f"data.{key}={folder / trial.images / path}" for key, path in paths.items()]
    return ["data=folder", *keys, f"data.size={trial.size}"]
