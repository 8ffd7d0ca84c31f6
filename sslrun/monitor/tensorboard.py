"""Writes a run's curves, pictures, config and hyperparameters for TensorBoard."""

import textwrap
import threading
from pathlib import Path
from typing import Any

from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from sslrun.monitor.metrics import MAIN_CURVES
from sslrun.monitor.projector import printable

# TensorBoard sorts everything by name. It opens only the first groups of charts, and its HParams table starts with
# five settings and five metrics. So what matters most is written a second time, under a name that sorts first.
_FIRST_CHARTS = {metric.key: f"curves/{metric.key.partition('/')[2]}" for metric in MAIN_CURVES}
_FIRST_COLUMNS = {
    "train.batch_size": "Batch size",
    "optim.lr": "Learning rate",
    "loss.name": "Method",
    "model.name": "Model",
}


def plain_value(value: Any) -> bool | int | float | str:
    """Return a setting's value as a number or as one line of text."""
    if isinstance(value, bool | int | float):
        return value
    return printable(str(value))


def _unless_of_the_writer(failure: threading.ExceptHookArgs) -> None:
    """Show a thread's error. That of TensorBoard's writer is raised again by the next call, and reported then."""
    if not type(failure.thread).__module__.startswith("tensorboard."):
        threading.__excepthook__(failure)


class TensorBoardWriter:
    def __init__(self, logdir: Path, first_step: int) -> None:
        """Open a new event file. TensorBoard drops what earlier ones hold from `first_step` on."""
        threading.excepthook = _unless_of_the_writer
        self._writer = SummaryWriter(str(logdir), purge_step=first_step, flush_secs=20)

    def add_config(self, text: str, step: int) -> None:
        # Indented, it is a Markdown code block whatever it holds.
        self._writer.add_text("config", textwrap.indent(text, "    "), step)

    def add_hyperparameters(self, settings: dict[str, Any], step: int) -> None:
        columns = {key: plain_value(value) for key, value in settings.items() if value is not None}
        for key, name in _FIRST_COLUMNS.items():
            columns[name] = columns[key]
        assert self._writer.file_writer is not None
        # torch's `add_hparams` would add a second run, and give a sweep the columns of only one of its jobs.
        # Without an id, the table's row is named after the run.
        self._writer.file_writer.add_summary(hparams_pb(columns, trial_id=""), step)

    def add_metrics(self, values: dict[str, float], step: int) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, step)
            if key in _FIRST_CHARTS:
                self._writer.add_scalar(_FIRST_CHARTS[key], value, step)

    def add_picture(self, name: str, picture: Tensor, step: int) -> None:
        self._writer.add_image(name, picture, step)

    def add_spectrum(self, shares: Tensor, step: int) -> None:
        if shares.isfinite().all():
            self._writer.add_histogram("spectrum/log10_share", shares.clamp(min=1e-10).log10(), step, bins=30)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
