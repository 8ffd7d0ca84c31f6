"""One rank's part of a run: build the objects, restore the checkpoint, train, and report."""

import collections
import contextlib
import gc
import logging
import os
import time

import torch

from sslrun.adapt.adaptation import what_trains
from sslrun.checkpoint.manifest import Checkpoint
from sslrun.checkpoint.outage import Miss, MissingImages, Outage
from sslrun.checkpoint.store import CheckpointStore
from sslrun.checkpoint.tensors import TensorReader
from sslrun.commands.train.assembly import Assembly, assemble
from sslrun.commands.train.backbone import starting_checkpoint
from sslrun.commands.train.going_back import go_back
from sslrun.commands.train.monitor import open_monitor, update_trackers
from sslrun.commands.train.plan import Plan, make_plan
from sslrun.commands.train.teacher import CacheInterrupted
from sslrun.commands.train.verdict import verdict
from sslrun.commands.train.versions import versions
from sslrun.config.schema import Config
from sslrun.data.bands.describe import describe_bands
from sslrun.data.datasets import Datasets
from sslrun.data.loading.unreadable import SkippedImages
from sslrun.data.sampler import StepSampler
from sslrun.errors import UserError
from sslrun.launch.failure import describe
from sslrun.monitor.console import logging_to_console, logging_to_file
from sslrun.monitor.monitor import SilentMonitor
from sslrun.run_folder import RunFolder
from sslrun.runtime import comm
from sslrun.runtime.atomic_files import shared_folder_deadline
from sslrun.runtime.precision import Precision
from sslrun.schedules import Progress
from sslrun.training.learner import Learner
from sslrun.training.trainer import Trainer

log = logging.getLogger(__name__)

_OUTAGES_WITHOUT_PROGRESS = 3
"""A job that has gone back to one checkpoint this often takes missing images for a trait of their storage."""


def plan_and_train_rank(config: Config, datasets: Datasets, device: torch.device, cores: int) -> str:
    """Train as a rank of srun or torchrun, where no launcher has made the plan. Return the run folder."""
    # The default folder is named after the time, which each rank has read for itself.
    folder = os.fsdecode(comm.from_first_rank(lambda: os.fsencode(config.run.dir)))
    plan = make_plan(config.with_keys({"run.dir": folder}), comm.world_size(), datasets)
    plan.load_small_data()
    train_rank(plan, device, cores)
    return folder


def train_rank(plan: Plan, device: torch.device, cores: int, with_verdict: bool = True) -> None:
    """Lock the run folder and train as one rank. `cores` is this rank's share of its node."""
    folder = RunFolder(plan.config.run.dir)
    with contextlib.ExitStack() as stack:
        stack.enter_context(logging_to_console(comm.rank() == 0))
        if comm.rank() == 0:
            stack.enter_context(folder.locked())
            folder.tidy()
            stack.enter_context(logging_to_file(folder.log))
        _require_shared(folder, plan.config.distributed.timeout_s)
        precision = Precision.resolve(plan.config.train.precision, device)
        outages: collections.Counter[int] = collections.Counter()
        miss = None
        while True:
            with contextlib.ExitStack() as attempt:
                try:
                    keeps_failing = max(outages.values(), default=0) >= _OUTAGES_WITHOUT_PROGRESS
                    missing = MissingImages(folder.missing, [plan.splits.train, plan.splits.val], keeps_failing)
                    miss = _train(plan, folder, precision, cores, with_verdict, attempt, missing, miss)
                    if miss is None:
                        return
                    outages[miss.saved_step] += 1
                except BaseException as error:
                    # Rank 0 may be killed before it learns of another rank's failure.
                    folder.mark_failed(describe(error, comm.rank()).reason, refused=isinstance(error, UserError))
                    raise
            gc.collect()  # The next attempt builds its own network.


