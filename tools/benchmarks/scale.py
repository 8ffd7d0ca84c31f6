"""Start-up time and memory of `sslrun train` on a folder with millions of paths. Needs Linux.

1,000 class folders are links to a few folders, so the paths are many while the files are few.
"""

import argparse
import contextlib
import json
import math
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from sslrun.data.index.cache import SETTLED_S
from sslrun.data.sources.folder import MOST_VISITS
from tools.benchmarks.report import print_machine, print_table

CLASSES = 1000
SETTINGS = ["data.size=16", "model.width=4", "loss.hidden_dim=16", "loss.output_dim=8", "data.workers=1"]
INDEXING = """
import resource, sys, time
from sslrun.data.config import DataConfig
from sslrun.data.splits import current_listing
start = time.process_time()
listing = current_listing(DataConfig("folder", sys.argv[1]))
print(time.process_time() - start, len(listing) / 2**20, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def write_folder(root: Path, paths: int) -> Path:
    folders = [root / f"files{number}" for number in range(math.ceil(CLASSES / MOST_VISITS))]
    for folder in folders:
        folder.mkdir()
    (root / "train").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)
    for number in random.Random(0).sample(range(20 * paths // CLASSES), paths // CLASSES):
        image = Image.fromarray(np.roll(pixels, number)).resize((64, 64), Image.Resampling.BICUBIC)
        name = f"n01440764_{number}.JPEG"
        image.save(folders[0] / name)
        for folder in folders[1:]:
            os.link(folders[0] / name, folder / name)
    for number in range(CLASSES):
        (root / "train" / f"n{1440764 + 997 * number:08}").symlink_to(folders[number % len(folders)])
    time.sleep(SETTLED_S)
    return root / "train"


def children(pid: int) -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(") ")[2].split()[1]) == pid:
                found.append(int(stat.parent.name))
    return found


def cpu_seconds(pid: int) -> float:
    """With its descendants'. On a busy machine this tells more than the clock."""
    ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children(pid)))


def own_mib(pid: int) -> float:
    """What a forked worker has written to, and so no longer shares."""
    return int(re.findall(r"Private_Dirty:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[0]) / 1024


def logged(run: Path) -> list[dict[str, float]]:
    lines = (run / "metrics.jsonl").read_text().split("\n")[:-1] if (run / "metrics.jsonl").exists() else []
    return [row for row in map(json.loads, lines) if "train/loss" in row]


def measure(paths: int, steps: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, run = write_folder(Path(scratch), paths), Path(scratch, "run")
        env = os.environ | {"XDG_CACHE_HOME": f"{scratch}/cache"}
        cold, warm = (
            list(map(float, subprocess.check_output([sys.executable, "-c", INDEXING, folder], env=env).split()))
            for _ in range(2)
        )
        arguments = ["data=folder", f"data.path={folder}", f"run.dir={run}", f"train.stop_at={steps}", *SETTINGS]
        start, first_step, worker = time.perf_counter(), "", {}
        command = [sys.executable, "-m", "sslrun", "train", *arguments]
        with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as training:
            while training.poll() is None:
                if rows := logged(run):
                    first_step = first_step or f"{time.perf_counter() - start:.1f} ({cpu_seconds(training.pid):.1f})"
                    with contextlib.suppress(OSError, IndexError):
                        worker[rows[-1]["step"]] = own_mib(children(children(training.pid)[0])[0])
                time.sleep(0.5 if first_step else 0.05)
        if training.returncode:
            raise SystemExit("The training failed.")
        rows, settled = logged(run), [mib for step, mib in worker.items() if steps / 5 <= step < steps]
    return {
        "building the index, CPU s": f"{cold[0]:.1f}",
        "peak while building it, MiB": f"{cold[2]:,.0f}",
        "the index on disk, MiB": f"{cold[1]:.1f}",
        "reading it from the cache, CPU s": f"{warm[0]:.2f}",
        "from the command to the first step, s (CPU s)": first_step,
        "the rank's peak, MiB": f"{rows[-1]['memory/peak_mib']:,.0f}",
        f"a worker's own MiB, from step {steps // 5} to {steps}": f"{settled[0]:.1f} to {settled[-1]:.1f}",
        "images/s": f"{statistics.median(row['speed/images_per_s'] for row in rows):,.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", type=int, nargs="+", default=[1_300_000, 13_000_000])
    parser.add_argument("--steps", type=int, default=200, help="of 256 images")
    args = parser.parse_args()
    print_machine()
    results = [measure(paths, args.steps) for paths in args.paths]
    rows = [(name, *(result[name] for result in results)) for name in results[0]]
    print_table(["paths", *(f"{paths:,}" for paths in args.paths)], rows)


if __name__ == "__main__":
    main()
