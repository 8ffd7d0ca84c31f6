"""Starts the ranks of one machine, and watches over them."""

import contextlib
import dataclasses
import io
import json
import multiprocessing
import multiprocessing.connection
import multiprocessing.resource_tracker
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from sslrun.engines.config import DistributedConfig
from sslrun.launch.environment import Place
from sslrun.launch.failure import Failure, describe, killed, tell
from sslrun.launch.process_group import enter_group, gpu_count
from sslrun.runtime import hardware, processes
from sslrun.runtime.atomic_files import write_atomically
from sslrun.runtime.scratch import temporary_folder

Work = Callable[[torch.device, int], Any]
"""A rank's job, given its device and its share of the cores. Rank 0 may return anything that JSON can hold."""

_RESULT_FILE = "result"
_ROOM_FOR_A_FAILURE = 4096
"""Each rank has a file of this many bytes from the start, in which it can still report that the disk is full."""


class LocalRanks:
    """Runs each rank in a process of its own, even a single one, so that the launcher can report its death."""

    def __init__(self, work: Work, count: int, config: DistributedConfig, saves: bool = True) -> None:
        self._work = work
        self.count = count
        self._config = config
        self._saves = saves
        can_fork = not gpu_count(config) or hardware.cuda_survives_fork()
        self._context: Any = multiprocessing.get_context(processes.START_METHOD if can_fork else "spawn")
        self._processes: list[multiprocessing.Process] = []
        self._scratch: Path | None = None
        self._cleanup = contextlib.ExitStack()
        self._heartbeats = self._context.RawArray("d", count)
        self._interrupts = 0
        self._last_poll = 0.0
        self.result: Any = None
        """What rank 0 returned, once the ranks have ended."""

    def run(self) -> Failure | None:
        """Run until all ranks have ended or one has failed, and return that failure."""
        try:
            self.start()
            while True:
                running = self.running
                failure = self.poll(0.1)
                if failure or not running:
                    return failure
        finally:
            self.kill()

    def start(self) -> list[int | None]:
        """Start the ranks, and return their process ids."""
        self._scratch = self._cleanup.enter_context(temporary_folder())
        for rank in range(self.count):
            (self._scratch / str(rank)).write_text(" " * _ROOM_FOR_A_FAILURE)
        self._refresh_heartbeats()
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        spawning = self._context.get_start_method() == "spawn"
        if spawning:
            multiprocessing.resource_tracker.ensure_running()  # It would lift the block below.
        # Given the work as an argument, spawned ranks would start one after the other, and hang us if they died.
        pipes = []
        if spawning:
            pipes = [self._context.Pipe(duplex=False) for _ in range(self.count)]
        with processes.stop_signals_blocked():
            for rank in range(self.count):
                place = Place(rank, self.count, rank, self.count)
                work = pipes[rank][0] if spawning else self._work
                arguments = (work, place, self._config, self._scratch, self._heartbeats, os.getpid())
                process = self._context.Process(target=_rank_main, args=arguments)
                process.start()
                # Only now, since killing a process that failed to start would hide the cause.
                self._processes.append(process)
            if processes.control.signal:
                self._forward(processes.control.signal)
        for receiver, sender in pipes:
            receiver.close()
            with sender, contextlib.suppress(BrokenPipeError):  # `poll` reports the death.
                sender.send_bytes(_as_bytes(self._work))
        return [process.pid for process in self._processes]

    @property
    def running(self) -> bool:
        return any(process.exitcode is None for process in self._processes)

    def poll(self, wait_s: float) -> Failure | None:
        """Wait at most this long, and return the cause if a rank has failed or frozen."""
        alive = [process.sentinel for process in self._processes if process.exitcode is None]
        if alive:
            multiprocessing.connection.wait(alive, wait_s)
        if self._interrupts > 1 and processes.control.counts_interrupts:
            loss = ", so the steps since the last checkpoint are not saved" if self._saves else ""
            return Failure(f"Interrupted twice{loss}.", final=True)
        if any(process.exitcode for process in self._processes):
            return self._cause()
        # While one rank lives, it notices a frozen one itself. This catches all freezing at once.
        if time.monotonic() - self._last_poll > self._config.timeout_s / 4 + wait_s:
            self._refresh_heartbeats()  # We were suspended ourselves, as by Ctrl-Z.
        self._last_poll = time.monotonic()
        if self._last_poll - max(self._heartbeats) > 1.5 * self._config.timeout_s:
            return Failure(f"No rank has made progress within distributed.timeout_s={self._config.timeout_s:g}.")
        return None

    def _refresh_heartbeats(self) -> None:
        self._last_poll = time.monotonic()
        self._heartbeats[:] = [self._last_poll] * self.count

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._processes = []
        if self._scratch is not None:
            with contextlib.suppress(FileNotFoundError):
                self.result = json.loads((self._scratch / _RESULT_FILE).read_bytes())
            self._cleanup.close()

    def _cause(self) -> Failure:
        assert self._scratch is not None
        failures = [Failure(**json.loads(path.read_text())) for path in self._scratch.glob("*.json")]
        if all(failure.secondary for failure in failures):
            time.sleep(0.2)  # A dying rank closes its connections before it has an exit code.
            for rank, process in enumerate(self._processes):
                if process.exitcode and process.exitcode < 0:
                    return killed(f"Rank {rank}", -process.exitcode)
        if not failures:
            return Failure("A rank ended without saying why.")
        return min(failures, key=lambda failure: (failure.secondary, failure.time))

    @contextlib.contextmanager
    def forwarding_signals(self) -> Iterator[None]:
        before = {number: signal.signal(number, self._on_signal) for number in processes.STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: object) -> None:
        processes.control.signal = processes.control.signal or number
        if number == signal.SIGINT:
            self._interrupts += 1
        if number == signal.SIGINT and self._interrupts == 1:
            answer = "Saving after this step" if self._saves else "Stopping"
            tell(f"\n{answer}. Press Ctrl-C again to exit at once.")
        self._forward(number)

    def _forward(self, number: int) -> None:
        for process in self._processes:
            if process.pid is not None and process.exitcode is None:
                os.kill(process.pid, number)


