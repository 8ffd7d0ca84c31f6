"""Everything that looks at the features while they are trained. It changes nothing of the training."""

import dataclasses
import json
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sslrun import comm
from sslrun.checkpoint.manifest import Manifest
from sslrun.checkpoint.tensors import TensorReader
from sslrun.evaluation import alarm
from sslrun.evaluation.batches import BetweenBatches
from sslrun.evaluation.config import EvalConfig
from sslrun.evaluation.health import health, spectrum
from sslrun.evaluation.inspection import Inspector
from sslrun.evaluation.online_probe import OnlineProbe
from sslrun.evaluation.validation import Validator
from sslrun.monitor.config import MonitorConfig
from sslrun.monitor.monitor import SilentMonitor
from sslrun.monitor.sample import Sample
from sslrun.pieces import Piece
from sslrun.schedules import Progress

log = logging.getLogger(__name__)

Figures = dict[str, float]

_SPECTRUM_POINTS = (1, 4, 16, 64, 256, 1024)


@dataclass
class Watch:
    """All ranks make the same calls and get the same answers."""

    config: MonitorConfig
    schedule: EvalConfig
    monitor: SilentMonitor
    validator: Validator | None
    inspector: Inspector | None
    probe: OnlineProbe | None
    alarm: alarm.CollapseAlarm | None

    def follow(self, features: Tensor | None, labels: Tensor, progress: Progress) -> bool:
        """Takes the features of the step that began at `progress`. Returns whether a collapse is to stop the run."""
        if features is None:
            if self.probe or self.alarm:
                log.warning("This method's outputs have no `features`, so there is no probe and no collapse alarm.")
            self.probe = self.alarm = None
            return False
        if self.probe:
            self.probe.learn(features, labels, progress)
        step = progress.step + 1
        if self.alarm is None or (step > 1 and step % self.config.alarm_every):
            return False
        # The first images of the global batch, on any number of ranks.
        batch = comm.gather(features[: math.ceil(alarm.IMAGES / comm.world_size())])[: alarm.IMAGES]
        figures = _from_first_rank(lambda: health(batch.cpu()))
        if news := self.alarm.check(figures, step):
            log.warning(news)
        logged = {f"health/batch_{key}": value for key, value in figures.items()}
        self.monitor.record(step, {**logged, "health/alarm": int(self.alarm.ringing)})
        return self.alarm.ringing and self.config.alarm == "stop"

    def training_figures(self) -> Figures:
        return {"train/probe_top1": self.probe.accuracy()} if self.probe else {}

    def review_due(self, progress: Progress) -> bool:
        step, total, steps_per_epoch = dataclasses.astuple(progress)
        if self.validator is None and self.inspector is None:
            return False
        return step == total or step % self.schedule.interval(total, steps_per_epoch) == 0

    def reviewed(self, step: int) -> Figures:
        """What an earlier invocation's review of this step found, if it got to the end."""
        return _from_first_rank(lambda: self.monitor.review_of(step))

    def review(self, progress: Progress, between_batches: BetweenBatches) -> Figures:
        """Validates, inspects the sample, and reports both."""
        probe = self.probe if progress.step else None
        figures = self.validator(progress, between_batches, probe) if self.validator else {}
        sample = self.inspector(between_batches) if self.inspector else None
        return _from_first_rank(lambda: self._report(progress.step, figures, sample))

    def _report(self, step: int, figures: Figures, sample: Sample | None) -> Figures:
        if sample is not None and len(sample.features) > 1:
            self.monitor.show_sample(sample, step)
            if self.config.health:
                shares = spectrum(sample.features)
                self.monitor.show_spectrum(shares, step)
                figures |= {f"health/{key}": value for key, value in health(sample.features).items()}
                figures |= {f"spectrum/top_{k}": float(shares[:k].sum()) for k in _SPECTRUM_POINTS if k < len(shares)}
        self.monitor.review(step, figures)
        return figures

    def state(self) -> tuple[dict[str, Piece], dict[str, Any]]:
        """For a checkpoint's tensors, and for its manifest."""
        tensors = self.probe.state() if self.probe else {}
        pieces = {f"probe/{name}": Piece.replicated(tensor) for name, tensor in tensors.items()}
        return pieces, {"alarm": dataclasses.asdict(self.alarm)} if self.alarm else {}

    def load(self, reader: TensorReader, manifest: Manifest) -> None:
        """A part that the checkpoint lacks, or has for other classes, starts afresh."""
        pieces, _ = self.state()
        if all(reader.shapes.get(name) == piece.shape for name, piece in pieces.items()):
            for name, piece in pieces.items():
                reader.fill(name, piece)
        if self.alarm and "alarm" in manifest:
            self.alarm = alarm.CollapseAlarm(**manifest["alarm"])


def _from_first_rank(produce: Callable[[], Figures]) -> Figures:
    """Decisions hang on these figures, and different processors may round differently."""
    return json.loads(comm.from_first_rank(lambda: json.dumps(produce()).encode()))
