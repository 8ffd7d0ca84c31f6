"""Reports the death of a worker where the next item is asked for.

torch raises it from its handler of SIGCHLD, in the middle of whatever this process is doing. There it would be blamed
on an image, or be lost with a traceback in a finaliser.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


class _Handler:
    """Calls torch's handler, and holds its error back unless this process is waiting for a worker."""

    def __init__(self, of_torch: Callable[[int, FrameType | None], Any]) -> None:
        self._of_torch = of_torch
        self._is_waiting = False
        self._death: RuntimeError | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self._of_torch(number, frame)
        except RuntimeError as error:
            self._death = error
            if self._is_waiting:  # The wait would not end if the worker has sent half an item.
                raise

    def each_of(self, items: Iterator[Any]) -> Iterator[Any]:
        while True:
            try:
                yield self._next(items)
            except StopIteration:
                return

    def _next(self, items: Iterator[Any]) -> Any:
        try:
            self._is_waiting = True
            if self._death is None:
                return next(items)
        finally:
            self._is_waiting = False
            death = self._death
            self._death = None
            if death is not None:
                raise death


def watching_for_deaths(items: Iterator[Any]) -> Iterator[Any]:
    """Return the items of a DataLoader whose workers have just started."""
    handler = signal.getsignal(signal.SIGCHLD)
    # torch installs its handler once, and only in the main thread.
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return items
    if not isinstance(handler, _Handler):
        handler = _Handler(handler)
        signal.signal(signal.SIGCHLD, handler)
    return handler.each_of(items)
