"""The entries of a run folder, its status and its lock."""

import contextlib
import hashlib
import json
import logging
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sslrun.errors import UserError
from sslrun.runtime.atomic_files import remove_partials, require_writable_folder, write_atomically
from sslrun.runtime.locks import NoLocks, Taken, lock
from sslrun.settings import Section, setting

log = logging.getLogger(__name__)

DEFAULT_FOLDER_PATTERN = r"runs/\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d(/\d+)?$"

_STATES_THAT_SAVE = ("stopped", "finished")
_STATUS_WRITING = threading.RLock()
"""The thread that writes checkpoints changes the status too."""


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
        self.missing = self.path / ".missing.jsonl"
        self.start = self.path / "start.npz"
        self.verdict = self.path / "verdict.json"
        self.log = self.path / "train.log"
        self._indexes = self.path / "index"
        self._status = self.path / "status.json"
        self._lock = self.path / ".lock"
        self._has_saved = False

    def require_usable(self) -> None:
        """Refuse a place that cannot be written, or where we would overwrite another program's files."""
        if re.search("[\ud800-\udfff]", str(self.path)):
            raise UserError(
                f"run.dir: the path {str(self.path)!r} is not valid UTF-8, which checkpoints and TensorBoard need.\n"
                "Rename the folder, or choose another run.dir."
            )
        require_writable_folder("run.dir", self.path)
        if self.was_locked() or self.holds_a_run():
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
        with open(self._lock, "a") as file:
            try:
                lock(file.fileno(), patience_s)
            except Taken:
                raise UserError(
                    f"Another job is running in run.dir={str(self.path)!r}.\nStop that job, or choose another run.dir."
                ) from None
            except NoLocks as error:
                log.warning("This file system has no locks (%s): a second job on this run would go unnoticed.", error)
            yield

    def tidy(self) -> None:
        """Remove the half-written files of killed jobs, and move aside a folder in a file's place, or the reverse.

        Only the holder of the lock may call this.
        """
        files = (self.config, self.metrics, self.skipped, self.missing, self.start, self.verdict, self.log)
        for file in (*files, self._status):
            remove_partials(file)
            if file.is_dir():
                _move_aside(file)
        for folder in (self.tensorboard, self.trackers, self._indexes):
            if folder.is_file():
                _move_aside(folder)

    def note_a_save(self) -> None:
        """Have the status say from now on that there has been a checkpoint, so that its loss is noticed."""
        with _STATUS_WRITING:
            self._has_saved = True
            status = self.status()
            if status.get("state") == "running" and not status.get("saved"):
                self.set_status("running", status["step"])

    def forget_saves(self) -> None:
        self._has_saved = False

    def has_saved(self) -> bool:
        """Return whether the status says that the run has had a checkpoint."""
        status = self.status()
        return bool(status.get("saved")) or (status.get("state") in _STATES_THAT_SAVE and status["step"] > 0)

    def holds_a_run(self) -> bool:
        return bool(self.status()) or any(self.checkpoints.glob("step-*/manifest.json"))

    def was_locked(self) -> bool:
        return self._lock.exists()

    def status(self) -> dict[str, Any]:
        """Return the content of status.json, or nothing if that is missing or damaged."""
        try:
            status = json.loads(self._status.read_bytes())
        except (OSError, ValueError, RecursionError):
            return {}
        if not isinstance(status, dict) or not isinstance(status.get("step"), int):
            return {}
        return status

    def set_status(self, state: str, step: int, reason: str | None = None) -> None:
        with _STATUS_WRITING:
            text = self._status_text(state, step, reason)
            write_atomically(self._status, text, flush=state != "running")  # Training must not wait for the disk.

    def _status_text(self, state: str, step: int, reason: str | None) -> str:
        status = {"state": state, "step": step, "reason": reason}
        if self._has_saved and state not in _STATES_THAT_SAVE:
            status["saved"] = True
        return json.dumps(status) + "\n"

    def mark_failed(self, reason: str, refused: bool, knows_the_cause: bool = False) -> None:
        """Set the status to failed. A job that was `refused` before it began to train leaves it as it found it.

        The first reason stays, unless the caller `knows_the_cause`: a rank may have noted only a consequence.
        """
        status = self.status()
        state = status.get("state")
        if state == "finished" or (state == "failed" and not knows_the_cause):
            return
        if refused and state != "running":
            return
        self._has_saved = self._has_saved or self.has_saved()
        try:
            self.set_status("failed", status.get("step", 0), reason)
        except OSError:
            with contextlib.suppress(OSError), open(self._status, "r+") as file:  # A full disk allows this much.
                file.write(self._status_text("failed", status.get("step", 0), reason))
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
        return self._indexes / name


def index_name(listing: bytes) -> str:
    return hashlib.sha256(listing).hexdigest()[:32]


def _move_aside(entry: Path) -> None:
    entry.rename(entry.with_name(f"damaged-{entry.name}-{time.time_ns()}"))
