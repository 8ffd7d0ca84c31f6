"""The file in which a run folder remembers its run in a tracker, and what that run has received."""

import dataclasses
import json
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from sslrun.monitor.trackers.interface import Invocation
from sslrun.runtime.atomic_files import write_atomically


@dataclass
class Received:
    """This is what one run in a tracker has received."""

    last_steps: dict[str, int] = field(default_factory=dict)
    """The last step of each metric and picture. Rows arrive out of order, but the steps of one metric never do."""
    count: int = 0
    """The number of rows and pictures."""

    def lacks(self, name: str, step: int) -> bool:
        return step > self.last_steps.get(name, -1)


@dataclass
class Record:
    run_id: str
    path: str
    """Where this file was when it was written."""
    training: str
    received: dict[str, Received]
    """It has an entry for each `TrackerRun.key`, since the destination may change between invocations."""

    def save(self) -> None:
        write_atomically(Path(self.path), json.dumps(dataclasses.asdict(self)))


def open_record(path: Path, invocation: Invocation) -> Record:
    """Return the record with which this invocation continues, or a new one if it is another run."""
    record = _read(path)
    if record is None or _is_copy(record, path) or _starts_another_training(record, invocation):
        record = Record(uuid.uuid4().hex, str(path), invocation.training, {})
    if record.training != invocation.training:
        # The steps after the checkpoint will have other values this time, so they are sent again.
        for received in record.received.values():
            received.last_steps = {name: min(step, invocation.step) for name, step in received.last_steps.items()}
    record.path = str(path)
    record.training = invocation.training
    record.save()
    return record


def _starts_another_training(record: Record, invocation: Invocation) -> bool:
    """Return whether a run that never saved a checkpoint now starts over with other settings."""
    return not invocation.resumed and record.training != invocation.training


def _is_copy(record: Record, path: Path) -> bool:
    """Return whether the folder that the record was written in still exists elsewhere. If not, it has moved here."""
    original = _read(Path(record.path))
    return original is not None and original.run_id == record.run_id and not path.samefile(record.path)


def _read(path: Path) -> Record | None:
    try:
        values = json.loads(path.read_bytes())
        received = {key: Received(**entry) for key, entry in values.pop("received").items()}
        return Record(**values, received=received)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
