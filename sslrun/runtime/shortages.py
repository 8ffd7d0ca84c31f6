"""Recognises the errors that mean that the machine has run out of something, whichever library words them."""

import errno
import os
from collections.abc import Iterator

MEMORY = ("out of memory", "can't allocate memory", os.strerror(errno.ENOMEM))
DISK = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
FILE_SIZE = (os.strerror(errno.EFBIG),)
DESCRIPTORS = (os.strerror(errno.EMFILE), "items of ancdata")
"""The limit of the whole system has the same words and two more. A socket drops the descriptors that do not fit."""
SHARED_MEMORY = ("/dev/shm", "shared memory", "</torch_")
"""The last is how torch names its files in /dev/shm."""
DEAD_WORKER = ("DataLoader worker (pid",)


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the error, and then each one during whose handling the one before was raised."""
    seen = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        seen.append(cause)
        yield cause
        cause = cause.__cause__ or cause.__context__


def line_with(signs: tuple[str, ...], error: BaseException) -> str | None:
    """Return the last line that has one of the signs, in the error or else in one of its causes.

    The last, since the error of a loader's worker arrives with its traceback as the text.
    """
    for cause in causes(error):
        for line in reversed(str(cause).splitlines()):
            if any(sign in line for sign in signs):
                return line.strip()
    return None


def is_the_machines_fault(error: BaseException) -> bool:
    """Return whether an error says nothing about the file that was being read."""
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT)
    return isinstance(error, MemoryError) or line_with(DESCRIPTORS, error) is not None
