"""Runs one adaptation on real images, and scores the network before and after it."""

import json
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import sslrun

_CIFAR_IMAGES_OF_A_CLASS = 500
_MASKED_SIDE = 168
_ONLY_THE_SCORE = (
    "eval.every_steps=1000000",
    "checkpoint.best=none",
    "monitor.probe=false",
    "monitor.projector=false",
    "monitor.neighbours=false",
    "train.log_every=100",
)


@dataclass(frozen=True)
class Trial:
    images: str
    """One of eurosat, cifar10 and camvid."""
    weights: str
    size: int
    overrides: tuple[str, ...] = ()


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
    images = folder / trial.images
    network = [f"model.weights={trial.weights}"]
    with tempfile.TemporaryDirectory() as run_dir:
        keys = [*network, f"data.size={trial.size}", f"run.dir={run_dir}", "data=folder", *_ONLY_THE_SCORE]
        if trial.images == "camvid":
            run = sslrun.train(*keys, f"data.path={images / 'train/images'}", *trial.overrides)
            return run.metrics | {"start": _miou(network, images), "end": _miou([f"run.dir={run_dir}"], images)}
        run = sslrun.train(*keys, f"data.path={images / 'train'}", f"data.val_path={images / 'val'}", *trial.overrides)
        rows = map(json.loads, (run.dir / "metrics.jsonl").read_text().splitlines())
        scores = [row["val/knn_top1"] for row in rows if "val/knn_top1" in row]
        return run.metrics | {"start": scores[0], "end": scores[-1]}


def _miou(network: list[str], images: Path) -> float:
    keys = [f"data.path={images / 'train/images'}", f"data.masks={images / 'train/masks'}"]
    keys += [f"data.val_path={images / 'val/images'}", f"data.val_masks={images / 'val/masks'}"]
    with tempfile.TemporaryDirectory() as scratch:
        keys += [f"data.size={_MASKED_SIDE}", "data.workers=0", f"out={scratch}/scores.json"]
        return sslrun.evaluate(*network, "eval=segmentation", *keys)["miou"]
