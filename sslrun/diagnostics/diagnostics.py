"""Runs the probe, the collapse alarm, the validations and their judge. None of them changes the training."""

import dataclasses
import logging
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sslrun.checkpoint.manifest import Manifest
from sslrun.checkpoint.tensors import TensorReader
from sslrun.data.loading.unreadable import Skip
from sslrun.diagnostics.background_signs import BackgroundSigns
from sslrun.diagnostics.collapse_alarm import DIMENSIONS, IMAGES, CollapseAlarm
from sslrun.diagnostics.feature_sample import FeatureSampler
from sslrun.diagnostics.findings import Findings, ImageResults
from sslrun.diagnostics.judge import FEATURES, Judge
from sslrun.diagnostics.leave_one_out import LeaveOneOut
from sslrun.diagnostics.online_probe import OnlineProbe
from sslrun.diagnostics.patch_features import MaskScorer, PatchSample, PatchSampler
from sslrun.diagnostics.teacher_scores import TeacherScores
from sslrun.diagnostics.validation import Validator
from sslrun.evaluation.batches import BetweenBatches
from sslrun.evaluation.config import EvalConfig
from sslrun.evaluation.health import health, spectrum
from sslrun.evaluation.patches.colours import principal_colours
from sslrun.methods.base import Outputs
from sslrun.monitor.config import MonitorConfig
from sslrun.monitor.metrics import TRAIN_PROBE
from sslrun.monitor.monitor import SilentMonitor
from sslrun.monitor.projector import Sample
from sslrun.runtime import comm
from sslrun.runtime.tensor_shard import TensorShard
from sslrun.schedules import Progress

log = logging.getLogger(__name__)

Metrics = dict[str, float]

_SPECTRUM_POINTS = (1, 4, 16, 64, 256, 1024)
_COLOURS = "patch_colours"


