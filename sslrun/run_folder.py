"""The entries of a run folder, its status and its lock."""

import contextlib
import fcntl
import hashlib
import json
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sslrun.errors import UserError
from sslrun.runtime.atomic_files import require_writable_folder, write_atomically
from sslrun.settings import Section, setting

log = logging.getLogger(__name__)

DEFAULT_FOLDER_PATTERN = r"runs/\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d(/\d+)?$"


@dataclass
class RunConfig(Section):
    dir: str = setting(
        "Names the run folder; a run that is already there continues.",
        "runs/${now:%Y-%m-%d_%H-%M-%S}",
        operational=True,
        path=True,
    )
    accept_changes: bool = setting(
        "Lets a run continue although the data, or a setting that alters the training, has changed.",
        False,
        operational=True,
    )


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.trackers = self.path / "trackers"
        self.checkpoints = self.path / "checkpoints"
        self.skipped = self.path / "skipped.tsv"
        self.start = self.path / "start.npz"
        self.verdict = self.path / "verdict.json"
        self.log = self.path / "train.log"
        self._status = self.path / "status.json"
        self._lock = self.path / ".lock"

    def require_usable(self) -> None:
        """Refuse a place that cannot be written, or where we would overwrite another program's files."""
        require_writable_folder("run.dir", self.path)
        if self.was_locked() or "step" in self.status() or any(self.checkpoints.glob("step-*/manifest.json")):
            return
        own = (self.config, self.metrics, self.checkpoints, self.skipped, self.start, self.verdict, self.log)
        for entry in (*own, self._status):
            if entry.exists():
                raise UserError(
                    f"run.dir: {str(self.path)!r} is not a run of sslrun, and its {entry.name} would be "
                    "overwritten.\nChoose a new or empty folder."
                )

    @contextlib.contextmanager
    def locked(self, patience_s: float = 2) -> Iterator[None]:
        """Hold the folder's lock. The kernel frees it when its holder dies, so a killed job leaves none behind."""
        self.path.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + patience_s
        with open(self._lock, "a") as file:
            while not _try_lock(file.fileno()):
                if time.monotonic() > deadline:
                    raise UserError(
                        f"Another job is running in run.dir={str(self.path)!r}.\n"
                        "Stop that job, or choose another run.dir."
                    )
                time.sleep(0.1)
            yield

    def was_locked(self) -> bool:
        return self._lock.exists()

    def status(self) -> dict[str, Any]:
        try:
            status = json.loads(self._status.read_bytes())
        except (OSError, ValueError):
            return {}
        if not isinstance(status, dict):
            return {}
        return status

    def set_status(self, state: str, step: int, reason: str | None = None) -> None:
        text = json.dumps({"state": state, "step": step, "reason": reason}) + "\n"
        write_atomically(self._status, text, flush=state != "running")  # Training must not wait for the disk.

    def mark_failed(self, message: str, refused: bool) -> None:
        """Set the status to failed. A job that was `refused` before it began to train leaves it as it found it."""
        status = self.status()
        state = status.get("state")
        if state not in ("running", "stopped", None):
            return
        if refused and state != "running":
            return
        try:
            self.set_status("failed", status.get("step", 0), message.partition("\n")[0])
        except OSError:
            with contextlib.suppress(OSError), open(self._status, "r+") as file:  # A full disk allows this much.
                file.write(json.dumps({"state": "failed", "step": status.get("step", 0), "reason": None}) + "\n")
                file.truncate()

    def log_error(self, message: str) -> None:
        if self.status().get("state") == "failed":
            with contextlib.suppress(OSError), open(self.log, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"error: {message}\n")

    def store_index(self, listing: bytes) -> None:
        path = self._index(index_name(listing))
        if self.stored_index(path.name) is None:
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, listing)

    def stored_index(self, name: str) -> bytes | None:
        """Return the list of training images that a checkpoint names, unless it is lost or damaged."""
        with contextlib.suppress(OSError):
            listing = self._index(name).read_bytes()
            if index_name(listing) == name:
                return listing
        return None

    def _index(self, name: str) -> Path:
        return self.path / "index" / name


def index_name(listing: bytes) -> str:
    return hashlib.sha256(listing).hexdigest()[:32]


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        log.warning("This file system has no locks (%s): a second job on this run would go unnoticed.", error)
    return True
