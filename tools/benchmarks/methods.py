"""Trains each method's CIFAR-10 recipe for a CPU, and prints the table of docs/methods.md.

Finished runs in --out are kept, so the command can be stopped and started again.
"""

import argparse
import json
import os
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
_SIMCLR_ON_A_VIT = [
    "loss=simclr",
    "data=folder",
    "data.size=32",
    "model=vit_mini",
    "model.patch_size=8",
    "train.batch_size=128",
    "train.epochs=2",
    "loss.temperature=0.2",
    "views.solarize_p=[0.0]",
]
_CONTROLS = {
    "simclr_vit": _SIMCLR_ON_A_VIT,
    "simclr_narrow_vit": [*_SIMCLR_ON_A_VIT, "model.width=64", "model.depth=3"],
}
"""These rows are SimCLR on the ViTs of the methods that need one."""
_ROWS = [*(name for name, method in METHODS.items() if not method.needs_teacher), *_CONTROLS]


def settings(method: str) -> list[str]:
    return _CONTROLS.get(method, [f"recipe={method}_cifar10_cpu"])


def cpu_seconds_of(command: list[str], environment: dict[str, str]) -> float:
    """Run the command, and return the user and system time of all its processes."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return usage.ru_utime + usage.ru_stime


def measure(method: str, data: Path, out: Path, threads: int) -> dict[str, Any]:
    result, folder = out / f"{method}.json", out / method
    if not result.exists():
        if folder.exists():
            sys.exit(f"{folder} is unfinished, so its time would be wrong. Delete it.")
        keys = [*settings(method), f"data.path={data / 'train'}", f"run.dir={folder}"]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        start = time.monotonic()
        cpu_seconds = cpu_seconds_of([sys.executable, "-m", "sslrun", "train", *keys], environment)
        times = {"minutes": (time.monotonic() - start) / 60, "cpu_minutes": cpu_seconds / 60}
        scorer = [sys.executable, "-m", _SCORER, str(folder), str(data), str(out)]
        scores = json.loads(subprocess.run(scorer, check=True, stdout=subprocess.PIPE, env=environment).stdout)
        result.write_text(json.dumps({**times, "threads": threads, **scores}))
    return json.loads(result.read_text())


def row(method: str, result: dict[str, Any], folder: Path) -> list[object]:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [
        f"`{method}`",
        *(f"{result[state][score]:.1f}" for score in ("knn", "linear") for state in ("untrained", "trained")),
        compose_config(*settings(method), "data.path=.").train.epochs,
        result["threads"],
        f"{result['minutes']:.1f}",
        f"{result['cpu_minutes']:.1f}",
        "fired" if any(line.get("health/alarm") for line in lines) else "quiet",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train/ and test/, with class folders")
    parser.add_argument("--out", type=Path, default=Path("runs/methods"))
    parser.add_argument("--methods", nargs="+", choices=_ROWS, default=_ROWS)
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
        ["method", *scores, "epochs", "threads", "minutes", "CPU minutes", "alarm"],
        [row(name, result, options.out / name) for name, result in zip(options.methods, results, strict=True)],
    )


if __name__ == "__main__":
    main()
