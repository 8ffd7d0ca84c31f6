"""Kills `train`, `pack`, `export` and `embed` again and again, and repeats them.

What they leave in the end must equal what an unbroken command leaves, without any further file.
"""

import argparse
import collections
import gc
import hashlib
import importlib
import json
import random
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sslrun.checkpoint.manifest import checkpoint_folders
from sslrun.config.compose import compose, composing
from sslrun.engines.config import ENGINES
from sslrun.monitor.history import read_rows
from tools import interrupting
from tools.interrupting import Ending, Kill

TRAINING = [
    *("model.width=4", "loss.hidden_dim=16", "loss.output_dim=8", "data.size=16", "data.cache_mb=0"),
    *("train.batch_size=12", "train.log_every=1", "checkpoint.every_steps=3", "eval.every_steps=10"),
    *("data.workers=1", "distributed.nproc=2", "train.precision=fp32"),
]
NETWORK = ["model=resnet18", "data.size=16"]
PRELOADED = [
    *("torch._dynamo", "torchvision", "sslrun.engines.fsdp", "sslrun.launch.start", "sslrun.models.resnet"),
    *("sslrun.commands.train.rank", "sslrun.commands.embed.rank", "sslrun.commands.pack.write"),
    *("sslrun.weights.export", "sslrun.apps.train", "sslrun.apps.pack", "sslrun.apps.export", "sslrun.apps.embed"),
]
"""The commands are forks, which find these imported. That is most of what a start costs."""
VICTIMS = ("the command", "a child", "a grandchild", "every process")


class Trial:
    """One command, which writes below `out`. `result` reads what must not depend on kills."""

    def __init__(self, arguments: list[str], out: Path, result: Callable[[Path], dict], chance: random.Random) -> None:
        self._arguments = arguments
        self._out = out
        self._result = result
        self._chance = chance
        self._temporary = out.with_name("temporary")
        self._temporary.mkdir(exist_ok=True)
        out.mkdir()
        unbroken = self._run()
        self._require_success(unbroken)
        self._changes = unbroken.changes
        self._expected = self._take_result()

    def kill_and_repeat(self, kills: int, share: float) -> collections.Counter[str]:
        """Kill the command within this share of its changes to files. Whenever it gets through, check and restart."""
        counts: collections.Counter[str] = collections.Counter()
        done = 0
        while done < kills:
            ending = self._run(self._draw(share))
            if ending.kill:
                done += 1
                counts[ending.kill.number.name] += 1
                print(f"{self._arguments[0]} {done}: {ending.kill}; status {ending.status}", flush=True)
            if ending.kill and (done == kills or share == 1):
                ending = self._run()
            if not ending.kill:
                self._require_success(ending)
                self._compare()
                counts["compared"] += 1
        return counts

    def _draw(self, share: float) -> Kill:
        chance = self._chance
        change = chance.randint(1, round(share * self._changes))
        delay_s = chance.choice([0, chance.uniform(0.001, 0.1)])
        if chance.random() < 0.2:
            number = chance.choice([signal.SIGTERM, signal.SIGINT])
            return Kill(change, delay_s, number, chance.choice(["the command", "every process"]))
        return Kill(change, delay_s, signal.SIGKILL, chance.choice(VICTIMS))

    def _run(self, kill: Kill | None = None) -> Ending:
        ending = interrupting.run(self._arguments, self._temporary, kill, self._chance)
        if "Traceback" in ending.output:
            sys.exit(f"After {ending.kill}, {self._arguments[0]} showed a traceback:\n{ending.output}")
        return ending

    def _require_success(self, ending: Ending) -> None:
        # A pack that was killed after its last change is whole, and like any other is not overwritten.
        if ending.status and "it holds a finished pack" not in ending.output:
            sys.exit(f"{self._arguments[0]} ended with status {ending.status}:\n{ending.output}")

    def _take_result(self) -> dict[str, Any]:
        result = self._result(self._out)
        result |= {f"temporary/{path.name}": None for path in self._temporary.glob("sslrun*")}
        shutil.rmtree(self._out)
        self._out.mkdir()
        return result

    def _compare(self) -> None:
        found = self._take_result()
        names = found.keys() | self._expected.keys()
        different = sorted(name for name in names if found.get(name, "absent") != self._expected.get(name, "absent"))
        if different:
            sys.exit(f"The killed {self._arguments[0]} differs from the unbroken one in: {', '.join(different[:20])}")


