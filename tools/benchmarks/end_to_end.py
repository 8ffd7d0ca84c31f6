"""Training speed of recipe=simclr_cifar10_cpu at full resolution, beside lightly with the same network and views."""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from sslrun.config.compose import compose_config
from sslrun.data.loader import Loader
from sslrun.data.sampler import StepSampler
from sslrun.data.splits import open_splits
from sslrun.hardware import fastest_precision, keep_freed_memory
from sslrun.precision import Precision
from sslrun.run.method import build_learner
from sslrun.schedules import Progress
from tools.benchmarks.report import alternate, in_new_process, print_machine, print_table, ratios, spread

RECIPE = ("recipe=simclr_cifar10_cpu", "views.stages=null", "train.batch_size=256")
SECONDS = 12
OURS, BARE = "sslrun train", "the bare step on a ready batch"
PEERS = {
    "lightly, fp32, 2 workers": (2, False, False),
    "lightly, fp32, no workers": (0, False, False),
    "lightly, fp32 and channels_last, 2 workers": (2, False, True),
    "lightly, bf16 and channels_last, 2 workers": (2, True, True),
    "lightly, bf16 and channels_last, no workers": (0, True, True),
}


def our_rate(folder: str) -> float:
    """Of the real command with its default monitoring, from the tenth step on."""
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "sslrun", "train", *RECIPE, f"data.path={folder}", f"run.dir={run}"]
        subprocess.run([*command, "train.stop_at=60"], check=True, stdout=subprocess.DEVNULL)
        rows = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
    rows = [row for row in rows if row["step"] > 10 and "speed/images_per_s" in row]
    return statistics.harmonic_mean(row["speed/images_per_s"] for row in rows)


def rate(contender: str, folder: str) -> float:
    if contender == OURS:
        return our_rate(folder)
    config = compose_config(*RECIPE, f"data.path={folder}")
    source = open_splits(config.data).train
    if contender in PEERS:
        from tools.benchmarks.lightly_peer import training_rate

        return training_rate(config, [source.name(index) for index in range(len(source))], *PEERS[contender], SECONDS)
    keep_freed_memory()
    precision = Precision.resolve(config.train.precision, torch.device("cpu"))
    learner, sampler = build_learner(config, precision), StepSampler(len(source), config.train.batch_size, seed=0)
    (batch,) = Loader(source, config.data, config.views, precision, workers=0).augmented(sampler, [0], replace=True)
    times: list[float] = []
    while len(times) < 3 or times[-1] - times[2] < SECONDS:
        learner.step(batch, Progress(len(times), 10**6, 10**3))
        times.append(time.perf_counter())
    return (len(times) - 3) * len(batch) / (times[-1] - times[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="CIFAR-10 images")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contender", help="print the rate of this one alone")
    args = parser.parse_args()
    if args.contender:
        print(rate(args.contender, args.folder))
        return
    print_machine("lightly")
    measure = functools.partial(in_new_process, "tools.benchmarks.end_to_end", args.folder, "--contender")
    # Emulated bf16 is several times slower than fp32, which says nothing about lightly.
    native = fastest_precision(torch.device("cpu")) == "bf16"
    peers = [name for name, (_, bf16, _) in PEERS.items() if native or not bf16]
    rates = alternate({name: functools.partial(measure, name) for name in (OURS, *peers, BARE)}, args.rounds)
    rows = [(name, spread(values), ratios(rates[OURS], values)) for name, values in rates.items()]
    print_table(["", "images/s", "sslrun's speed over it"], rows)


if __name__ == "__main__":
    main()
