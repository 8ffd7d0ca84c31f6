"""A real TensorBoard server on a run folder."""

import contextlib
import json
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.commands import free_port
from tests.support.ranks import wait_for


def scalars(folder, tag):
    events = EventAccumulator(str(Path(folder) / "tensorboard")).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


@contextlib.contextmanager
def served(folder):
    """Yields a function that fetches JSON from the server, or None while it has nothing."""
    port = free_port()
    command = ["--logdir", str(Path(folder) / "tensorboard"), "--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen([sys.executable, "-m", "tensorboard.main", *command], stderr=subprocess.DEVNULL)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(path, **query):
        with contextlib.suppress(OSError):
            return json.load(direct.open(f"http://127.0.0.1:{port}/data/{path}?{urllib.parse.urlencode(query)}"))

    try:
        wait_for(lambda: fetch("runs"))
        yield fetch
    finally:
        server.terminate()
        server.wait()
