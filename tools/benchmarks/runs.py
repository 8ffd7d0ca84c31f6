"""Runs `sslrun train` for a benchmark, and reads its speed."""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

Rows = list[dict[str, float]]


def run_sslrun(*arguments: str) -> float:
    """Run a command, and return its seconds."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "sslrun", *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def train(overrides: Sequence[str], watch: Callable[[Rows, int], bool] = lambda rows, pid: False) -> Rows:
    """The rows of metrics.jsonl. After each line of log, `watch` gets them and the process id, and may stop it."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "sslrun", "train", *overrides, f"run.dir={folder}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            for _ in process.stdout or ():
                if watch(rows := _rows(folder), process.pid):
                    process.terminate()
                    process.communicate()
                    return rows
        if process.returncode:
            sys.exit("The run failed.")
        return _rows(folder)


def _rows(folder: str) -> Rows:
    path = Path(folder, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def clock(rows: Rows, batch_size: int) -> dict[int, float]:
    """The seconds of training up to each logged step: all but validation and saving."""
    rates = {int(row["step"]): row["speed/images_per_s"] for row in rows if "speed/images_per_s" in row}
    spans = ((step - before) * batch_size / rates[step] for before, step in itertools.pairwise([0, *rates]))
    return dict(zip(rates, itertools.accumulate(spans), strict=True))
