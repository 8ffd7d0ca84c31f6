"""`sslrun train`: check the keys, make a plan, and train on the ranks that are found or on new ones."""

import contextlib
import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from sslrun.config.parse import parse_config
from sslrun.config.schema import Config, Values
from sslrun.data.datasets import NO_DATASETS, Datasets
from sslrun.errors import UserError
from sslrun.launch.environment import found_place
from sslrun.launch.failure import Failure
from sslrun.monitor.history import last_values
from sslrun.run_folder import DEFAULT_FOLDER_PATTERN, RunFolder


@dataclass(frozen=True)
class Run:
    """What a training has left."""

    dir: Path
    """The run folder."""
    step: int
    """The optimizer steps that are done."""
    metrics: dict[str, float]
    """The last value of each metric."""
    stopped_by: str | None
    """What ended the run before the end of its schedule, such as `train.stop_at` or `SIGTERM`."""


def parse(values: Values) -> Config:
    """Return the final config, or raise a UserError."""
    return parse_config(values)


def run(config: Config, datasets: Datasets = NO_DATASETS) -> Run:
    """Train, or continue the run in `run.dir`. Under srun or torchrun, every rank calls this."""
    # These import torch, for which help and the errors of `parse` should not wait.
    from sslrun.commands.train.plan import make_plan
    from sslrun.commands.train.rank import plan_and_train_rank, train_rank
    from sslrun.launch.external import run_external_rank
    from sslrun.launch.start import prepare_local_ranks, run_local_ranks

    folder = RunFolder(config.run.dir)
    place = found_place()
    if place is None:
        ranks = prepare_local_ranks(config.distributed)
        plan = make_plan(config, ranks, datasets)
        plan.load_small_data()
        record = functools.partial(_record_failure, folder)
        run_local_ranks(functools.partial(train_rank, plan), ranks, config.distributed, saves=True, record=record)
    else:
        _require_a_lasting_folder(config)
        work = functools.partial(plan_and_train_rank, config, datasets)
        folder = RunFolder(run_external_rank(place, config.distributed, work, folder.log_error))
    status = folder.status()
    return Run(folder.path, status.get("step", 0), last_values(folder.metrics), status.get("reason"))


def _require_a_lasting_folder(config: Config) -> None:
    restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    if restarts and re.search(DEFAULT_FOLDER_PATTERN, config.run.dir) and not os.path.exists(config.run.dir):
        raise UserError(
            "torchrun --max-restarts needs run.dir=FOLDER.\n"
            "The default is named after the time, so each restart would begin a new run."
        )


def _record_failure(folder: RunFolder, failure: Failure) -> None:
    """Note a failure in the run folder, which a killed rank could not do."""
    if not folder.was_locked():
        return
    # The lock tells whether the folder is ours, or that of a live job which refused us.
    refused = failure.exit_status == UserError.exit_status
    with contextlib.suppress(UserError, OSError), folder.locked(patience_s=0.5 if refused else 2):
        folder.mark_failed(failure.reason, refused, knows_the_cause=True)
        folder.log_error(failure.message)
