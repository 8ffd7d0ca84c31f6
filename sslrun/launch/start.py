"""Runs a job on the ranks that are found, or else starts its own."""

from collections.abc import Callable
from typing import Any

import torch

from sslrun.engines.config import DistributedConfig
from sslrun.errors import UserError
from sslrun.launch.environment import found_place
from sslrun.launch.external import run_external_rank
from sslrun.launch.failure import Failure
from sslrun.launch.local import LocalRanks, Work
from sslrun.launch.process_group import gpu_count, require_a_gpu_each
from sslrun.runtime import hardware


def run_on_ranks(work: Work, config: DistributedConfig, saves: bool = False) -> Any:
    """Return rank 0's result, or under srun or torchrun this rank's.

    A job that `saves` answers a stop signal with a checkpoint.
    """
    place = found_place()
    if place is not None:
        return run_external_rank(place, config, work, record=lambda message: None)
    return run_local_ranks(work, prepare_local_ranks(config), config, saves)


def prepare_local_ranks(config: DistributedConfig) -> int:
    """Make this process ready to fork, and return how many ranks to start."""
    if (config.nnodes or 1) > 1:
        raise UserError(
            f"distributed.nnodes={config.nnodes} needs a launcher on each node.\n"
            "Use srun or torchrun, or to train `sslrun submit`."
        )
    gpus = gpu_count(config)
    count = config.nproc or gpus or 1
    require_a_gpu_each(count, gpus)
    # OpenMP's threads do not survive a fork, so the launcher must start none.
    torch.set_num_threads(1)
    hardware.raise_open_file_limit()
    return count


def run_local_ranks(
    work: Work,
    count: int,
    config: DistributedConfig,
    saves: bool,
    record: Callable[[Failure], None] = lambda failure: None,
) -> Any:
    """Start the ranks and return rank 0's result. A failure goes to `record`, and is then raised."""
    ranks = LocalRanks(work, count, config, saves)
    with ranks.forwarding_signals():
        if config.max_restarts:
            from sslrun.launch.restarts import run_with_restarts  # Slow to import.

            failure = run_with_restarts(ranks, config.max_restarts)
        else:
            failure = ranks.run()
    if failure:
        record(failure)
        raise failure.as_error()
    return ranks.result