@dataclass(kw_only=True)
class Diagnostics:
    """All ranks make the same calls, and rank 0 judges for them, since processors may round differently."""

    config: MonitorConfig
    schedule: EvalConfig
    monitor: SilentMonitor
    validator: Validator | None
    leave_one_out: LeaveOneOut | None
    feature_sampler: FeatureSampler | None
    mask_scorer: MaskScorer | None
    patch_sampler: PatchSampler | None
    judge: Judge
    probe: OnlineProbe | None
    alarm: CollapseAlarm | None
    """Only rank 0 keeps its state up to date."""
    embedding: str | None
    """The alarm watches the method's output of this name, besides the features."""
    teacher_scores: TeacherScores | None = None
    multi_label: bool = False
    """Some images have several labels, of which no score of a training makes use."""

    def __post_init__(self) -> None:
        self._signs = BackgroundSigns()

    def follow(self, outputs: Outputs, labels: Tensor, progress: Progress) -> None:
        """Take this rank's outputs of the step that began at `progress`. It never waits for the device."""
        if "features" not in outputs and (self.probe or self.alarm):
            log.warning("This method's outputs have no `features`, so there is no probe and no collapse alarm.")
            self.probe = None
            self.alarm = None
        if self.probe:
            self.probe.learn(outputs["features"], labels, progress)
        step = progress.step + 1
        self.update_alarm(wait=self._is_checked(step))
        if not self._is_checked(step):
            return
        features = _first_rows(outputs["features"])
        embeddings = None
        if self.embedding:
            embeddings = _first_rows(outputs[self.embedding])
        if comm.rank() == 0:
            self._signs.start(features, embeddings, step)

    def update_alarm(self, wait: bool) -> None:
        """Give the alarm the check that was made in the background, if it is done or worth a `wait`."""
        check = self._signs.take(wait)
        if check is None or self.alarm is None:
            return
        step, signs = check
        warning = self.alarm.check(signs, step)
        if warning:
            log.warning(warning)
        logged = {f"health/batch_{key}": value for key, value in signs.items()}
        self.monitor.record(step, {**logged, "health/alarm": int(self.alarm.ringing)})

    def alarm_may_stop(self, step: int) -> bool:
        """Return whether the check of the coming `step` could stop the run. Only rank 0 knows."""
        if comm.rank() or self.alarm is None or self.config.alarm != "stop" or not self._is_checked(step):
            return False
        self.update_alarm(wait=True)
        return self.alarm.may_ring

    def alarm_rings(self) -> bool:
        """Wait for the last check, and tell all ranks whether the alarm rings."""
        self.update_alarm(wait=True)
        return any(comm.largest(comm.rank() == 0 and self.alarm is not None and self.alarm.ringing))

    def _is_checked(self, step: int) -> bool:
        return self.alarm is not None and (step == 1 or step % self.config.alarm_every == 0)

    def training_figures(self) -> Metrics:
        """Return what is logged with a training step's own metrics."""
        if self.probe is None:
            return {}
        return {TRAIN_PROBE.key: self.probe.accuracy()}

    @property
    def can_judge(self) -> bool:
        """Return whether the run measures anything by which it could be worse than `model.weights`."""
        has_labels = self.validator is not None and self.validator.has_labels
        return self.judge.pretrained and any((has_labels, self._judges_by_signs, self.leave_one_out, self.mask_scorer))

    @property
    def _judges_by_signs(self) -> bool:
        return self.feature_sampler is not None and self.config.health and not self.judge.has_teacher

    def validation_due(self, progress: Progress) -> bool:
        """Return whether this is a validation step with anything to measure."""
        if not any((self.validator, self.leave_one_out, self.feature_sampler, self.mask_scorer, self.patch_sampler)):
            return False
        return progress.step == progress.total_steps or progress.step % self._interval(progress) == 0

    def _interval(self, progress: Progress) -> int:
        return validation_interval(self.schedule, self.config, progress)

    def validated(self, step: int) -> Metrics:
        """Return what an earlier invocation's validation of this step found, if it got to the end."""
        return comm.json_from_first_rank(lambda: self.monitor.validation_of(step))

    def validate(self, progress: Progress, between_batches: BetweenBatches) -> Metrics:
        """Validate, measure the sample's features, report both, and return the metrics on all ranks."""
        trained_probe = None
        if progress.step > 0:
            trained_probe = self.probe
        findings = Findings()
        if self.validator:
            findings.add(self.validator(progress, between_batches, trained_probe))
        if self.leave_one_out:
            findings.add(self.leave_one_out(between_batches))
        if self.mask_scorer:
            findings.add(self.mask_scorer(between_batches))
        sample = None
        if self.feature_sampler:
            sample = self.feature_sampler(between_batches)
            if self._judges_by_signs:
                findings.results[FEATURES] = self.feature_sampler.results(sample)
        if self.teacher_scores:
            findings.metrics |= self.teacher_scores(sample, between_batches)
        patches = None
        if self.patch_sampler:
            patches = self.patch_sampler()
        between_batches()  # An image that the last batch lacked must be on record before any score is.
        if patches is not None and comm.rank() == 0:
            findings.results[_COLOURS] = self._show_patches(patches, progress.step)
        return comm.json_from_first_rank(lambda: self._report(progress, findings, sample))

    def take_missing_pairs(self) -> list[Skip]:
        """Return the images that `val/miou` has found missing, or without their masks, since the last call."""
        if self.mask_scorer is None:
            return []
        return self.mask_scorer.validator.take_missing()

    def _show_patches(self, patches: PatchSample, step: int) -> ImageResults:
        """Show the colours of step 0 above those of now, and return the latter."""
        start = self.judge.start.get(_COLOURS, patches.conditions)
        if start is None:
            rows = [principal_colours(patches.maps)]
        else:
            at_start = torch.from_numpy(start.values)
            rows = [at_start, principal_colours(patches.maps, like=at_start)]
        self.monitor.show_patches(patches.images, rows, step)
        return ImageResults(patches.indices, rows[-1].numpy(), patches.conditions)

    def _report(self, progress: Progress, findings: Findings, sample: Sample | None) -> Metrics:
        step = progress.step
        metrics = findings.metrics
        if sample is not None and len(sample.features) > 1:
            self.monitor.show_sample(sample, step)
            if self.config.health:
                shares = spectrum(sample.features)
                self.monitor.show_spectrum(shares, step)
                metrics |= {f"health/{key}": value for key, value in health(sample.features).items()}
                metrics |= {f"spectrum/top_{k}": float(shares[:k].sum()) for k in _SPECTRUM_POINTS if k < len(shares)}
        # The judge writes first, since a resumed run takes the step's row of metrics to mean that all is done.
        validations = math.ceil(progress.total_steps / self._interval(progress))
        metrics |= self.judge(step, findings.results, validations)
        self.monitor.validation(step, metrics)
        if self.validator and self.judge.caveat:
            log.info(self.judge.caveat)
        if step < progress.total_steps and self.config.worse == "warn":  # Otherwise the verdict is about to say it.
            self.judge.warn_if_newly_worse()
        return metrics

    def too_bad_to_continue(self, progress: Progress) -> bool:
        """Tell all ranks whether `monitor.worse=stop` ends the run after this step's validation."""
        if self.config.worse != "stop" or progress.step >= progress.total_steps:
            return False
        latest = self.judge.latest
        return any(comm.largest(latest is not None and latest.step == progress.step and latest.clearly_worse))

    def state(self) -> tuple[dict[str, TensorShard], dict[str, Any]]:
        """Return the tensors for a checkpoint, and the entries for its manifest."""
        tensor_shards = {}
        if self.probe:
            for name, tensor in self.probe.state().items():
                tensor_shards[f"probe/{name}"] = TensorShard.replicated(tensor)
        details = {}
        if self.alarm:
            details["alarm"] = dataclasses.asdict(self.alarm)
        if self.judge.latest:
            details["verdict"] = dataclasses.asdict(self.judge.latest)
        return tensor_shards, details

    def load(self, reader: TensorReader, manifest: Manifest) -> None:
        """Restore the probe and the alarm. One that the checkpoint lacks, or has for other classes, starts afresh."""
        tensor_shards, _ = self.state()
        if all(reader.shapes.get(name) == tensor_shard.shape for name, tensor_shard in tensor_shards.items()):
            for name, tensor_shard in tensor_shards.items():
                reader.fill(name, tensor_shard)
        if self.alarm and "alarm" in manifest:
            self.alarm = CollapseAlarm(**manifest["alarm"])


def validation_interval(schedule: EvalConfig, monitor: MonitorConfig, progress: Progress) -> int:
    """Return the number of steps from one validation to the next."""
    steps_per_epoch = progress.steps_per_epoch
    if monitor.worse == "stop":
        # Rounded up to whole epochs, a short run on many images would get no validation at which it could stop.
        steps_per_epoch = 1
    return schedule.interval(progress.total_steps, steps_per_epoch)


def _first_rows(output: Tensor) -> Tensor:
    """Return the first rows of the global batch's first view, which are the same on any number of ranks."""
    if output.ndim > 2:
        output = output[:, 0]
    own_rows = math.ceil(IMAGES / comm.world_size())
    return comm.gather(output.flatten(1)[:own_rows, :DIMENSIONS])[:IMAGES]
