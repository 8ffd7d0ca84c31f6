"""Sends each metric and picture to the console, metrics.jsonl, TensorBoard and the trackers."""

import contextlib
import logging
import math
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.monitor.config import MonitorConfig
from sslrun.monitor.console import ProgressDisplay
from sslrun.monitor.history import History
from sslrun.monitor.metrics import TRAIN_LOSS, VAL_LOSS, VALIDATION_LINE
from sslrun.monitor.projector import Sample, neighbour_grid, tiled, write_projector
from sslrun.monitor.tensorboard import TensorBoardWriter
from sslrun.monitor.trackers.trackers import Trackers
from sslrun.run_folder import RunFolder
from sslrun.schedules import Progress

log = logging.getLogger(__name__)

_STATUS_TIME_SHARE = 0.005
"""The most of a run's time that goes into rewriting status.json, which is slow on a network file system."""
_LONGEST_STATUS_PAUSE_S = 10


class SilentMonitor:
    """The interface of a monitor. It shows nothing, which is right for every rank but the first."""

    def show_views(self, views: list[Tensor], step: int) -> None:
        """Show views with values in [0, 1], one row for each view and one column for each image."""

    def show_sample(self, sample: Sample, step: int) -> None:
        """Show the sample's nearest neighbours, and its features in the projector."""

    def show_patches(self, images: Tensor, colours: list[Tensor], step: int) -> None:
        """Show a row of images with values in [0, 1], above a row for each uint8 [images, 3, rows, columns]."""

    def show_spectrum(self, shares: Tensor, step: int) -> None:
        """Show each principal direction's share of the variance."""

    def step_done(self) -> None:
        """Advance the progress bar."""

    def training(self, progress: Progress, values: dict[str, float]) -> None:
        """Record and show the metrics of a training step."""

    def write_status(self, step: int) -> None:
        """Write the step to status.json."""

    def validation(self, step: int, values: dict[str, float]) -> None:
        """Record and show the metrics of a validation."""

    def record(self, step: int, values: dict[str, float]) -> None:
        """Record metrics without showing them on the console."""

    def validation_of(self, step: int) -> dict[str, float]:
        """Return the recorded metrics of this step's validation, if there was one."""
        return {}

    def series(self, key: str) -> dict[int, float]:
        """Return a metric's values so far, by step."""
        return {}

    def flush(self) -> None:
        """Put what has been recorded on the disk."""

    def close(self) -> None:
        """Close the files and remove the progress bar."""


class Monitor(SilentMonitor):
    def __init__(
        self,
        config: MonitorConfig,
        folder: RunFolder,
        start: Progress,
        resumed: bool,
        batch_size: int,
        trackers: Trackers,
    ) -> None:
        self._config = config
        self._folder = folder
        self._trackers = trackers
        first_new_step = 0
        if resumed:
            first_new_step = start.step + 1
        self._history = History(folder.metrics, first_new_step)
        self._tensorboard = TensorBoardWriter(folder.tensorboard, first_new_step)
        self._display = ProgressDisplay(start, batch_size)
        self._next_status_time = 0.0

    def show_config(self, text: str, hyperparameters: dict[str, Any], step: int) -> None:
        self._tensorboard.add_config(text, step)
        if self._config.hyperparameters:
            self._tensorboard.add_hyperparameters(hyperparameters, step)

    def show_views(self, views: list[Tensor], step: int) -> None:
        self._show_picture("views", _sheet([255 * view.float() for view in views]), step)

    def show_patches(self, images: Tensor, colours: list[Tensor], step: int) -> None:
        self._show_picture("patches", _sheet([255 * images, *colours]), step)

    def show_sample(self, sample: Sample, step: int) -> None:
        if self._config.neighbours:
            self._show_picture("neighbours", neighbour_grid(sample), step)
        if self._config.projector:
            write_projector(self._folder.tensorboard, sample, step)

    def _show_picture(self, name: str, pixels: Tensor, step: int) -> None:
        self._tensorboard.add_picture(name, pixels, step)
        self._trackers.add_picture(name, pixels.permute(1, 2, 0).numpy(), step)

    def show_spectrum(self, shares: Tensor, step: int) -> None:
        self._tensorboard.add_spectrum(shares, step)

    def step_done(self) -> None:
        self._display.advance()

    def training(self, progress: Progress, values: dict[str, float]) -> None:
        self.record(progress.step, values)
        self._display.show(progress, values[TRAIN_LOSS.key], values["speed/images_per_s"])
        self._trackers.show_warnings()
        if time.monotonic() >= self._next_status_time:
            self.write_status(progress.step)

    def write_status(self, step: int) -> None:
        start = time.monotonic()
        self._folder.set_status("running", step)
        seconds = time.monotonic() - start
        self._next_status_time = start + min(seconds / _STATUS_TIME_SHARE, _LONGEST_STATUS_PAUSE_S)

    def validation(self, step: int, values: dict[str, float]) -> None:
        if values:
            # One row holds all of it, so that a resumed run finds it whole or not at all.
            self.record(step, values)
            log.info(_validation_line(step, values))
        self._tensorboard.flush()

    def validation_of(self, step: int) -> dict[str, float]:
        for row in self._history.rows:
            if row["step"] == step and any(metric.key in row for metric in VALIDATION_LINE):
                return row
        return {}

    def record(self, step: int, values: dict[str, float]) -> None:
        # JSON has no infinity, which is the gradient norm of a step that fp16 skips.
        finite = {key: value for key, value in values.items() if math.isfinite(value)}
        if finite:
            self._history.append(step, finite)
            self._tensorboard.add_metrics(finite, step)

    def series(self, key: str) -> dict[int, float]:
        return self._history.series(key)

    def flush(self) -> None:
        self._history.flush()
        self._tensorboard.flush()

    def close(self) -> None:
        for part in (self._display, self._history, self._tensorboard):
            with contextlib.suppress(OSError):  # Already raised by the write that failed.
                part.close()


def _sheet(rows: list[Tensor]) -> Tensor:
    """Return one uint8 picture of rows [images, 3, height, width] with values up to 255, all at the first's size."""
    side = max(rows[0].shape[-1], 96)
    resized = [F.interpolate(row.float().cpu(), (side, side)) for row in rows]
    framed = F.pad(torch.stack(resized), (2,) * 4, value=255)
    return tiled(framed).clamp(0, 255).to(torch.uint8)


def _validation_line(step: int, values: dict[str, float]) -> str:
    subject = "features"
    if VAL_LOSS.key in values:
        subject = "validation"
    measured = [metric for metric in VALIDATION_LINE if metric.key in values]
    parts = [f"{metric.label} {metric.format(values[metric.key])}" for metric in measured]
    return f"step {step}, {subject}: {', '.join(parts)}"
