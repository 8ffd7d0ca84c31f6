"""What the default monitoring adds to a run of the demo, from its first line of log to its last."""

import argparse
import functools
import subprocess
import sys
import tempfile
import time

from tools.benchmarks.report import alternate, print_machine, print_table, ratios, spread

PARTS = ("health", "projector", "neighbours", "probe", "hyperparameters")
OFF = [*(f"monitor.{part}=false" for part in PARTS), "monitor.alarm=none", "checkpoint.best=none"]


def seconds(overrides: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "sslrun", "train", *overrides, f"run.dir={folder}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            moments = [time.perf_counter() for _ in process.stdout or ()]
    if process.returncode:
        sys.exit("The run failed.")
    return moments[-1] - moments[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("overrides", nargs="*", default=["train.epochs=1", "eval.bank_size=1000"])
    args = parser.parse_args()
    print_machine()
    settings = {"on": args.overrides, "off": [*args.overrides, *OFF]}
    times = alternate({name: functools.partial(seconds, keys) for name, keys in settings.items()}, args.rounds)
    row = [spread(times["on"], 1), spread(times["off"], 1), ratios(times["on"], times["off"])]
    print_table(["monitored, s", "unmonitored, s", "ratio"], [row])


if __name__ == "__main__":
    main()
