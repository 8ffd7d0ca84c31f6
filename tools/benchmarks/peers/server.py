"""Imports one peer, then answers each line of JSON on stdin from a fork. `Peer` is the other end."""

import importlib
import importlib.metadata
import json
import os
import subprocess
import sys
import traceback
from dataclasses import asdict
from typing import Any

from tools.benchmarks.peers.job import Job, Window

_MODULES = {"lightly": "lightly_loop", "stable-pretraining": "stable_loop"}
OFFLINE = {
    "LIGHTLY_DID_VERSION_CHECK": "True",
    "LIGHTLY_TRAIN_EVENTS_DISABLED": "1",
    "WANDB_MODE": "disabled",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class Peer:
    def __init__(self, name: str, python: str) -> None:
        command = [python, "-W", "ignore", "-m", "tools.benchmarks.peers.server", name]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | OFFLINE)
        self._name, self.versions = name, self._answer()["versions"]

    def speed(self, job: Job, window: Window) -> dict[str, float]:
        return self._ask("speed", job, window=asdict(window))

    def quality(self, job: Job, target: float, limit_s: float) -> dict[str, float]:
        return self._ask("quality", job, target=target, limit_s=limit_s)

    def _ask(self, function: str, job: Job, **arguments: Any) -> dict[str, float]:
        print(json.dumps([function, asdict(job), arguments]), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> dict[str, Any]:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            sys.exit("A peer failed. `make bench-setup` installs the peers, and --peers chooses among them.")
        return json.loads(line)


def serve(name: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    module = importlib.import_module(f"tools.benchmarks.peers.{_MODULES[name]}")
    versions = f"{name} {importlib.metadata.version(name)} on torch {importlib.metadata.version('torch')}"
    print(json.dumps({"versions": versions}), file=answers)
    for line in sys.stdin:
        function, job, arguments = json.loads(line)
        if "window" in arguments:
            arguments["window"] = Window(**arguments["window"])
        if (child := os.fork()) == 0:
            try:
                print(json.dumps(getattr(module, function)(Job(**job), **arguments)), file=answers)
            except Exception:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            return


if __name__ == "__main__":
    serve(sys.argv[1])
