"""Runs worker processes that prepare items ahead of their use."""

import contextlib
import errno
import functools
import gc
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from sslrun.data.loading.worker_deaths import watching_for_deaths
from sslrun.runtime import processes

ITEMS_AHEAD = 2
"""Each worker prepares this many items ahead."""


def in_workers(dataset: Dataset, numbers: Sequence[int], workers: int) -> Iterator[Any]:
    """Return an iterator over the items with these numbers, in order. Without workers, this process makes them."""
    # Schedulers and terminals signal every process of a job. Workers must live on while their rank saves.
    with warnings.catch_warnings(), processes.stop_signals_blocked(), _garbage_collection_paused():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=numbers,
            collate_fn=_unchanged,
            num_workers=workers,
            prefetch_factor=ITEMS_AHEAD if workers else None,
            multiprocessing_context=processes.START_METHOD if workers else None,
            worker_init_fn=functools.partial(_start_worker, os.getpid()),
            # Its own generator, so that starting a loader draws nothing from torch's.
            generator=torch.Generator(),
        )
        try:
            items = iter(loader)
        except OSError as error:
            if error.errno == errno.ENOSPC and error.filename is None:
                error.filename = "/dev/shm"  # The locks of the workers' queues are files there.
            raise
    if workers:
        return watching_for_deaths(items)
    return items


@contextlib.contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Keep a forked worker from collecting garbage before `_start_worker` has run."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _start_worker(parent: int, worker: int) -> None:
    # The rank's garbage may hold GPU memory, and freeing that in a forked process aborts it.
    gc.freeze()
    gc.enable()
    processes.die_with(parent)


def _unchanged(item: Any) -> Any:
    return item
