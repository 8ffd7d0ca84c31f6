"""Sends each figure to the console, metrics.jsonl and TensorBoard."""

import contextlib
import logging
import math
import textwrap

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from sslrun.monitor.console import ProgressDisplay
from sslrun.monitor.history import History
from sslrun.run_folder import RunFolder
from sslrun.schedules import Progress

log = logging.getLogger(__name__)


class SilentMonitor:
    """What every rank but the first has."""

    def show_views(self, views: list[Tensor], step: int) -> None: ...

    def step_done(self) -> None: ...

    def training(self, progress: Progress, values: dict[str, float]) -> None: ...

    def validation(self, step: int, values: dict[str, float]) -> None: ...

    def series(self, key: str) -> dict[int, float]:
        """A figure's values so far, by step."""
        return {}

    def flush(self) -> None: ...

    def close(self) -> None: ...


class Monitor(SilentMonitor):
    def __init__(self, folder: RunFolder, start: Progress, resumed: bool, batch_size: int, config: str) -> None:
        self._folder = folder
        self._history = History(folder.metrics, start.step if resumed else None)
        # TensorBoard drops what earlier invocations logged from `purge_step` on.
        self._board = SummaryWriter(str(folder.tensorboard), purge_step=start.step + resumed, flush_secs=20)
        # Indented, it is a Markdown code block whatever it holds.
        self._board.add_text("config", textwrap.indent(config, "    "), start.step)
        self._display = ProgressDisplay(start, batch_size)

    def show_views(self, views: list[Tensor], step: int) -> None:
        """One row a view and one column an image, from values in [0, 1]."""
        side = max(views[0].shape[-1], 96)
        tiles = [F.pad(F.interpolate(view.float().cpu(), (side, side)), (2,) * 4, value=1) for view in views]
        self._board.add_image("views", torch.cat([torch.cat(list(row), dim=2) for row in tiles], dim=1), step)

    def step_done(self) -> None:
        self._display.advance()

    def training(self, progress: Progress, values: dict[str, float]) -> None:
        self._record(progress.step, values)
        self._display.show(progress, values["train/loss"], values["speed/images_per_s"])
        self._folder.set_status("running", progress.step)

    def validation(self, step: int, values: dict[str, float]) -> None:
        self._record(step, values)
        knn = f", kNN top-1 {values['val/knn_top1']:.2f}%" if "val/knn_top1" in values else ""
        log.info(f"step {step}, validation: loss {values['val/loss']:.4f}{knn}")
        self._board.flush()

    def series(self, key: str) -> dict[int, float]:
        return self._history.series(key)

    def flush(self) -> None:
        self._history.flush()
        self._board.flush()

    def close(self) -> None:
        for part in (self._display, self._history, self._board):
            with contextlib.suppress(OSError):  # Already raised by the write that failed.
                part.close()

    def _record(self, step: int, values: dict[str, float]) -> None:
        # JSON has no infinity, which is the gradient norm of a step that fp16 skips.
        values = {key: value for key, value in values.items() if math.isfinite(value)}
        self._history.append(step, values)
        for key, value in values.items():
            self._board.add_scalar(key, value, step)