def _checkpoint_to_continue(
    plan: Plan, folder: RunFolder, checkpoints: CheckpointStore, missing: MissingImages, known: Miss | None
) -> Checkpoint | None:
    """Return the newest checkpoint that is whole and from before any outage, once it is known to be of this plan."""
    previous = checkpoints.newest_good()
    plan.compare_under_the_lock(previous.manifest if previous else None)

    def undo_any_outage() -> bool:
        missing.read()
        if plan.changes:  # The checkpoints before are of another training, and perhaps of other images.
            missing.forget()
        miss = known or missing.first_that_is_back()
        if miss:
            go_back(folder, checkpoints, missing, miss)
        return miss is not None

    if comm.json_from_first_rank(undo_any_outage):
        previous = checkpoints.newest_good()
        plan.compare_under_the_lock(previous.manifest if previous else None)
    if comm.rank() == 0:
        missing.keep_before(previous.manifest["step"] + 1 if previous else 0)
        if previous:
            folder.note_a_save()
    return previous


def _train(
    plan: Plan,
    folder: RunFolder,
    precision: Precision,
    cores: int,
    with_verdict: bool,
    stack: contextlib.ExitStack,
    missing: MissingImages,
    outage: Miss | None,
) -> Miss | None:
    """Train from the newest checkpoint, or from before an `outage`. Return the miss that shows a further one."""
    config = plan.config
    sampler = StepSampler(len(plan.splits.train), config.train.batch_size, config.seed, comm.rank(), comm.world_size())
    checkpoints = CheckpointStore(
        folder.checkpoints, config.checkpoint, config.distributed.timeout_s, on_save=folder.note_a_save
    )
    previous = _checkpoint_to_continue(plan, folder, checkpoints, missing, outage)
    resumed = previous is not None
    start = _starting_point(config, sampler, previous)
    if _has_finished(folder, start):
        log.info(f"The run in {folder.path} has already finished, at step {start.step}.")
        update_trackers(plan, folder, start.step)
        return None

    started_from = starting_checkpoint(config, previous.manifest if previous else None)
    try:
        assembly = assemble(plan, precision, cores, resumed)
    except CacheInterrupted as interruption:
        _stop_before_training(folder, start.step, str(interruption))
        return None
    details = {
        "config": config.stored(),
        **plan.identity,
        "started_from": started_from,
        "versions": versions(precision),
    }
    _introduce(plan, assembly.learner, start)
    if previous is not None:
        _resume(assembly, previous, details["versions"])
    checkpoints.find_best(resumed)

    monitor = open_monitor(plan, folder, start, resumed, stack)
    assembly.diagnostics.monitor = monitor
    if comm.rank() == 0:
        assembly.diagnostics.judge.open(folder, start.step)

    trainer = Trainer(
        config=config.train,
        progress=start,
        sampler=sampler,
        loader=assembly.loaders[0],
        learner=assembly.learner,
        diagnostics=assembly.diagnostics,
        monitor=monitor,
        skipped=SkippedImages(folder.skipped, assembly.loaders, config.data.max_bad_fraction),
        missing=missing,
        traces=folder.path / "profile",
        checkpoints=checkpoints,
        best_rule=assembly.best_rule,
        details=details,
    )
    try:
        reason = trainer.run()
    except Outage as found:
        return found.miss

    if comm.rank() == 0:
        _close_folder(folder, monitor, trainer.progress.step, reason)
        if with_verdict:
            for line in verdict(trainer, folder, reason):
                log.info(line)
    comm.barrier()  # A launcher may end all ranks once one has left.
    return None


def _stop_before_training(folder: RunFolder, step: int, stop_signal: str) -> None:
    if comm.rank() == 0:
        folder.set_status("stopped", step, stop_signal)
    log.info(f"Stopped by {stop_signal}. The same command goes on with the part of the teacher's cache that is done.")
    comm.barrier()


def _starting_point(config: Config, sampler: StepSampler, previous: Checkpoint | None) -> Progress:
    step = 0
    if previous is not None:
        step = previous.manifest["step"]
    return Progress(step, config.train.total_steps(sampler.steps_per_epoch), sampler.steps_per_epoch)


