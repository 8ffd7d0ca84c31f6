"""Signals, deaths and restarts of real processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from sslrun.diagnostics.validation import Validator
from sslrun.runtime import comm, processes
from sslrun.training.learner import Learner
from tests.support.commands import (
    TINY,
    Command,
    checkpoints,
    difference,
    metrics,
    refused,
    status_of,
    train,
    with_sslrun,
)
from tests.support.faults import at_step, listening_addresses, send_self
from tests.support.ranks import wait_for
from tools.kill_test import main


@pytest.fixture
def endless(images):
    """A run on two ranks, each with a worker, that is under way."""
    overrides = [*images[:2], *TINY, "train.steps=1000000", "distributed.nproc=2", "data.workers=1", "run.dir=run"]
    with Command("train", *overrides) as command:
        wait_for(lambda: status_of("run")["step"] >= 2)
        assert len(command.family()) == 5
        command.overrides = overrides
        yield command


@pytest.mark.parametrize("target", ["launcher", "rank", "group"])
@pytest.mark.parametrize("name", [number.name for number in processes.STOP_SIGNALS])
def test_a_signal_saves_and_exits(endless, name, target):
    os.kill({"launcher": endless.pid, "rank": endless.ranks()[1], "group": -endless.pid}[target], getattr(signal, name))
    assert "Traceback" not in endless.wait()
    status = status_of("run")
    assert (status["state"], status["reason"]) == ("stopped", name)
    assert [path.name for path in checkpoints("run")] == [f"step-{status['step']:08d}"]
    wait_for(lambda: not endless.family(), 10)


def test_ctrl_c_saves_although_it_killed_the_reader_of_the_output(images):
    def pipe_to_nobody():
        reader, writer = os.pipe()
        os.close(reader)
        for descriptor in (1, 2):
            os.dup2(writer, descriptor)

    with Command("train", *images[:2], *TINY, "train.steps=1000000", "run.dir=run", before=pipe_to_nobody) as command:
        wait_for(lambda: status_of("run")["step"] > 0)
        os.killpg(command.pid, signal.SIGINT)
        command.wait()
    assert status_of("run")["state"] == "stopped" and checkpoints("run")


def test_a_suspended_run_goes_on(images):
    with Command(
        "train", *images[:2], *TINY, "train.steps=1000000", "distributed.timeout_s=5", "run.dir=run"
    ) as command:
        wait_for(lambda: status_of("run")["step"] > 0)
        os.killpg(command.pid, signal.SIGSTOP)
        time.sleep(8)
        step = status_of("run")["step"]
        os.kill(command.pid, signal.SIGCONT)
        time.sleep(0.3)
        os.killpg(command.pid, signal.SIGCONT)
        wait_for(lambda: status_of("run")["step"] > step + 2, 20)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, 1)])
def test_a_signal_to_a_spawned_rank_that_is_still_importing(number, status):
    def spawn():
        processes.START_METHOD = "spawn"
        sys.modules["__main__"].__spec__ = sys.modules["__main__"].__file__ = None  # Or the rank would run pytest.

    def spawned():
        return [pid for pid in command.ranks() if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]

    with Command("train", "run.dir=run", before=spawn) as command:
        os.kill(wait_for(spawned)[0], number)
        assert ("Stopped at step 0", "killed by SIGKILL")[status] in command.wait(status)


def test_a_failure_before_the_first_step_shows_in_the_status(images):
    train(*images[:2], *TINY, "run.dir=run", before=lambda: setattr(Learner, "__init__", None), status=1)
    assert status_of("run")["state"] == "failed"


@pytest.mark.parametrize(("ranks", "last_step"), [(1, 4), (2, 5)])
def test_a_signal_stops_at_the_next_step_boundary_and_ends_a_sweep(images, ranks, last_step):
    """The signal comes during step 4. Other ranks learn of it during the next."""
    stop = at_step(3, send_self(signal.SIGTERM), rank=ranks - 1)
    train("-m", *images[:2], *TINY, "seed=0,1", f"distributed.nproc={ranks}", "run.dir=sweep", before=stop)
    assert status_of("sweep/0")["step"] == last_step and not Path("sweep/1").exists()


def test_a_signal_during_validation_saves_and_the_validation_is_made_up(images):
    def signal_in_validation():
        classifier = Validator._classifier

        def interrupted(self, between_batches):
            if status_of("run")["step"] == 2 and comm.rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            return classifier(self, between_batches)

        Validator._classifier = interrupted

    common = [*images, *TINY, "train.steps=4", "eval.every_steps=2", "distributed=fsdp", "distributed.nproc=2"]
    train(*common, "run.dir=run", before=signal_in_validation)
    assert status_of("run")["step"] == 2 and len(metrics("run", "val/loss")) == 1
    train(*common, "run.dir=run")
    train(*common, "run.dir=whole")
    assert metrics("run", "val/loss") == metrics("whole", "val/loss") and difference("run", "whole") == 0


def test_a_second_ctrl_c_exits_at_once(endless):
    os.kill(endless.ranks()[0], signal.SIGSTOP)  # So that the first cannot complete.
    os.killpg(endless.pid, signal.SIGINT)
    wait_for(lambda: "Ctrl-C again" in endless.output)
    os.killpg(endless.pid, signal.SIGINT)
    assert "Interrupted twice" in endless.wait(1, seconds=20)
    wait_for(lambda: not endless.family(), 10)


def test_nothing_outlives_a_killed_launcher_and_its_lock_does_not_block(endless):
    for pid in endless.family().keys() - {endless.pid}:
        os.kill(pid, signal.SIGSTOP)  # Even processes that cannot notice anything.
    os.kill(endless.pid, signal.SIGKILL)
    wait_for(lambda: not endless.family(), 10)
    train(*endless.overrides, "train.stop_at=1")


def test_a_second_job_on_a_live_run_is_refused(endless):
    assert "Another job is running" in refused(*endless.overrides)
    assert status_of("run")["state"] == "running" and not endless.ended()


def test_a_killed_rank_is_named(endless):
    os.kill(endless.ranks()[1], signal.SIGKILL)
    output = endless.wait(1)
    assert "Rank 1 was killed by SIGKILL" in output and "Traceback" not in output
    assert status_of("run")["state"] == "failed" and "Rank 1 was killed by SIGKILL" in status_of("run")["reason"]


def test_a_killed_worker_is_named(endless):
    worker = next(pid for pid, parent in endless.family().items() if parent == endless.ranks()[1])
    os.kill(worker, signal.SIGKILL)
    output = endless.wait(1)
    assert "Traceback" not in output and not Path("run/skipped.tsv").exists()
    assert "A loader worker of rank 1 was killed by SIGKILL" in output and "loader worker" in status_of("run")["reason"]


@pytest.mark.parametrize("rank", [0, 2, None])
def test_an_error_is_shown_once_and_every_process_exits(images, rank):
    fail = at_step(2, lambda: {}["the cause"], rank)
    command = Command("train", *images[:2], *TINY, "distributed.nproc=3", "data.workers=1", "run.dir=run", before=fail)
    output = command.wait(1)
    assert output.count("Traceback") == output.count("KeyError: 'the cause'") == 1
    assert "the cause" in Path("run/train.log").read_text() and status_of("run")["state"] == "failed"
    wait_for(lambda: not command.family(), 10)


def test_running_out_of_memory_suggests_a_smaller_batch(images):
    output = train(*images[:2], *TINY, "distributed.nproc=2", before=at_step(1, lambda: torch.empty(2**55)), status=1)
    assert "Rank 1 ran out of memory" in output and "train.micro_batch_size" in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("fault", "ranks"), [(send_self(signal.SIGKILL), 3), (send_self(signal.SIGSTOP), 2), (lambda: time.sleep(99), 1)]
)
def test_a_killed_or_frozen_rank_restarts_from_the_checkpoint(images, fault, ranks):
    common = [*images[:2], *TINY, "train.steps=8", "checkpoint.every_steps=2", f"distributed.nproc={ranks}"]
    restarts = ["distributed.max_restarts=1", "distributed.timeout_s=6"]
    output = train(*common, *restarts, "run.dir=run", before=at_step(6, fault, ranks - 1))
    assert "Restart 1 of 1" in output and "Continuing from step" in output
    train(*common, "run.dir=whole")
    assert difference("run", "whole") == 0 and metrics("run", "train/loss") == metrics("whole", "train/loss")


def test_restarts_run_out_and_are_not_spent_on_a_hopeless_error(images):
    common = [*images[:2], *TINY, "distributed.max_restarts=2", "distributed.nproc=2"]
    output = train(*common, "run.dir=killed", before=at_step(1, send_self(signal.SIGKILL), once=False), status=1)
    assert output.count("Restart") == 2 and status_of("killed")["state"] == "failed"
    assert "Restart" not in train(*common, "run.dir=diverged", "optim.lr=1e18", "optim=sgd", status=1)


def test_a_run_on_one_machine_listens_on_loopback_only(endless):
    assert listening_addresses(endless.family()) == {"127.0.0.1"}


@pytest.mark.slow
def test_spawned_ranks_equal_forked_ones(images):
    """Ranks are spawned where the launcher's process has started CUDA."""
    common = [*images, *TINY, "train.steps=2", "distributed.nproc=2"]
    train(*common, "run.dir=forked")
    script = "import sys; from sslrun.runtime import processes; from sslrun.apps.cli import main\n"
    script += "processes.START_METHOD = 'spawn'; sys.exit(main())"
    subprocess.run([sys.executable, "-c", script, "train", *common, "run.dir=spawned"], check=True, env=with_sslrun())
    assert difference("spawned", "forked") == 0


@pytest.mark.slow
def test_random_kills_leave_the_results_identical():
    def kill_test():
        main(["--kills=4", "--other-kills=1", "--engines=sharded_ddp", "--steps=12"])
        sys.exit(0)

    assert "After 7 kills, all results are identical" in Command(before=kill_test).wait(seconds=600)
