"""Adapts published networks to real images, and prints the table of docs/adapting.md.

Finished trials in --out are kept, so the command can be stopped and started again.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path

from sslrun.data.config import SMALL_IMAGE_SIDE
from sslrun.runtime.hardware import cores
from tools.benchmarks.adapting_trials import Trial, link_images, score_of
from tools.benchmarks.report import best_device, print_machine, print_table

_METHODS = ("simclr", "byol", "vicreg", "dino", "dinov2")
_OTHER_METHODS = ("barlow_twins", "lejepa", "mae", "moco_v2", "moco_v3", "rotnet", "simsiam", "swav")
_SEEDS = (0, 1, 2)
_PUBLISHED_SIZE = 224

Result = dict[str, float]


def trials_of(part: str, options: argparse.Namespace) -> list[Trial]:
    """Return the trials of a part. Most are shorter than the default, so that two cores can run the table."""
    vit = options.vit
    if part == "default":
        return [Trial("eurosat", vit, 56, 100), Trial("eurosat", options.resnet, 64, 300)]
    if part == "camvid":
        return [Trial("camvid", vit, 168, 50)]
    if part == "long":
        return [
            Trial("camvid", vit, 168, 300),
            Trial("eurosat", vit, 56, 1560),
            Trial("eurosat", vit, 56, 300, ("data.fraction=0.06",)),
            Trial("eurosat", options.resnet, 64, 1560),
            Trial("cifar10", options.resnet, 64, 1560),
        ]
    if part == "others":
        choices = ["adapt=lora", "adapt=full", *(f"loss={method}" for method in _OTHER_METHODS)]
        return [Trial("eurosat", vit, 56, 100, (choice,)) for choice in choices]
    trials = []
    for size, images, method in itertools.product(options.sizes, ("eurosat", "cifar10"), _METHODS):
        overrides = () if method == "simclr" else (f"loss={method}",)
        trials.append(Trial(images, vit, size, 100 if size <= SMALL_IMAGE_SIDE else 60, overrides))
    return trials


def _kept(path: Path, trial: Trial, images: Path) -> Result:
    """Return the trial's result from `path`, and run it first if that is missing."""
    if not path.exists():
        path.write_text(json.dumps(score_of(trial, images)))
    return json.loads(path.read_text())


def _options() -> argparse.Namespace:
    parts = ["default", "long", "methods", "others", "camvid"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds eurosat_rgb/, cifar10/ and camvid/.")
    parser.add_argument("overrides", nargs="*", help="Keys for every training, to try other settings.")
    parser.add_argument("--held-out", action="store_true", help="Score a slice of the training images, for choosing.")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="The groups of rows.")
    parser.add_argument("--steps", type=int, help="The length of every training, in place of each row's own.")
    parser.add_argument("--sizes", type=int, nargs="+", default=[56, 70], help="The pixels for each method.")
    parser.add_argument("--vit", default="hf://facebook/dinov2-small", help="The ViT's weights.")
    parser.add_argument("--resnet", default="hf://timm/resnet18.a1_in1k", help="The convnet's weights.")
    parser.add_argument("--jobs", type=int, default=1, help="The number of trials at a time.")
    parser.add_argument("--out", type=Path, default=Path("runs/adapting"), help="The folder for the results.")
    return parser.parse_args()


def main() -> None:
    options = _options()
    out = options.out.absolute() / ("held-out" if options.held_out else "test")
    images = out / "images"
    if not images.exists():
        link_images(options.data, images, options.held_out)
    print_machine(device=best_device())
    os.environ["OMP_NUM_THREADS"] = str(max(1, cores() // options.jobs))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        started: dict[Trial, Future[Result]] = {}

        def begin(trial: Trial) -> Future[Result]:
            if trial not in started:
                started[trial] = pool.submit(_kept, out / f"{trial.name}.json", trial, images)
            return started[trial]

        rows = []
        for part in options.parts:
            for trial in trials_of(part, options):
                trial = trial._replace(steps=options.steps or trial.steps)
                keys = (*trial.overrides, *options.overrides)
                seeds = _SEEDS if part == "default" else _SEEDS[:1]
                start = begin(Trial(trial.images, trial.weights, trial.size))
                ends = [begin(trial._replace(overrides=(*keys, f"seed={seed}"))) for seed in seeds]
                rows.append((trial, start, ends))
                if part == "default":
                    frozen = Trial(trial.images, trial.weights, _PUBLISHED_SIZE)
                    rows.append((frozen, begin(frozen), []))
        print_table(
            ["network", "images", "pixels", "keys", "steps", "start", "end", "change", "minutes"],
            (_row(trial, start.result(), [end.result() for end in ends]) for trial, start, ends in rows),
        )


def _row(trial: Trial, start: Result, ends: list[Result]) -> list[object]:
    network = [Path(trial.weights).name, trial.images, trial.size]
    if not ends:
        return [*network, "frozen", 0, f"{start['score']:.1f}", "", "", ""]
    scores = [end["score"] for end in ends]
    return [
        *network,
        " ".join(f"`{key}`" for key in trial.overrides) or "none",
        trial.steps,
        f"{start['score']:.1f}",
        ", ".join(f"{score:.1f}" for score in scores),
        f"{statistics.mean(scores) - start['score']:+.1f}",
        f"{max(end['minutes'] for end in ends):.0f}",
    ]
