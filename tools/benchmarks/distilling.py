"""Distils DINOv2-S into small networks, and prints the tables of docs/distilling.md.

DATA holds cifar10, eurosat_rgb and camvid. Finished runs and the teacher's cache are kept in --out, so the command can
be stopped and started again. Only `eurosat` compares times, and needs the machine to itself.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sslrun.monitor.history import last_values
from tools.benchmarks.adapting_trials import link
from tools.benchmarks.report import print_machine, print_table
from tools.benchmarks.runs import run_sslrun

_DISTILL = ("loss=distill", "teacher.weights=hf://facebook/dinov2-small", "teacher.cache_views=1")
_SMALL_IMAGES = ("data.size=32", "teacher.size=84", "train.epochs=15")
_STREETS = ("data.size=96", "train.epochs=60", "train.batch_size=32", "monitor.health=false")
_LIGHTLY_TRAIN = ("loss.global_loss=similarities", "loss.patch_loss=similarities", "loss.patch_grid=teacher")
_HELD_OUT_FRAMES = 70


def _images(train: Path, val: Path) -> list[str]:
    if not (train / "masks").exists():
        return ["data=folder", f"data.path={train}", f"data.val_path={val}"]
    masks = [f"data.masks={train / 'masks'}", f"data.val_masks={val / 'masks'}"]
    return [*_images(train / "images", val / "images"), *masks]


def _cifar_part(data: Path, folder: Path, start: int, stop: int) -> Path:
    """Return a folder with these training images of each class."""
    if not folder.exists():
        for source in sorted(data.glob("cifar10/train/*")):
            link(sorted(source.iterdir())[start:stop], folder / source.name)
    return folder


def _camvid_part(data: Path, folder: Path, frames: slice) -> Path:
    if not folder.exists():
        for kind in ("images", "masks"):
            link(sorted(data.glob(f"camvid/train/{kind}/*"))[frames], folder / kind)
    return folder


def _scores(out: Path, name: str, metric: str, *keys: str) -> list[str]:
    """Train, and return the run's own score at its start and its end, and the teacher's."""
    run = out / name
    run_sslrun(
        "train", *_DISTILL, f"teacher.cache_dir={out / 'cache'}", "eval.every_steps=1000000", f"run.dir={run}", *keys
    )
    start = json.loads((run / "metrics.jsonl").read_text().partition("\n")[0])
    end = last_values(run / "metrics.jsonl")
    return [f"{score:.1f}" for score in (start[f"val/{metric}"], end[f"val/{metric}"], end[f"teacher/{metric}"])]


def cifar10(data: Path, out: Path) -> Iterator[list[str]]:
    for name, train in (("10,000", _cifar_part(data, out / "first", 0, 1000)), ("50,000", data / "cifar10/train")):
        keys = [*_images(train, data / "cifar10/test"), *_SMALL_IMAGES]
        yield [f"CIFAR-10, {name} images", *_scores(out, f"cifar10-{name[:2]}", "knn_top1", *keys)]


def camvid(data: Path, out: Path) -> Iterator[list[str]]:
    for weight in (0, 1):
        keys = [*_images(data / "camvid/train", data / "camvid/val"), *_STREETS, f"loss.patch_weight={weight}"]
        yield [f"CamVid, `loss.patch_weight={weight}`", *_scores(out, f"camvid-{weight}", "miou", *keys)]


def held_out(data: Path, out: Path) -> Iterator[list[str]]:
    """Compare the formulas on images that no other row is scored on."""
    cifar = _images(_cifar_part(data, out / "second", 1000, 2000), _cifar_part(data, out / "third", 2000, 2300))
    # Neighbouring frames look alike, so the held-out ones are the end of one drive.
    early = _camvid_part(data, out / "early", slice(-_HELD_OUT_FRAMES))
    late = _camvid_part(data, out / "late", slice(-_HELD_OUT_FRAMES, None))
    streets = [*_images(early, late), *_STREETS, "eval.mask_images=100"]
    for name, keys in {"default": (), "global": ("loss.patch_weight=0",), "lightly-train": _LIGHTLY_TRAIN}.items():
        yield [f"CIFAR-10, {name}", *_scores(out, f"second-{name}", "knn_top1", *cifar, *_SMALL_IMAGES, *keys)]
        yield [f"CamVid, {name}", *_scores(out, f"early-{name}", "miou", *streets, *keys)]


def eurosat(data: Path) -> Iterator[list[str]]:
    """Give SimCLR at least the time that distilling has taken, its cache included."""
    images = _images(data / "eurosat_rgb/train", data / "eurosat_rgb/val")
    with tempfile.TemporaryDirectory() as scratch:

        def train(name: str, *keys: str) -> float:
            return run_sslrun(
                "train", *images, "data.size=32", "eval.every_steps=0", f"run.dir={scratch}/{name}", *keys
            )

        def row(name: str, epochs: int, seconds: float) -> list[str]:
            run_sslrun("evaluate", f"run.dir={scratch}/{name}", "eval=knn", f"out={scratch}/{name}.json")
            knn = json.loads(Path(scratch, f"{name}.json").read_text())["top1"]
            return [f"`loss={name}`", str(epochs), f"{seconds:.0f}", f"{knn:.1f}"]

        allowed = train("distill", *_DISTILL, *_SMALL_IMAGES, f"teacher.cache_dir={scratch}/cache")
        yield row("distill", 15, allowed)
        train("trial", "train.epochs=2")
        epoch_s = len(list(data.glob("eurosat_rgb/train/*/*"))) / _speed(Path(scratch, "trial"))
        epochs = math.ceil(allowed / epoch_s)
        yield row("simclr", epochs, train("simclr", f"train.epochs={epochs}"))


def _speed(run: Path) -> float:
    return last_values(run / "metrics.jsonl")["speed/images_per_s"]


def main() -> None:
    scored = {"cifar10": cifar10, "camvid": camvid, "held_out": held_out}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/distilling"))
    parser.add_argument("--parts", nargs="+", choices=[*scored, "eurosat"], default=[*scored, "eurosat"])
    options = parser.parse_args()
    print_machine()
    for part in options.parts:
        if part == "eurosat":
            print_table(["EuroSAT", "Epochs", "Seconds", "kNN"], eurosat(options.data))
        else:
            print_table(["", "Untrained", "Student", "Teacher"], scored[part](options.data, options.out))
