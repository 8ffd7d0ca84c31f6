"""Trains the demo on free cores, and beside one busy process on each core."""

import argparse
import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from tools.benchmarks.report import alternate, print_machine, print_table, ratios, spread
from tools.benchmarks.runs import Rows, clock, train

_BATCH = 128
_WARM_UP_S = 3
_MEASURED_S = 6


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    """Keep one process spinning on each core."""
    with contextlib.ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
            os.sched_setaffinity(process.pid, {core})
        yield


def images_per_s(*overrides: str) -> float:
    def after_warm_up(rows: Rows) -> list[tuple[int, float]]:
        return [(step, seconds) for step, seconds in clock(rows, _BATCH).items() if seconds >= _WARM_UP_S]

    def is_enough(rows: Rows, _pid: int) -> bool:
        points = after_warm_up(rows)
        return bool(points) and points[-1][1] - points[0][1] >= _MEASURED_S

    settings = [f"train.batch_size={_BATCH}", "train.log_every=2", "eval.every_steps=0", *overrides]
    (first, start), *_, (last, end) = after_warm_up(train(settings, is_enough))
    return (last - first) * _BATCH / (end - start)


def beside_others(*overrides: str) -> float:
    with busy_cores():
        return images_per_s(*overrides)


def beside_others_on_one_thread() -> float:
    os.environ["OMP_NUM_THREADS"] = "1"
    try:
        return beside_others()
    finally:
        del os.environ["OMP_NUM_THREADS"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.pop("OMP_NUM_THREADS", None)
    print_machine()
    contenders = {
        "free": images_per_s,
        "busy": beside_others,
        "busy, all threads": lambda: beside_others("train.deterministic=true"),
        "busy, one thread": beside_others_on_one_thread,
    }
    rates = alternate(contenders, options.rounds)
    rows = [[name, spread(rate), ratios(rate, rates["free"])] for name, rate in rates.items()]
    print_table(["cores", "images/s", "share of the free rate"], rows)


if __name__ == "__main__":
    main()
