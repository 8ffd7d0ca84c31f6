"""Trains each method's CIFAR-10 recipe for a CPU, and prints the table of docs/methods.md.

Finished runs in --out are kept, so the command can be stopped and started again.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from sslrun.config.compose import compose_config
from sslrun.methods.registry import METHODS
from sslrun.runtime.hardware import cores
from tools.benchmarks.report import print_machine, print_table

_SCORER = "tools.benchmarks.feature_scores"
_WITHOUT_TEACHER = [name for name, method in METHODS.items() if not method.needs_teacher]


def measure(method: str, data: Path, out: Path, threads: int) -> dict[str, Any]:
    result, folder = out / f"{method}.json", out / method
    if not result.exists():
        recipe = [f"recipe={method}_cifar10_cpu", f"data.path={data / 'train'}", f"run.dir={folder}"]
        run = functools.partial(
            subprocess.run, check=True, stdout=subprocess.PIPE, env=os.environ | {"OMP_NUM_THREADS": str(threads)}
        )
        if folder.exists():
            sys.exit(f"{folder} is unfinished, so its time would be wrong. Delete it.")
        start = time.monotonic()
        run([sys.executable, "-m", "sslrun", "train", *recipe])
        minutes = (time.monotonic() - start) / 60
        scores = json.loads(run([sys.executable, "-m", _SCORER, str(folder), str(data), str(out)]).stdout)
        result.write_text(json.dumps({"minutes": minutes, "threads": threads, **scores}))
    return json.loads(result.read_text())


def row(method: str, result: dict[str, Any], folder: Path) -> list[object]:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    speed = statistics.harmonic_mean(line["speed/images_per_s"] for line in lines if "speed/images_per_s" in line)
    return [
        f"`{method}`",
        *(f"{result[state][score]:.1f}" for score in ("knn", "linear") for state in ("untrained", "trained")),
        compose_config(f"recipe={method}_cifar10_cpu", "data.path=.").train.epochs,
        result["threads"],
        f"{speed:,.0f}",
        f"{result['minutes']:.1f}",
        "fired" if any(line.get("health/alarm") for line in lines) else "quiet",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train/ and test/, with class folders")
    parser.add_argument("--out", type=Path, default=Path("runs/methods"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=_WITHOUT_TEACHER)
    parser.add_argument("--jobs", type=int, default=1, help="methods at a time")
    parser.add_argument("--threads", type=int, help="for each; by default they divide the cores")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    threads = options.threads or max(1, cores() // options.jobs)
    print_machine()
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda name: measure(name, options.data, options.out, threads), options.methods))
    scores = ["kNN untrained", "kNN", "linear untrained", "linear"]
    print_table(
        ["method", *scores, "epochs", "threads", "images/s", "minutes", "alarm"],
        [row(name, result, options.out / name) for name, result in zip(options.methods, results, strict=True)],
    )


if __name__ == "__main__":
    main()
