"""Words what the user is told when something goes wrong."""

import contextlib
import errno
import os
import re
import resource
import signal
import time
import traceback
from dataclasses import dataclass, field

from sslrun.engines.config import MOST_SHARDED_ENGINE
from sslrun.errors import RunError, UserError
from sslrun.runtime import shortages
from sslrun.runtime.shortages import causes, line_with

MEMORY_ADVICE = (
    "Try a smaller batch in each pass: train.micro_batch_size keeps the global batch, and train.batch_size "
    f"lowers it. train.activation_checkpointing=true and distributed={MOST_SHARDED_ENGINE} save memory too. "
    "To evaluate or embed, lower eval.batch_size."
)
_DESCRIPTOR_ADVICE = (
    "Each rank keeps several connections to every other, and to each of its data.workers. "
    "Raise the open-file limit: `ulimit -Hn` shows how far it can go without an administrator. "
    "Under Slurm, raise it on the compute nodes, and give srun --propagate=NONE."
)
_WORKER_ADVICE = "Try fewer data.workers, or a lower data.cache_mb, and run the same command again."
_SHARED_MEMORY_ADVICE = "Make room there or enlarge it, in Docker with --shm-size. data.workers=0 needs none."
_STORAGE_ERRORS = (errno.EIO, errno.ESTALE, errno.EROFS, errno.ENOTCONN)
_LOST_CONTACT_SIGNS = ("gloo/transport", "connectFullMesh", "Connection closed by peer", "Connection reset by peer")


@dataclass
class Failure:
    message: str
    exit_status: int = 1
    final: bool = False
    """A restart would fail in the same way."""
    secondary: bool = False
    """It is only the consequence of another rank's failure."""
    time: float = field(default_factory=time.time)

    @property
    def reason(self) -> str:
        """Return the cause in one line."""
        lines = self.message.splitlines() or [""]
        if len(lines) > 1 and lines[0].endswith(" failed:"):
            # Below a traceback's indented lines stands the exception.
            last_frame = max(place for place, line in enumerate(lines[:-1]) if place == 0 or line.startswith(" "))
            kind, _, text = lines[last_frame + 1].partition(": ")
            return text or kind
        return lines[0]

    def as_error(self) -> RunError:
        if self.exit_status == UserError.exit_status:
            return UserError(self.message)
        return RunError(self.message)


def tell(message: str) -> None:
    """Write a line to stderr. Ctrl-C may have killed the `tee` behind it, which must not cost the checkpoint."""
    with contextlib.suppress(OSError):
        os.write(2, f"{message}\n".encode(errors="backslashreplace"))


def killed(who: str, number: int) -> Failure:
    """Return the failure of a process that this signal has ended."""
    message = f"{who} was killed by {signal.Signals(number).name}."
    if number == signal.SIGKILL:
        message += f" The system does that when memory runs out.\n{MEMORY_ADVICE}"
    return Failure(message)


def describe(error: BaseException, rank: int | None = None) -> Failure:
    """Return the failure that this exception means, with advice where its cause is known."""
    who = "sslrun"
    if rank is not None:
        who = f"Rank {rank}"
    text = str(error)
    first_line = text.partition("\n")[0]
    # Importing a library may turn the interruption into another error.
    if any(isinstance(cause, KeyboardInterrupt) for cause in causes(error)):
        return Failure("Interrupted.", final=True)
    # Where these two strike, the message may blame a file, a setting or another rank.
    failure = _lack_of_descriptors(error, who) or _dead_worker(error, who)
    if failure:
        return failure
    if isinstance(error, RunError):
        return Failure(text, error.exit_status, final=True)
    failure = _lack_of_room(error, who) or _unusable_file(error)
    if failure:
        return failure
    if any(sign in text for sign in _LOST_CONTACT_SIGNS):
        how = "waited distributed.timeout_s for" if "Timed out" in text else "lost contact with"
        message = f"{who} {how} another rank: {first_line}"
        if "connectFullMesh" in text:
            message += "\nOn several nodes, set GLOO_SOCKET_IFNAME to the cluster's interface."
        return Failure(message, secondary=True)
    return Failure(f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


def _lack_of_descriptors(error: BaseException, who: str) -> Failure | None:
    line = line_with(shortages.DESCRIPTORS, error)
    if line is None:
        return None
    if "ran out of file descriptors" in line:  # It has been worded before.
        return Failure(str(error), final=True)
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    message = f"{who} ran out of file descriptors at its open-file limit of {limit:,}: {line}"
    return Failure(f"{message}\n{_DESCRIPTOR_ADVICE}", final=True)


def _dead_worker(error: BaseException, who: str) -> Failure | None:
    line = line_with(shortages.DEAD_WORKER, error)
    if line is None:
        return None
    worker = "A loader worker"
    if who != "sslrun":
        worker += f" of {who.lower()}"
    # torch names the signal in the system's words, if it has learnt of one.
    by_words = {signal.strsignal(number): number for number in signal.Signals}
    words = re.search(r"killed by signal: (.*?)\.", line)
    number = by_words.get(words[1]) if words else None
    if number is None:
        return Failure(f"{worker} has ended unexpectedly.\n{_WORKER_ADVICE}")
    message = f"{worker} was killed by {number.name}."
    if number == signal.SIGKILL:
        message += f" The system does that when memory runs out.\n{_WORKER_ADVICE}"
    if number == signal.SIGBUS:
        message += f" That happens when shared memory (/dev/shm) is full.\n{_SHARED_MEMORY_ADVICE}"
    return Failure(message)


def _lack_of_room(error: BaseException, who: str) -> Failure | None:
    line = line_with(shortages.DISK, error)
    if line and line_with(shortages.SHARED_MEMORY, error):
        return Failure(f"Shared memory (/dev/shm) is full: {line}\n{_SHARED_MEMORY_ADVICE}", final=True)
    if line:
        cure = "What was saved before is whole. Make room, then run the same command again."
        return Failure(f"The disk is full: {line}\n{cure}", final=True)
    line = line_with(shortages.FILE_SIZE, error)
    if line:
        cure = "Raise the limit, which `ulimit -f` shows, or write to another file system."
        return Failure(f"A file has reached the limit on its size: {line}\n{cure}", final=True)
    line = line_with(("No usable temporary directory",), error)
    if line:
        cure = "Make room, or set TMPDIR to another folder."
        return Failure(f"The disk for temporary files is full or cannot be written: {line}\n{cure}", final=True)
    line = line_with(shortages.MEMORY, error)
    if line or isinstance(error, MemoryError):
        first_line = str(error).partition("\n")[0]
        return Failure(f"{who} ran out of memory: {line or first_line}\n{MEMORY_ADVICE}", final=True)
    return None


def _unusable_file(error: BaseException) -> Failure | None:
    if isinstance(error, OSError) and error.errno in _STORAGE_ERRORS:
        return Failure(f"The storage has failed: {error}\nRun the same command again when it is back.")
    if isinstance(error, UnicodeEncodeError) and error.reason == "surrogates not allowed":
        message = f"A library cannot take {error.object[:300]!r}, which is not valid UTF-8.\nRename the file or folder."
        return Failure(message, UserError.exit_status, final=True)
    return None
