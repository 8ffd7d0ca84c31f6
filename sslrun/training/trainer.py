"""The training loop. Every rank runs it, and the ranks agree before each validation, save and stop."""

import contextlib
import dataclasses
import math
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sslrun import comm
from sslrun.checkpoint.best import Score
from sslrun.checkpoint.store import CheckpointStore
from sslrun.data.batch import Batch
from sslrun.data.loader import Loader
from sslrun.data.sampler import StepSampler
from sslrun.errors import RunError, UserError
from sslrun.hardware import peak_memory_bytes
from sslrun.monitor.monitor import SilentMonitor
from sslrun.monitor.skipped import SkippedImages
from sslrun.monitor.speed import Speedometer
from sslrun.monitor.trace import Tracer
from sslrun.processes import control
from sslrun.schedules import Progress
from sslrun.training.config import TrainConfig
from sslrun.training.learner import Learner, StepResult
from sslrun.training.watch import Watch

_EXAMPLE_IMAGES = 8


class _Stop(Exception):
    """Raised on all ranks at the same point: save and end. The message is the reason."""


@dataclass
class Trainer:
    config: TrainConfig
    learner: Learner
    loader: Loader
    sampler: StepSampler
    watch: Watch
    checkpoints: CheckpointStore
    best_metric: str | None
    traces: Path
    monitor: SilentMonitor
    skipped: SkippedImages
    details: dict[str, Any]
    """What a checkpoint's manifest says about the run."""
    progress: Progress

    def __post_init__(self) -> None:
        self.saved_step = self.progress.step
        self._result: StepResult | None = None
        self._data_error: UserError | None = None
        self._speed = Speedometer(self.learner.engine.precision.device)

    def run(self) -> str | None:
        """Train to the end of the schedule, or return the reason for stopping earlier."""
        reason = None
        try:
            # A run that stopped during a review, or before it had saved the best, makes up for it.
            if figures := self.watch.reviewed(self.progress.step):
                self._keep_if_best(figures)
            else:
                self._review_if_due()
            self._train()
        except _Stop as stop:
            reason = str(stop)
        except RunError:
            self.checkpoints.wait()
            raise
        self._save()
        self.checkpoints.wait()
        if self._data_error:
            raise self._data_error
        return reason

    def _train(self) -> None:
        first, total = self.progress.step, self.progress.total_steps
        steps = range(first, min(total, self.config.stop_at or total))
        tracer = Tracer(self.traces, self.config.profile, steps, self.learner.engine.precision.device)
        batches = self.loader.augmented(self.sampler, steps, replace=True, total_steps=total)
        with contextlib.closing(batches), contextlib.closing(tracer):
            for step in steps:
                logs = step + 1 in (1, total) or (step + 1) % self.config.log_every == 0
                with tracer.step(step):
                    with self._speed.loading(self.config.batch_size):
                        batch = next(batches)
                    if step == first:
                        self._before_first_step(batch)
                    self._result = self.learner.step(batch, self.progress, measure_norm=logs)
                    collapsed = self.watch.follow(self._result.outputs, batch.labels, self.progress)
                    del batch  # Frees its memory for the next.
                self.progress = dataclasses.replace(self.progress, step=step + 1)
                self.monitor.step_done()
                if tracer.complete:
                    with self._speed.paused():
                        self.monitor.record(step + 1, tracer.close())
                if logs:
                    self._log(self._result)
                if self._agree(self.checkpoints.due(step + 1), may_stop=step + 1 < total):
                    self._save()
                self._review_if_due()
                if collapsed and step + 1 < total:
                    raise _Stop("monitor.alarm")
        if self.progress.step < total:
            raise _Stop("train.stop_at")

    def _before_first_step(self, batch: Batch) -> None:
        with self._speed.paused():
            views = [self.loader.augmenter.restore(view) for view in batch[:_EXAMPLE_IMAGES].views]
            self.monitor.show_views(views, self.progress.step)
            self.learner.backprop.rehearse(batch, self.progress)

    def _agree(self, save_due: bool = False, may_stop: bool = True) -> bool:
        """Share what each rank has noticed. Returns whether any of them wants a checkpoint."""
        control.beat()
        self.checkpoints.poll()
        stop_signal, save, skipped = comm.largest(control.signal, save_due, self.skipped.pending)
        if skipped and (error := self.skipped.collect()):
            self._data_error = error
            raise _Stop
        if stop_signal and may_stop:
            raise _Stop(signal.Signals(stop_signal).name)
        return bool(save)

    def _log(self, result: StepResult) -> None:
        assert result.grad_norm is not None
        (peak_memory,) = comm.largest(peak_memory_bytes(self.learner.engine.precision.device))
        values = {
            "train/loss": self._finite_loss(result),
            "train/lr": result.lr,
            "train/grad_norm": float(result.grad_norm),
            **self.watch.training_figures(),
            **self._speed.read(),
            "memory/peak_mib": peak_memory / 2**20,
        }
        if self.learner.loss_scale:
            values["train/loss_scale"] = float(self.learner.loss_scale.scale)
        self.monitor.training(self.progress, values)

    def _review_if_due(self) -> None:
        if not self.watch.review_due(self.progress):
            return
        with self._speed.paused():
            figures = self.watch.review(self.progress, between_batches=self._agree)
        self._keep_if_best(figures)
        self._agree(may_stop=self.progress.step < self.progress.total_steps)

    def _keep_if_best(self, figures: dict[str, float]) -> None:
        if self.progress.step and self.best_metric in figures:
            score = Score(self.best_metric, figures[self.best_metric], self.progress.step)
            if score.beats(self.checkpoints.best):
                self._write(score)

    def _save(self) -> None:
        if self.saved_step != self.progress.step:
            self._write()
            self.saved_step = self.progress.step

    def _write(self, best: Score | None = None) -> None:
        with self._speed.paused(), torch.no_grad():
            if self._result is not None:
                self._finite_loss(self._result)
            if any(comm.largest(not self.learner.is_finite())):
                raise self._diverged("A weight or a statistic")
            self.monitor.flush()
            pieces, details = self.watch.state()
            self.checkpoints.save(self.progress.step, self.learner.state() | pieces, self.details | details, best)
        control.beat()

    def _finite_loss(self, result: StepResult) -> float:
        loss = float(comm.mean(result.loss))
        if not math.isfinite(loss):
            raise self._diverged("The loss")
        return loss

    def _diverged(self, what: str) -> RunError:
        kept = f"The checkpoint of step {self.saved_step} is untouched." if self.saved_step else "Nothing was saved."
        if (best := self.checkpoints.best) and not self.saved_step:
            kept = f"Only the best checkpoint, of step {best.step}, was saved."
        return RunError(
            f"{what} is not finite at step {self.progress.step}. {kept}\n"
            "Try a lower optim.lr, optim.clip_norm=1, or train.precision=fp32."
        )
