"""Real gloo ranks, forked from the test."""

import functools
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from sslrun.engines.config import DistributedConfig
from sslrun.launch.local import LocalRanks

ENGINES = ["ddp", "sharded_ddp", "fsdp"]


def on_ranks(count, function, *arguments, timeout_s=60):
    """Each rank's result of `function`: tensors and plain containers. A rank's error is raised here."""
    with tempfile.TemporaryDirectory() as folder:
        work = functools.partial(_run, function, arguments, Path(folder))
        if failure := LocalRanks(work, count, DistributedConfig(timeout_s=timeout_s)).run():
            raise failure.as_error()
        return [torch.load(Path(folder) / str(rank), weights_only=True) for rank in range(count)]


def _run(function, arguments, folder, device, cores):
    torch.save(function(*arguments), folder / str(dist.get_rank()))
    dist.barrier()


def collectives_in(function):
    """The names of the collectives that `function` really starts, C++ ones too."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return [event.name.removeprefix("c10d::").strip("_") for event in events if event.name.startswith("c10d::")]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result
