"""Adapts published networks to real images, and prints the table of docs/adapting.md.

Finished trials in --out are kept, so the command can be stopped and started again.
"""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path

from sslrun.runtime.hardware import cores
from tools.benchmarks.adapting_trials import Trial, frozen_score, link_images, run_trial
from tools.benchmarks.report import best_device, print_machine, print_table

_METHODS = ("simclr", "byol", "vicreg", "dino", "dinov2")
_LABELLED = ("eurosat", "cifar10")
_SEEDS = (0, 1, 2)
_PUBLISHED_SIZE = 224

Result = dict[str, float]


def trials_of(part: str, vit: str, resnet: str) -> list[Trial]:
    if part == "default":
        sized = [(vit, 56), (vit, 112), (resnet, 64)]
        return [Trial(images, weights, size) for weights, size in sized for images in _LABELLED]
    if part == "methods":
        return [
            Trial(images, vit, size, (f"loss={method}",))
            for size in (56, 112)
            for images in _LABELLED
            for method in _METHODS[1:]
        ]
    if part == "modes":
        modes = ("adapt=lora", "adapt=full", "adapt=none train.batch_size=32")
        return [Trial(images, vit, 56, tuple(mode.split())) for images in _LABELLED for mode in modes]
    return [Trial("camvid", vit, 168)]


def _kept(path: Path, trial: Trial, images: Path) -> Result:
    """Return the trial's result from `path`, and run it first if that is missing. Without keys it trains nothing."""
    if not path.exists():
        start = time.monotonic()
        result = run_trial(trial, images) if trial.overrides else {"start": frozen_score(trial, images)}
        path.write_text(json.dumps(result | {"minutes": (time.monotonic() - start) / 60}))
    return json.loads(path.read_text())


def _options() -> argparse.Namespace:
    parts = ["default", "methods", "modes", "camvid"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds eurosat_rgb/, cifar10/ and camvid/.")
    parser.add_argument("overrides", nargs="*", help="Keys for every training, to try other settings.")
    parser.add_argument("--held-out", action="store_true", help="Score a slice of the training images, for choosing.")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="The groups of rows.")
    parser.add_argument("--steps", type=int, default=300, help="The length of each training.")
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
            for trial in trials_of(part, options.vit, options.resnet):
                keys = (*trial.overrides, f"train.steps={options.steps}", *options.overrides)
                seeds = _SEEDS if not trial.overrides else _SEEDS[:1]
                runs = [begin(trial._replace(overrides=(*keys, f"seed={seed}"))) for seed in seeds]
                frozen = begin(Trial(trial.images, trial.weights, _PUBLISHED_SIZE))
                rows.append((trial, runs, frozen))
        print_table(
            ["network", "images", "pixels", "keys", "start", "end", "change", "frozen at 224", "minutes"],
            (_row(trial, [run.result() for run in runs], frozen.result()) for trial, runs, frozen in rows),
        )


def _row(trial: Trial, runs: list[Result], frozen: Result) -> list[object]:
    changes = [run["end"] - run["start"] for run in runs]
    return [
        Path(trial.weights).name,
        trial.images,
        trial.size,
        " ".join(f"`{key}`" for key in trial.overrides),
        f"{runs[0]['start']:.1f}",
        ", ".join(f"{run['end']:.1f}" for run in runs),
        f"{sum(changes) / len(changes):+.1f}",
        f"{frozen['start']:.1f}",
        f"{runs[0]['minutes']:.1f}",
    ]
