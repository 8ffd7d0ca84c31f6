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

from sslrun.runtime.hardware import cores
from tools.benchmarks.adapting_trials import Trial, link_images, score_of
from tools.benchmarks.report import best_device, print_machine, print_table

_METHODS = ("simclr", "byol", "vicreg", "dino", "dinov2")
_SEEDS = (0, 1, 2)
_PUBLISHED_SIZE = 224

Result = dict[str, float]


def trials_of(part: str, options: argparse.Namespace) -> list[Trial]:
    vit = options.vit
    if part == "default":
        return [Trial("eurosat", vit, 56), Trial("eurosat", options.resnet, 64)]
    if part == "methods":
        sized = itertools.product(options.sizes, ("eurosat", "cifar10"), _METHODS)
        return [Trial(images, vit, size, (f"loss={method}",)) for size, images, method in sized]
    if part == "modes":
        modes = ("adapt=lora", "adapt=full", "adapt=none train.batch_size=32")
        return [Trial("eurosat", vit, 56, tuple(mode.split())) for mode in modes]
    return [Trial("camvid", vit, 168, ("loss=simclr",))]


def _kept(path: Path, trial: Trial, images: Path) -> Result:
    """Return the trial's result from `path`, and run it first if that is missing."""
    if not path.exists():
        path.write_text(json.dumps(score_of(trial, images)))
    return json.loads(path.read_text())


def _options() -> argparse.Namespace:
    parts = ["default", "methods", "modes", "camvid"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds eurosat_rgb/, cifar10/ and camvid/.")
    parser.add_argument("overrides", nargs="*", help="Keys for every training, to try other settings.")
    parser.add_argument("--held-out", action="store_true", help="Score a slice of the training images, for choosing.")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="The groups of rows.")
    parser.add_argument("--steps", type=int, default=300, help="The length of each training.")
    parser.add_argument("--sizes", type=int, nargs="+", default=[56, 112], help="The pixels for each method.")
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
                keys = (*trial.overrides, f"train.steps={options.steps}", *options.overrides)
                seeds = _SEEDS if part == "default" else _SEEDS[:1]
                start = begin(trial._replace(overrides=()))
                ends = [begin(trial._replace(overrides=(*keys, f"seed={seed}"))) for seed in seeds]
                rows.append((trial, start, ends))
                if part == "default":
                    frozen = trial._replace(size=_PUBLISHED_SIZE)
                    rows.append((frozen, begin(frozen), []))
        print_table(
            ["network", "images", "pixels", "keys", "start", "end", "change", "minutes"],
            (_row(trial, start.result(), [end.result() for end in ends]) for trial, start, ends in rows),
        )


def _row(trial: Trial, start: Result, ends: list[Result]) -> list[object]:
    network = [Path(trial.weights).name, trial.images, trial.size]
    if not ends:
        return [*network, "frozen", f"{start['score']:.1f}", "", "", ""]
    scores = [end["score"] for end in ends]
    return [
        *network,
        " ".join(f"`{key}`" for key in trial.overrides) or "none",
        f"{start['score']:.1f}",
        ", ".join(f"{score:.1f}" for score in scores),
        f"{statistics.mean(scores) - start['score']:+.1f}",
        f"{max(end['minutes'] for end in ends):.0f}",
    ]