def _as_bytes(work: Work) -> bytes:
    """Return the work for a spawned rank, with any Dataset or method that only this process has."""
    from sslrun.launch import transfer  # Forked ranks do not need its library.

    file = io.BytesIO()
    transfer.write(work, file)
    return file.getvalue()


def _from_bytes(content: bytes) -> Work:
    from sslrun.launch import transfer

    return transfer.read(io.BytesIO(content))


def _rank_main(
    work: Work | Connection, place: Place, config: DistributedConfig, scratch: Path, heartbeats: Any, launcher: int
) -> None:
    def beat() -> None:
        heartbeats[place.rank] = time.monotonic()

    processes.die_with(launcher)
    # One Ctrl-C arrives twice, from the terminal and from the launcher, which does the counting.
    processes.control.counts_interrupts = False
    processes.control.beat = beat
    processes.control.listen()
    status = 0
    try:
        store = dist.FileStore(str(scratch / "store"), place.world_size)
        if isinstance(work, Connection):
            work = _from_bytes(work.recv_bytes())
        result = work(*enter_group(place, store, config, one_machine=True))
        if place.rank == 0 and result is not None:
            write_atomically(scratch / _RESULT_FILE, json.dumps(result), flush=False)
        dist.destroy_process_group()
    except BaseException as error:
        failure = describe(error, place.rank)
        status = failure.exit_status
        try:
            with open(scratch / str(place.rank), "r+") as file:
                json.dump(dataclasses.asdict(failure), file)
            (scratch / str(place.rank)).rename(scratch / f"{place.rank}.json")
        except OSError:
            tell(f"error: {failure.message}")
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    # The usual exit would wait for collectives that will never complete.
    os._exit(status)
