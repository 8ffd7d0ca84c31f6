"""Starts sslrun's commands as forks of this process, and signals them at a chosen moment.

A moment is counted in the changes that the command's processes have made to files, which Python's audit hooks report.
So a seed gives about the same moments on a quiet machine and on a busy one, and the short gaps between two renamings
are hit as often as the long ones.
"""

import contextlib
import mmap
import os
import random
import select
import signal
import struct
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

from sslrun.apps.cli import main

_CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate")
_PATIENCE_S = 300


class Kill(NamedTuple):
    change: int
    """The signal comes before this change of a file, counted from 1."""
    delay_s: float
    """With a delay, the command first goes on for this long."""
    number: signal.Signals
    victim: str
    """It is `the command`, `a child`, `a grandchild` or `every process`."""

    def __str__(self) -> str:
        moment = "before"
        if self.delay_s:
            moment = f"{1000 * self.delay_s:.0f} ms after"
        return f"{self.number.name} to {self.victim}, {moment} change {self.change}"


class Ending(NamedTuple):
    status: int
    output: str
    changes: int
    kill: Kill | None
    """This is the kill as it happened, or None if the command ended first."""


def run(arguments: list[str], scratch: Path, kill: Kill | None = None, chance: random.Random | None = None) -> Ending:
    """Run a command with its temporary files in `scratch`, until all its processes have gone."""
    counter = mmap.mmap(-1, 8)
    output_read, output_write = os.pipe()
    reached_read, reached_write = os.pipe()
    go_on_read, go_on_write = os.pipe()

    def count(event: str, details: tuple) -> None:
        if _changes_a_file(event, details):
            change = struct.unpack("q", counter)[0] + 1
            counter[:] = struct.pack("q", change)
            if kill and change == kill.change:
                os.write(reached_write, b".")
                os.read(go_on_read, 1)

    sys.stdout.flush()
    pid = os.fork()
    if pid == 0:
        os.close(go_on_write)
        sys.addaudithook(count)
        _be_the_command(arguments, scratch, output_write)
    for descriptor in (output_write, reached_write, go_on_read):
        os.close(descriptor)
    output = b""
    done = None
    with (
        open(output_read, "rb", buffering=0) as printed,
        open(reached_read, "rb", buffering=0) as reached,
        open(go_on_write, "wb", buffering=0) as go_on,
    ):
        watched = [printed, reached]
        # The output's pipe closes once every rank and worker is gone.
        while printed in watched:
            ready, _, _ = select.select(watched, [], [], _PATIENCE_S)
            if not ready:
                os.killpg(pid, signal.SIGKILL)
                output += b"\nTraceback: there is none, since the command hung."
            if printed in ready:
                text = printed.read(2**16)
                output += text
                if not text:
                    watched.remove(printed)
            if reached in ready:
                watched.remove(reached)
                if reached.read(1) and kill and chance:
                    if kill.delay_s:
                        go_on.close()
                        time.sleep(kill.delay_s)
                    done = _send(kill, pid, chance)
                go_on.close()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if done and done.number == signal.SIGKILL and status == 0:  # Its victim had nothing left to do.
        done = None
    return Ending(status, output.decode(errors="replace"), struct.unpack("q", counter)[0], done)


def _changes_a_file(event: str, details: tuple) -> bool:
    if event != "open":
        return event in _CHANGES
    path, _, flags = details
    # TensorBoard opens its file for each number, which would outweigh all else.
    return bool(flags & os.O_CREAT) and not isinstance(path, int) and "tfevents" not in os.fsdecode(path)


def _be_the_command(arguments: list[str], scratch: Path, output: int) -> None:
    status = 70
    try:
        os.setsid()
        os.dup2(output, 1)
        os.dup2(output, 2)
        sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
        sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
        tempfile.tempdir = str(scratch)
        status = main(arguments)
    except KeyboardInterrupt:  # It came when the command had ended.
        status = 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _send(kill: Kill, pid: int, chance: random.Random) -> Kill | None:
    """Signal the victim, or the command if it has no such process now. Return None if all have ended."""
    if _has_ended(pid):
        return None
    children = _children(pid)
    grandchildren = [grandchild for child in children for grandchild in _children(child)]
    victims = {"the command": [pid], "a child": children, "a grandchild": grandchildren, "every process": [-pid]}
    if not victims[kill.victim]:
        kill = kill._replace(victim="the command")
    try:
        os.kill(chance.choice(victims[kill.victim]), kill.number)
    except ProcessLookupError:
        return None
    return kill


def _has_ended(pid: int) -> bool:
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _children(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    return []
