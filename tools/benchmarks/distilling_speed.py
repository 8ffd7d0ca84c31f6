"""Distils DINOv2-S into the convnet with lightly-train and with sslrun, and prints the times and the kNN accuracies.

DATA holds cifar10/train and cifar10/test, with class folders. sslrun's time is that of the whole command, with its
imports and its cache. lightly-train's is that of its call, with the networks ready. Neither validates meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sslrun.runtime.hardware import fastest_precision
from tools.benchmarks.adapting_trials import link
from tools.benchmarks.peers.server import OFFLINE
from tools.benchmarks.report import PEERS_PYTHON, best_device, in_fork, print_machine, print_table
from tools.benchmarks.runs import run_sslrun

_TEACHER = "hf://facebook/dinov2-small"
_TEACHER_SIZE = 84
_SIZE = 32
_BATCH_SIZE = 128
"""It is lightly-train's default."""


def theirs(options: argparse.Namespace, folder: Path, precision: str) -> dict[str, Any]:
    teacher = folder / "teacher.safetensors"
    run_sslrun("export", f"model.weights={_TEACHER}", "format=timm", f"out={teacher}")
    job = {
        "teacher": str(teacher),
        "teacher_size": _TEACHER_SIZE,
        "student": str(folder / "student.safetensors"),
        "size": _SIZE,
        "images": str(folder / "train"),
        "out": str(folder / "lightly-train"),
        "epochs": options.epochs,
        "batch_size": _BATCH_SIZE,
        "device": options.device,
        "precision": precision,
    }
    command = [options.peers_python, "-m", "tools.benchmarks.peers.lightly_train_run", json.dumps(job)]
    ended = subprocess.run(command, capture_output=True, text=True, env=os.environ | OFFLINE)
    if ended.returncode:
        sys.exit(f"{ended.stderr}\nlightly-train failed. `make bench-setup` installs the peers.")
    result = json.loads(ended.stdout.splitlines()[-1])
    return result | {"knn": _knn(options, folder, "model=convnet", f"model.weights={job['student']}")}


def ours(options: argparse.Namespace, folder: Path, precision: str, cache_views: int) -> dict[str, Any]:
    run = f"run.dir={folder / f'run-{cache_views}'}"
    keys = [
        *("loss=distill", f"teacher.weights={_TEACHER}", f"teacher.size={_TEACHER_SIZE}"),
        *(f"teacher.cache_views={cache_views}", f"teacher.cache_dir={folder / f'cache-{cache_views}'}"),
        *("data=folder", f"data.path={folder / 'train'}", f"data.size={_SIZE}", "eval.every_steps=0"),
        *(f"train.epochs={options.epochs}", f"train.batch_size={_BATCH_SIZE}", f"train.precision={precision}"),
        *(f"distributed.device={options.device}", "distributed.nproc=1"),
    ]
    return {"seconds": run_sslrun("train", run, *keys), "knn": _knn(options, folder, run)}


def _knn(options: argparse.Namespace, folder: Path, *network: str) -> float:
    images = ["data=folder", f"data.path={folder / 'train'}", f"data.val_path={options.data / 'cifar10/test'}"]
    with tempfile.TemporaryDirectory() as scratch:
        run_sslrun("evaluate", *network, "eval=knn", *images, f"data.size={_SIZE}", f"out={scratch}/scores.json")
        return json.loads(Path(scratch, "scores.json").read_text())["top1"]


def _precision(device: str) -> str:
    return fastest_precision(torch.device(device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peers-python", default=PEERS_PYTHON, help="the interpreter that has lightly-train")
    parser.add_argument("--device", choices=("cpu", "cuda"), default=best_device())
    parser.add_argument("--images", type=int, default=128, help="the training images of each class")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--cache-views", type=int, nargs="+", default=[0, 1, 4])
    options = parser.parse_args()
    precision = in_fork(_precision, options.device)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for source in sorted(options.data.glob("cifar10/train/*")):
            link(sorted(source.iterdir())[: options.images], folder / "train" / source.name)
        images = options.epochs * (len(list(folder.glob("train/*/*"))) // _BATCH_SIZE * _BATCH_SIZE)
        peer = theirs(options, folder, precision)
        print_machine(f"lightly-train {peer['version']}", device=options.device)

        def results() -> Iterator[tuple[str, dict[str, Any]]]:
            yield "lightly-train", peer
            for views in options.cache_views:
                yield f"sslrun, `teacher.cache_views={views}`", ours(options, folder, precision, views)

        def row(name: str, result: dict[str, Any]) -> list[str]:
            seconds = result["seconds"]
            speed = [f"{seconds:.0f}", f"{images / seconds:,.0f}", f"{peer['seconds'] / seconds:.2f}"]
            return [name, *speed, f"{result['knn']:.1f}"]

        print_table(["", "Seconds", "Images/s", "Times as fast", "kNN"], (row(*named) for named in results()))
