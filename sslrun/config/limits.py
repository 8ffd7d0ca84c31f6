"""Refuses a config that contains itself, or that multiplies until it cannot be read.

YAML's aliases, `${...}` and defaults lists can each do that, and neither Hydra nor OmegaConf has a limit or a hook for
it. So a timer looks at what the process is doing.
"""

import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

from sslrun.errors import UserError

LONGEST_READING_S = 5
"""Composing or resolving a config may take this much processor time, which is some twenty times the usual."""

_TICK_S = 0.5
_CURE = "Look in your config files for YAML aliases (*name), ${...} or defaults lists that"


class _TooLong(BaseException):
    """Hydra and OmegaConf would catch an Exception."""


class _Timer:
    """Counts the time of one call into the libraries. A sweep may make any number of them."""

    def __init__(self) -> None:
        self._call: FrameType | None = None
        self._seconds = 0.0
        self.expired = False

    def tick(self, _signal: int, frame: FrameType | None) -> None:
        call = None
        for caller, _ in traceback.walk_stack(frame):
            if _reads_a_config(caller):
                call = caller
        if call is None or call is not self._call:
            self._call = call
            self._seconds = 0
        self._seconds += _TICK_S
        if self._seconds >= LONGEST_READING_S:
            self.expired = True
            raise _TooLong


def _reads_a_config(frame: FrameType) -> bool:
    """Return whether this is a call of YAML, of OmegaConf, or of Hydra's `ConfigLoader.load_configuration`."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in ("yaml", "omegaconf") or (package, frame.f_code.co_name) == ("hydra", "load_configuration")


@contextlib.contextmanager
def within_limits() -> Iterator[None]:
    """Raise a UserError if a config that is read in the block is recursive, or takes too long."""
    timer = _Timer()
    try:
        with _ticking(timer):
            yield
    except RecursionError:
        raise endless_config() from None
    except BaseException:
        if not timer.expired:  # The libraries' clean-up may replace `_TooLong` with an error of its own.
            raise
        raise UserError(
            f"The config was not read after {LONGEST_READING_S} s of processor time, which is the limit.\n"
            f"{_CURE} repeat each other many times or include themselves."
        ) from None


@contextlib.contextmanager
def without_limits() -> Iterator[None]:
    """Stop the timer for a job that Hydra runs. Its signals would interrupt the job's system calls for days."""
    intervals = signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *intervals)


def endless_config() -> UserError:
    return UserError(f"The config contains itself, or is nested too deeply.\n{_CURE} include themselves.")


@contextlib.contextmanager
def _ticking(timer: _Timer) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Only that thread gets signals.
        yield
        return
    handler = signal.signal(signal.SIGVTALRM, timer.tick)
    signal.siginterrupt(signal.SIGVTALRM, False)
    intervals = signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_S, _TICK_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *intervals)
        signal.signal(signal.SIGVTALRM, handler)
