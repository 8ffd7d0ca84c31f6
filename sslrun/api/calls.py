"""The caller's side of each function: a request goes to a child process, and its result becomes a Python value."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sslrun.api.request import Request, checked_overrides, dotted_keys
from sslrun.api.supervise import HeldSignals, run_in_child
from sslrun.commands.train.command import Run
from sslrun.runtime.scratch import temporary_folder

_JOB_NUMBERS = itertools.count()


def train(overrides: Sequence[str], config: object, dataset: object, val_dataset: object) -> Run:
    with _result_of("train", overrides, config, dataset, val_dataset) as fields:
        return Run(**fields | {"dir": Path(fields["dir"])})


def evaluate(overrides: Sequence[str], config: object, dataset: object, val_dataset: object) -> Any:
    with _result_of("evaluate", overrides, config, dataset, val_dataset) as path:
        if path is None:
            return None
        return json.loads(Path(path).read_bytes())


def embed(overrides: Sequence[str], config: object, dataset: object, val_dataset: object) -> dict[str, np.ndarray]:
    with _result_of("embed", overrides, config, dataset, val_dataset) as path, np.load(path) as arrays:
        return dict(arrays)


def export(overrides: Sequence[str], config: object) -> Path:
    with _result_of("export", overrides, config, None, None) as path:
        return Path(path)


@contextlib.contextmanager
def _result_of(
    command: str, overrides: Sequence[str], config: object, dataset: object, val_dataset: object
) -> Iterator[Any]:
    """Run the command, and yield its result while its temporary files exist."""
    checked = checked_overrides(overrides)
    keys = dotted_keys(config)
    job_number = 0
    if command != "export":  # It needs no other rank, so a script may call it on one rank alone.
        job_number = next(_JOB_NUMBERS)
    with HeldSignals() as signals, temporary_folder() as scratch:
        request = Request(command, checked, keys, dataset, val_dataset, scratch, job_number)
        yield run_in_child(request, signals)
