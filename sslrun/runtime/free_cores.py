"""Keeps a rank's threads to the cores that other processes leave free.

The threads of a bf16 convolution wait for each other by spinning in oneDNN's own barriers, which no setting of OpenMP
reaches. Once they have to take turns with other processes, two threads can be many times slower than one.
"""

import contextlib
import logging
import multiprocessing
import os
import time
from pathlib import Path
from typing import NamedTuple

import torch

from sslrun.runtime import comm
from sslrun.runtime.precision import Precision

log = logging.getLogger(__name__)

_WINDOW_S = 0.5
_BUSY = 0.2
_QUIET = 0.1
"""Others keep the cores busy from the first share of their time on, and leave them quiet below the second."""


class _Reading(NamedTuple):
    time: float
    others_s: float
    """This is the processor time that other processes have had on our cores."""


class ThreadCount:
    """Lowers torch's number of threads while other processes keep the cores busy, and raises it again after that."""

    def __init__(self, may_change: bool) -> None:
        self._most = torch.get_num_threads()
        chosen_by_user = "OMP_NUM_THREADS" in os.environ
        self._follows = may_change and self._most > 1 and not chosen_by_user and os.path.exists("/proc/stat")
        self._last = _reading() if self._follows else _Reading(0, 0)
        self._load = 0.0
        self._has_warned = False

    def follow_load(self) -> None:
        """Call this between steps."""
        if not self._follows or time.monotonic() < self._last.time + _WINDOW_S:
            return
        now = _reading()
        load = (now.others_s - self._last.others_s) / (now.time - self._last.time)
        threads = threads_beside((self._load, load), torch.get_num_threads(), self._most)
        self._last = now
        self._load = load
        if threads == torch.get_num_threads():
            return
        torch.set_num_threads(threads)
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "Other processes keep the cores busy, so training uses fewer threads for as long as they do. "
                "That can change the last digits of the result; train.deterministic=true keeps all %d.",
                self._most,
            )

    def close(self) -> None:
        """Give all threads back, or a later training in this process would take the lowered number for the most."""
        if self._follows:
            torch.set_num_threads(self._most)


def gains_from_fewer_threads(precision: Precision) -> bool:
    """Return whether this rank should give up threads on busy cores. In fp32 it is faster with all of them."""
    # Ranks that changed their threads apart would round replicated state differently.
    return precision.device.type == "cpu" and precision.name == "bf16" and comm.world_size() == 1


def threads_beside(loads: tuple[float, ...], threads: int, cores: int) -> int:
    """Return the threads to use, given how many cores others kept busy in the last windows. All windows must agree."""
    if min(loads) >= _BUSY * cores:
        return max(1, int(cores - min(loads)))
    if max(loads) < _QUIET * cores:
        return cores
    return threads


def _reading() -> _Reading:
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    ticks = 0
    for line in Path("/proc/stat").read_text().splitlines():
        name, *times = line.split()
        if name in ours:
            user, _nice, system = map(int, times[:3])  # Processes with a lowered priority give way to ours.
            ticks += user + system
    for worker in multiprocessing.active_children():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            fields = Path(f"/proc/{worker.pid}/stat").read_bytes().rpartition(b")")[2].split()
            ticks -= int(fields[11]) + int(fields[12])  # These are its user and system time.
    own = os.times()
    own_s = own.user + own.system + own.children_user + own.children_system
    return _Reading(time.monotonic(), ticks / os.sysconf("SC_CLK_TCK") - own_s)
