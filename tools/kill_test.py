"""Kills a run with SIGKILL again and again, and compares its end with that of an unbroken run."""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from sslrun.checkpoint.manifest import newest_manifest
from sslrun.run_folder import RunFolder

SETTING = ["model.width=8", "train.batch_size=24", "train.log_every=1", "checkpoint.every_steps=3", "data.workers=1"]
VALIDATION = ["eval.every_steps=20", "eval.bank_size=256"]
MOMENTS = ("training", "saving", "training", "starting")
STEPS_A_KILL = 10
"""More than a run gets through before each kill, so that it cannot finish early."""


def start(folder: Path, overrides: list[str]) -> subprocess.Popen:
    command = [sys.executable, "-m", "sslrun", "train", *SETTING, *VALIDATION, *overrides, f"run.dir={folder}"]
    return subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
    )


def wait_until(condition: Callable[[], object], process: subprocess.Popen) -> None:
    while not condition():
        if process.poll() is not None:
            sys.exit(f"The run ended with status {process.returncode} before its kill:\n{process.communicate()[1]}")
        time.sleep(0.0005)


def kill_once(folder: RunFolder, overrides: list[str], moment: str, chance: random.Random) -> str:
    """Returns what happened."""
    saved = (newest_manifest(folder.checkpoints) or {"step": 0})["step"]
    target = saved + chance.randint(1, 5)
    logged = folder.log.stat().st_size if folder.log.exists() else 0

    def has_logged(text: bytes) -> bool:
        return folder.log.exists() and text in folder.log.read_bytes()[logged:]

    process = start(folder.path, overrides)
    if moment == "starting":
        wait_until(lambda: has_logged(b" steps of "), process)
        time.sleep(chance.uniform(0, 0.03))
    else:
        wait_until(lambda: has_logged(f"step {target}/".encode()), process)
        if moment == "saving":
            wait_until(lambda: any(folder.checkpoints.glob(".partial-*")), process)
        time.sleep(chance.uniform(0, 0.002 if moment == "saving" else 0.05))
    ranks = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    victims = {"the launcher": process.pid, "a rank": int(chance.choice(ranks)), "every process": -process.pid}
    victim = chance.choice(list(victims))
    with contextlib.suppress(ProcessLookupError):
        os.kill(victims[victim], signal.SIGKILL)
    process.communicate()  # The pipe closes once every rank and worker is gone.
    cut = ", in the middle of a save" if any(folder.checkpoints.glob(".*step-*")) else ""
    return f"killed {victim} while {moment}, at step {folder.status().get('step', 0)}{cut}"


def ending(folder: RunFolder, overrides: list[str]) -> tuple[object, object]:
    """Runs to the end. Returns the checksums of the last checkpoint's tensors, and the curves."""
    process = start(folder.path, overrides)
    errors = process.communicate()[1]
    manifest = newest_manifest(folder.checkpoints)
    if process.returncode or manifest is None or folder.status()["state"] != "finished":
        sys.exit(f"The run did not finish:\n{errors}")
    rows = map(json.loads, folder.metrics.read_text().splitlines())
    return manifest["files"], [{k: v for k, v in row.items() if not k.startswith(("speed", "memory"))} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*", default=["distributed.nproc=3"])
    args = parser.parse_args()
    chance = random.Random(args.seed)
    overrides = [f"train.steps={STEPS_A_KILL * args.kills + 10}", *args.overrides]
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = RunFolder(Path(scratch) / "whole"), RunFolder(Path(scratch) / "broken")
        for kill in range(args.kills):
            print(f"{kill + 1}: {kill_once(broken, overrides, MOMENTS[kill % len(MOMENTS)], chance)}", flush=True)
        if ending(broken, overrides) != ending(whole, overrides):
            sys.exit("The killed run differs from the unbroken one.")
    print(f"After {args.kills} kills, the weights, the optimizer and the curves are identical.")


if __name__ == "__main__":
    main()
