"""The training loop. Every rank runs it, and the ranks agree before each validation, save and stop."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sslrun.checkpoint.best import BestRule, Score
from sslrun.checkpoint.outage import MissingImages, Outage
from sslrun.checkpoint.store import CheckpointStore
from sslrun.data.batch import Batch
from sslrun.data.loading.loader import Loader
from sslrun.data.loading.unreadable import SkippedImages
from sslrun.data.sampler import StepSampler
from sslrun.diagnostics.diagnostics import Diagnostics
from sslrun.errors import RunError, UserError
from sslrun.monitor.monitor import SilentMonitor
from sslrun.monitor.profiler import Tracer
from sslrun.monitor.speed import Speedometer
from sslrun.runtime import comm
from sslrun.runtime.free_cores import ThreadCount, gains_from_fewer_threads
from sslrun.runtime.hardware import peak_memory_bytes
from sslrun.runtime.processes import control
from sslrun.runtime.rank_sync import agree_later, agree_now
from sslrun.schedules import Progress
from sslrun.training.config import TrainConfig
from sslrun.training.epochs import begin_epoch
from sslrun.training.learner import Learner, StepResult
from sslrun.training.outage_watch import OutageWatch

_EXAMPLE_IMAGES = 8


class _Stop(Exception):
    """Raised on all ranks at the same point: save and end. The message is the reason."""


class _Flags(NamedTuple):
    """What one rank may notice and all must act on. Each flag is the largest of any rank."""

    save: int
    unreadable: int
    alarm_may_stop: int


@dataclass(kw_only=True)
class Trainer:
    """Takes steps from `progress` on, and decides between them when to log, validate, save and stop."""

    config: TrainConfig
    progress: Progress

    # What takes a step.
    sampler: StepSampler
    loader: Loader
    learner: Learner

    # What watches the steps.
    diagnostics: Diagnostics
    monitor: SilentMonitor
    skipped: SkippedImages
    missing: MissingImages
    traces: Path
    """The folder for the profiler's traces."""

    # What saves them.
    checkpoints: CheckpointStore
    best_rule: BestRule
    details: dict[str, Any]
    """What a checkpoint's manifest says about the run."""

    def __post_init__(self) -> None:
        self.saved_step = self.progress.step
        self._loss: Tensor | None = None
        self._data_error: UserError | None = None
        self._outages = OutageWatch(self.skipped, self.missing, self.checkpoints)
        self._speed = Speedometer(self.learner.engine.precision.device)

    def run(self) -> str | None:
        """Train to the end of the schedule, or return the reason for stopping earlier.

        Raise `Outage` if images that were replaced are back, so that the steps since must be taken again.
        """
        reason = None
        try:
            # A run that stopped during a validation, or before it had saved the best, makes up for it.
            figures = self.diagnostics.validated(self.progress.step)
            if figures:
                self._keep_if_best(figures)
                self._stop_if_worse()
            else:
                self._validate_if_due()
            self._train()
            self._outages.look(self.progress)
        except _Stop as stop:
            reason = str(stop)
        except (RunError, Outage):
            self.checkpoints.wait()
            raise
        self._save()
        self.checkpoints.wait()
        if self._data_error:
            raise self._data_error
        if reason is None:
            self._outages.finish()
        return reason

    def _train(self) -> None:
        first = self.progress.step
        total = self.progress.total_steps
        steps = range(first, min(total, self.config.stop_at or total))
        precision = self.learner.engine.precision
        tracer = Tracer(self.traces, self.config.profile, steps, precision.device)
        threads = ThreadCount(may_change=gains_from_fewer_threads(precision) and not self.config.deterministic)
        batches = self.loader.augmented(self.sampler, steps, replace=True, total_steps=total)
        with contextlib.closing(batches), contextlib.closing(tracer), contextlib.closing(threads):
            for step in steps:
                if step % self.progress.steps_per_epoch == 0:
                    begin_epoch(self.learner, self.loader, self.sampler, self.config, self.progress, self._agree)
                threads.follow_load()
                with tracer.step(step):
                    stop_signal, flags = self._step(batches, is_first=step == first)
                if tracer.complete:
                    with self._speed.paused():
                        self.monitor.record(step + 1, tracer.close())
                self._stop_if_needed(stop_signal, flags.unreadable, may_stop=step + 1 < total, clean_step=step)
                if flags.save:
                    self._outages.look(self.progress)
                    self._save()
                self._validate_if_due()
                if flags.alarm_may_stop and step + 1 < total and self.diagnostics.alarm_rings():
                    raise _Stop("monitor.alarm")
        if self.progress.step < total:
            raise _Stop("train.stop_at")

    def _step(self, batches: Iterator[Batch], is_first: bool) -> tuple[str | None, _Flags]:
        """Train on the next batch, and return the stop signal and the flags of all ranks.

        The batch's views and outputs are freed on return, before another is loaded.
        """
        step = self.progress.step + 1
        logs = step in (1, self.progress.total_steps) or step % self.config.log_every == 0
        with self._speed.loading(self.config.batch_size):
            batch = next(batches)
        if is_first:
            self._before_first_step(batch)
        # The flags travel between the hosts while the step runs, so no rank waits for them.
        own_flags = _Flags(
            save=self.checkpoints.due(step),
            unreadable=self.skipped.pending,
            alarm_may_stop=self.diagnostics.alarm_may_stop(step),
        )
        wait_for_agreement = agree_later(*own_flags)
        result = self.learner.step(batch, self.progress, measure_norm=logs)
        self.diagnostics.follow(result.outputs, batch.labels, self.progress)
        self._loss = result.loss
        self.progress = dataclasses.replace(self.progress, step=step)
        self.monitor.step_done()
        if logs:
            self._log(result)
        agreement = wait_for_agreement()
        return agreement.stop_signal, _Flags(*agreement.flags)

    def _before_first_step(self, batch: Batch) -> None:
        with self._speed.paused():
            views = [self.loader.augmenter.pictures(view) for view in batch[:_EXAMPLE_IMAGES].views]
            self.monitor.show_views(views, self.progress.step)
            self.learner.backprop.rehearse(batch, self.progress)

    def _agree(self, may_stop: bool = True) -> None:
        """Ask all ranks whether to stop and wait for the answer, as is done outside the steps."""
        agreement = agree_now(self.skipped.pending)
        self._stop_if_needed(agreement.stop_signal, agreement.flags[0], may_stop, clean_step=self.progress.step)

    def _stop_if_needed(self, stop_signal: str | None, unreadable: int, may_stop: bool, clean_step: int) -> None:
        """Raise `_Stop` after a signal, or once too many images are unreadable.

        `clean_step` is the last step whose weights the newly unreadable images have not affected.
        """
        self.checkpoints.poll()
        if unreadable:
            self._data_error = self._outages.collect(clean_step, self.saved_step)
            if self._data_error:
                raise _Stop
        if stop_signal and may_stop:
            raise _Stop(stop_signal)

    def _log(self, result: StepResult) -> None:
        assert result.grad_norm is not None
        # Between the devices, which on many ranks is much quicker than between the hosts.
        own_peak = torch.tensor(peak_memory_bytes(result.loss.device), device=result.loss.device)
        peak_memory = int(comm.stack(own_peak).max())
        values = {
            "train/loss": self._finite_loss(result.loss),
            "train/lr": result.lr,
            "train/grad_norm": float(result.grad_norm),
            **self.diagnostics.training_figures(),
            **self._speed.read(),
            "memory/peak_mib": peak_memory / 2**20,
        }
        if self.learner.loss_scale:
            values["train/loss_scale"] = float(self.learner.loss_scale.scale)
        self.monitor.training(self.progress, values)

    def _validate_if_due(self) -> None:
        if not self.diagnostics.validation_due(self.progress):
            return
        with self._speed.paused():
            self._catch_up()
            figures = self.diagnostics.validate(self.progress, between_batches=self._between_validation_batches)
        self._keep_if_best(figures)
        self._stop_if_worse()
        self._agree(may_stop=self.progress.step < self.progress.total_steps)

    def _between_validation_batches(self) -> None:
        self._outages.note(self.diagnostics.take_missing_pairs(), self.progress.step, self.saved_step)
        self._agree()

    def _keep_if_best(self, figures: dict[str, float]) -> None:
        score = self.best_rule.score(self.progress.step, figures)
        if score and score.beats(self.checkpoints.best):
            self._write(score)

    def _stop_if_worse(self) -> None:
        if self.diagnostics.too_bad_to_continue(self.progress):
            raise _Stop("monitor.worse")

    def _save(self) -> None:
        if self.saved_step != self.progress.step:
            self._write()
            self.saved_step = self.progress.step

    def _write(self, best: Score | None = None) -> None:
        """Start to write a checkpoint, unless the state is not finite. With a score, it is the best one."""
        with self._speed.paused(), torch.no_grad():
            self._catch_up()
            if self._loss is not None:
                self._finite_loss(self._loss)
            if any(comm.largest(not self.learner.is_finite())):
                raise self._diverged("A weight or a statistic")
            self.monitor.flush()
            tensor_shards, details = self.diagnostics.state()
            self.checkpoints.save(
                self.progress.step, self.learner.state() | tensor_shards, self.details | details, best
            )
        control.beat()

    def _catch_up(self) -> None:
        """Do what the steps have put off, before the run pauses."""
        self.diagnostics.update_alarm(wait=True)
        self.monitor.write_status(self.progress.step)

    def _finite_loss(self, own_loss: Tensor) -> float:
        loss = float(comm.mean(own_loss))
        if not math.isfinite(loss):
            raise self._diverged("The loss")
        return loss

    def _diverged(self, what: str) -> RunError:
        if self.saved_step:
            kept = f"The checkpoint of step {self.saved_step} is untouched."
        elif self.checkpoints.best:
            kept = f"Only the best checkpoint, of step {self.checkpoints.best.step}, was saved."
        else:
            kept = "Nothing was saved."
        return RunError(
            f"{what} is not finite at step {self.progress.step}. {kept}\n"
            "Try a lower optim.lr, optim.clip_norm=1, or train.precision=fp32."
        )
