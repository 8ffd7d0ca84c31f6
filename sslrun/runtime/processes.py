"""Decides how ranks and loader workers start, take signals and end."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from sslrun.errors import RunError

_HANGUP = () if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (signal.SIGHUP,)  # Ignored under nohup.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, *_HANGUP)

START_METHOD = "fork" if sys.platform == "linux" else "spawn"
"""Forked processes share the imported libraries, the index and the cached images with their parent."""

_PR_SET_PDEATHSIG = 1


def die_with(parent: int) -> None:
    """Have Linux kill this process when its parent ends, however that happens."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


@contextlib.contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Block the stop signals. Processes started inside inherit that, so no signal can catch them unprepared."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Control:
    """Records the stop signals that this process gets, and sends its heartbeats to its launcher."""

    def __init__(self) -> None:
        self.signal = 0
        """The first stop signal received."""
        self.beat: Callable[[], None] = lambda: None
        self.counts_interrupts = True
        """Whether a second Ctrl-C ends this process at once. If not, its parent does the counting."""
        self._interrupted = False

    def listen(self, signals: tuple[signal.Signals, ...] = STOP_SIGNALS) -> None:
        """Record these signals from now on, in place of being ended by them."""
        for number in signals:
            signal.signal(number, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)

    def _note(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            if self._interrupted and self.counts_interrupts:
                os._exit(1)
            self._interrupted = True
        self.signal = self.signal or number


control = Control()
"""Signals belong to the process, so there is one."""


class _Stopped(BaseException):
    """No library takes this for an error of its own."""


@contextlib.contextmanager
def stopping_at_once() -> Iterator[None]:
    """Turn a signal that would end the process into a RunError, so that the block removes its unfinished files."""

    def stop(number: int, frame: object) -> None:
        for other in signals:
            signal.signal(other, signal.SIG_IGN)  # A second one must not cut the removal short.
        control.signal = number
        raise _Stopped

    signals: tuple[signal.Signals, ...] = ()
    if threading.current_thread() is threading.main_thread():  # No other may handle signals.
        signals = (signal.SIGTERM, signal.SIGINT, *_HANGUP)
    before = {number: signal.getsignal(number) for number in signals}
    try:
        for number in signals:
            signal.signal(number, stop)
        yield
    except _Stopped:
        raise RunError(f"Stopped by {signal.Signals(control.signal).name}. The same command starts again.") from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
