"""Checks a config on the ranks that are found, or on as many of its ranks as this machine can start."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from sslrun.commands.check.config import CheckConfig, CheckJob, CheckResult
from sslrun.commands.check.data import DataFindings, examine_data
from sslrun.commands.check.footprint import memory_capacity
from sslrun.commands.check.report import Layout, Report
from sslrun.commands.check.trial import Trial
from sslrun.commands.train.plan import Plan, make_plan
from sslrun.config.schema import Config
from sslrun.errors import UserError
from sslrun.launch.environment import found_place
from sslrun.launch.failure import MEMORY_ADVICE, describe
from sslrun.launch.start import run_on_ranks
from sslrun.runtime import comm
from sslrun.runtime.precision import Precision
from sslrun.schedules import Progress


def check_on_ranks(job: CheckJob) -> CheckResult | None:
    """Look at the data and try the config. Under srun or torchrun, only rank 0 gets the result."""
    config = job.config
    if found_place() is not None:
        result = run_on_ranks(functools.partial(_check_as_external_rank, job), config.distributed)
    else:
        layout = _layout(config)
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        plan = make_plan(config, layout.ranks)
        data = examine_data(plan, job.options.images, job.picture, report=True)
        work = functools.partial(_try, plan, job.options, layout, data)
        with _memory_is_the_configs_fault():
            result = run_on_ranks(work, _tried_config(config, layout).distributed)
    if not result:
        return None
    return CheckResult(**result)


def _layout(config: Config) -> Layout:
    """Return how many ranks the real run has, and how many of them this machine can start."""
    distributed = config.distributed
    gpus = 0
    if distributed.device != "cpu":
        gpus = torch.cuda.device_count()
    on_a_node = distributed.nproc or gpus or 1
    nodes = distributed.nnodes or 1
    # `submit` takes `auto` to mean GPUs, and only it starts several nodes from a command like this.
    if not gpus and (distributed.device == "cuda" or (distributed.device == "auto" and nodes > 1)):
        return Layout(on_a_node * nodes, 1, needs_gpu=True)
    return Layout(on_a_node * nodes, min(on_a_node, gpus or on_a_node))


def _tried_config(config: Config, layout: Layout) -> Config:
    """Return the config for the ranks that run here, each with the share of the batch that it will really have."""
    keys: dict[str, Any] = {"distributed.max_restarts": 0}
    if layout.needs_gpu:
        keys["distributed.device"] = "cpu"
        keys["train.compile"] = False
        # A CPU may have to emulate the 16-bit types, ten times slower.
        keys["train.precision"] = "auto"
    if layout.tried < layout.ranks:
        keys["train.batch_size"] = max(2, config.train.batch_size // layout.ranks * layout.tried)
        keys["distributed.nproc"] = layout.tried
        keys["distributed.nnodes"] = None
        if layout.tried % (config.distributed.shard_ranks or 1):
            keys["distributed.shard_ranks"] = None
    return config.with_keys(keys)


def _check_as_external_rank(job: CheckJob, device: torch.device, cores: int) -> dict[str, Any] | None:
    plan = make_plan(job.config, comm.world_size())
    data = examine_data(plan, job.options.images, job.picture, report=comm.rank() == 0)
    with _memory_is_the_configs_fault():
        return _try(plan, job.options, Layout(comm.world_size(), comm.world_size()), data, device, cores)


def _try(
    plan: Plan, options: CheckConfig, layout: Layout, data: DataFindings, device: torch.device, cores: int
) -> dict[str, Any] | None:
    """Run the trial, and return the fields of its CheckResult on rank 0."""
    config = plan.config
    tried = _tried_config(config, layout)
    steps_per_epoch = len(plan.splits.train) // config.train.batch_size
    schedule = Progress(0, config.train.total_steps(steps_per_epoch), steps_per_epoch)
    precision = Precision.resolve(tried.train.precision, device)
    place = found_place()
    ranks_here = place.local_size if place else layout.tried
    # The ranks must agree on it, because it decides which steps they take.
    capacity = -comm.largest(-memory_capacity(device, ranks_here))[0]
    trial = Trial(dataclasses.replace(plan, config=tried), schedule, precision, cores)
    measured = trial.run(options.seconds, capacity)
    result = None
    if comm.rank() == 0:
        report = Report(config, layout, schedule, precision, cores, capacity, data, measured)
        result = dataclasses.asdict(report.result())
    comm.barrier()  # A launcher may end all ranks once one has left.
    return result


@contextlib.contextmanager
def _memory_is_the_configs_fault() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = describe(error).message
        if MEMORY_ADVICE in message:
            raise UserError(message) from None
        raise