def files(folder: Path) -> dict[str, Any]:
    """Return the checksum of each file below the folder, and None for each folder."""
    found: dict[str, Any] = {}
    for path in folder.rglob("*"):
        found[str(path.relative_to(folder))] = None
        if path.is_file():
            found[str(path.relative_to(folder))] = hashlib.sha256(path.read_bytes()).hexdigest()
    return found


def run_files(folder: Path) -> dict[str, Any]:
    """Do as `files` for a run, with its curves in place of the files that hold times."""
    found = {name: digest for name, digest in files(folder).items() if "tfevents" not in name}
    # A signal adds a save, so the checkpoints before the last may be of other steps.
    older = tuple(str(path.relative_to(folder)) for path in checkpoint_folders(folder / "checkpoints")[1:])
    found = {name: digest for name, digest in found.items() if not name.startswith(older)}
    found["the number of older checkpoints"] = len(older)
    found["train.log"] = None
    found["metrics.jsonl"] = sorted(
        (row["step"], key, value)
        for row in read_rows(folder / "metrics.jsonl")
        for key, value in row.items()
        if key != "step" and not key.startswith(("speed", "memory"))
    )
    for name in found:
        if name.endswith("manifest.json"):  # A step that is saved for a signal has not been judged yet.
            found[name] = json.loads((folder / name).read_bytes())["files"]
    return found


def write_images(folder: Path, count: int, seed: int) -> None:
    generator = np.random.default_rng(seed)
    for number in range(count):
        path = folder / f"class {number % 3}" / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (4, 4, 3), np.uint8)).resize((20, 20)).save(path)


def preload() -> None:
    for module in PRELOADED:
        importlib.import_module(module)
    with composing({}):  # Hydra loads its plug-ins and its grammar on first use.
        compose("train", ["seed=0"])
    gc.freeze()  # Or each fork's first collection would copy all of that.


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300, help="of train, shared among the engines")
    parser.add_argument("--other-kills", type=int, default=20, help="of each of pack, export and embed")
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--steps", type=int, default=30, help="of each run; a multiple of 3")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*", help="for train")
    args = parser.parse_args(arguments)
    preload()
    chance = random.Random(args.seed)
    engines = args.engines.split(",")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_images(scratch / "train", 60, seed=0)
        write_images(scratch / "val", 15, seed=1)
        data = ["data=folder", f"data.path={scratch / 'train'}", f"data.val_path={scratch / 'val'}"]
        summary = []
        for place, engine in enumerate(engines):
            kills = len(range(place, args.kills, len(engines)))
            if kills:
                command = ["train", *data, *TRAINING, f"train.steps={args.steps}", f"distributed={engine}"]
                command += [*args.overrides, f"run.dir={scratch / engine}"]
                # A run takes several kills on its way.
                counts = Trial(command, scratch / engine, run_files, chance).kill_and_repeat(kills, share=0.3)
                summary.append(f"train with {engine}: {dict(counts)}")
        others = {
            "pack": [*data, "data.workers=1", f"out={scratch / 'pack' / 'images'}"],
            "export": [*NETWORK, f"out={scratch / 'export' / 'backbone.safetensors'}"],
            "embed": [*NETWORK, *data, "data.workers=1", f"out={scratch / 'embed' / 'features.npz'}"],
        }
        for other, keys in others.items():
            if args.other_kills:
                counts = Trial([other, *keys], scratch / other, files, chance).kill_and_repeat(args.other_kills, 1)
                summary.append(f"{other}: {dict(counts)}")
    print(*summary, sep="\n")
    print(f"After {args.kills + len(others) * args.other_kills} kills, all results are identical, without litter.")


if __name__ == "__main__":
    main()
