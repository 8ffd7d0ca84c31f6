"""Lets a command do its work although nobody reads its output, or its log's disk is full."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

_READER_HAS_GONE = (errno.EPIPE, errno.EIO, errno.EBADF, errno.ECONNRESET)
"""A closed pipe gives the first, and a closed terminal the second."""


class _Forgiving:
    """Stands for a text stream, and drops what cannot be written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None
        """The last error that has cost a reader some text."""

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        with self._forgiving():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    def finish(self) -> None:
        """Write the rest or drop it, since Python would complain about it on exit."""
        try:
            self._stream.flush()
        except OSError as error:
            self._note(error)
            _lead_nowhere(self._stream.fileno())

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._note(error)

    def _note(self, error: OSError) -> None:
        if error.errno in _READER_HAS_GONE:
            _lead_nowhere(self._stream.fileno())
        else:
            self.error = error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def forgiving_streams() -> Iterator[None]:
    """Within the block, no write to standard output or standard error fails."""
    output = _Forgiving(sys.stdout or _in_place_of_closed(1))
    errors = _Forgiving(sys.stderr or _in_place_of_closed(2))
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        try:
            yield
        finally:
            output.finish()
            if output.error:
                errors.write(f"warning: Some of the standard output was lost: {output.error.strerror}.\n")
            errors.finish()


def _in_place_of_closed(descriptor: int) -> TextIO:
    """Fill a descriptor that was closed at the start, or the next file would get it and the libraries' messages."""
    try:
        os.fstat(descriptor)
    except OSError:
        _lead_nowhere(descriptor)
    return open(os.devnull, "w")


def _lead_nowhere(descriptor: int) -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    if nowhere != descriptor:
        os.dup2(nowhere, descriptor)
        os.close(nowhere)
    os.set_inheritable(descriptor, True)
