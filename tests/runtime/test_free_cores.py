import contextlib
import logging
import os
import subprocess
import sys
import time

import pytest
import torch

from sslrun.runtime import free_cores
from sslrun.runtime.free_cores import ThreadCount, threads_beside
from tests.support.commands import TINY, train


@pytest.mark.parametrize(
    ("loads", "threads", "cores", "expected"),
    [
        ((1.0, 1.0), 2, 2, 1),
        ((1.6, 1.5), 1, 2, 1),
        ((0.0, 1.0), 2, 2, 2),  # A short burst changes nothing, and nor does a short pause.
        ((1.0, 0.0), 1, 2, 1),
        ((0.1, 0.1), 1, 2, 2),
        ((2.0, 2.0), 64, 64, 64),
        ((16.2, 17.0), 64, 64, 47),
    ],
)
def test_the_threads_follow_a_lasting_load(loads, threads, cores, expected):
    assert threads_beside(loads, threads, cores) == expected


@pytest.fixture
def busy_cores():
    spinning = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)
    for process in spinning:
        process.kill()
        process.wait()


def threads_after_two_windows(count):
    for _ in range(2):
        time.sleep(free_cores._WINDOW_S)
        count.follow_load()
    return torch.get_num_threads()


def test_busy_processes_lower_the_threads_unless_the_user_has_fixed_them(busy_cores, monkeypatch, caplog):
    chosen = ThreadCount(may_change=True)
    monkeypatch.delenv("OMP_NUM_THREADS")
    deterministic = ThreadCount(may_change=False)
    assert threads_after_two_windows(chosen) == threads_after_two_windows(deterministic) == 2
    with caplog.at_level(logging.WARNING), contextlib.closing(ThreadCount(may_change=True)) as following:
        assert threads_after_two_windows(following) == 1
    assert "fewer threads" in caplog.text and torch.get_num_threads() == 2


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize(("precision", "falls_back"), [("bf16", True), ("fp32", False)])
def test_only_a_training_in_bf16_gives_up_threads(images, precision, falls_back):
    def as_if_on_busy_cores():
        del os.environ["OMP_NUM_THREADS"]
        free_cores._WINDOW_S = 0
        free_cores._reading = lambda: free_cores._Reading(time.monotonic(), others_s=1000 * time.monotonic())

    keys = [*images, *TINY, "train.steps=3", "eval.every_steps=0", f"train.precision={precision}", "run.dir=run"]
    assert ("fewer threads" in train(*keys, before=as_if_on_busy_cores)) == falls_back