def _has_finished(folder: RunFolder, start: Progress) -> bool:
    """Return whether nothing is left to do. All ranks go by the status that rank 0 sees."""
    marked_finished = comm.rank() == 0 and folder.status().get("state") == "finished"
    return any(comm.largest(marked_finished)) and start.step >= start.total_steps


def _resume(assembly: Assembly, checkpoint: Checkpoint, versions_now: dict[str, str]) -> None:
    """Load the checkpoint, and warn of each library whose version has changed since it was written."""
    reader = TensorReader(checkpoint.folder, checkpoint.manifest)
    assembly.learner.load(reader)
    assembly.diagnostics.load(reader, checkpoint.manifest)
    log.info(f"Continuing from step {checkpoint.manifest['step']}.")
    for name, now in versions_now.items():
        before = checkpoint.manifest["versions"].get(name, now)
        if before != now:
            log.warning(f"{name} was {before} and is now {now}, so the last digits may differ from an unbroken run.")


def _require_shared(folder: RunFolder, timeout_s: float) -> None:
    """Refuse a folder that this rank cannot see, which would otherwise fail only at the first checkpoint.

    The other ranks also wait here until rank 0 has the lock.
    """
    comm.barrier()
    deadline = shared_folder_deadline(timeout_s)
    while not folder.was_locked():
        if time.monotonic() > deadline:
            raise UserError(
                f"Rank {comm.rank()} cannot see run.dir={str(folder.path)!r}.\n"
                "Choose a folder on a file system that all nodes share."
            )
        time.sleep(0.5)


def _close_folder(folder: RunFolder, monitor: SilentMonitor, step: int, reason: str | None) -> None:
    """Close the monitor's files, and then write the status. `reason` is what stopped an unfinished run."""
    state = "stopped"
    if reason is None:
        state = "finished"
    monitor.close()
    folder.set_status(state, step, reason)


def _introduce(plan: Plan, learner: Learner, start: Progress) -> None:
    """Log what is about to be trained, and the warnings of the plan."""
    config = plan.config
    splits = plan.splits
    precision = learner.engine.precision
    parameters = sum(weight.numel() for weight in learner.method.backbone.parameters())
    classes = " without labels"
    if splits.train.classes:
        classes = f" in {len(splits.train.classes)} classes"
    held_out = "no validation"
    if splits.val is not None:
        held_out = f"{len(splits.val):,} for validation"
    log.info(f"{config.loss.name} on {config.model.name} ({parameters / 1e6:.1f}M parameters) in {config.run.dir}")
    log.info(f"{len(splits.train):,} images{classes}, {held_out}; views of {config.data.size} pixels")
    for line in describe_bands(config.data):
        log.info(line)
    log.info(
        f"{start.total_steps:,} steps of {config.train.batch_size} images; "
        f"{config.optim.name} at {config.optim.lr:.3g}; "
        f"{config.distributed.name} on {comm.world_size()} x {precision.device.type} in {precision.name}"
    )
    if plan.teacher:
        log.info(f"The teacher: {plan.teacher.report}")
    if config.adapt.enabled:
        log.info(what_trains(config.adapt, learner.method, start.total_steps))
    if config.train.steps is not None and config.train.steps in (config.adapt.least_steps, config.adapt.most_steps):
        log.info(f"{config.train.epochs} epochs would be too short or too long. Set train.steps for another length.")
    evaluated = learner.method.evaluated
    if evaluated != "backbone":
        log.info(f"Validation, evaluation and export use the network `{evaluated}`, not the student.")
    for warning in plan.warnings:
        log.warning(warning)
    group = plan.identity["batch_norm"]
    if group and group["images"] < config.train.batch_size:
        cause = "ranks x train.micro_batch_size"
        if group["groups"] > 1:
            cause = "distributed.sync_batchnorm=false"
        log.warning(
            f"BatchNorm normalises {group['images']} images at a time ({cause}), not the whole batch. "
            "The result depends on that group."
        )
