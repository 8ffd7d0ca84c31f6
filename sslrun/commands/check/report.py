"""The second half of `sslrun check`: from a trial to the estimates for the real run, and advice."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sslrun.commands.check.config import CheckResult
from sslrun.commands.check.data import DataFindings
from sslrun.commands.check.trial import Measurements
from sslrun.config.schema import Config
from sslrun.diagnostics.diagnostics import validation_interval
from sslrun.engines.config import ENGINES
from sslrun.runtime.atomic_files import free_bytes
from sslrun.runtime.precision import Precision
from sslrun.schedules import Progress

_TIGHT = 0.85
"""Memory is tight above this share of it, because an allocator needs some slack."""


@dataclass(frozen=True)
class Layout:
    ranks: int
    """The number of ranks in the real run."""
    tried: int
    """The number of ranks that run here, each with the share of the batch that it will really have."""
    needs_gpu: bool = False
    """The run is for GPUs, and there is none here."""


@dataclass
class Report:
    config: Config
    layout: Layout
    schedule: Progress
    precision: Precision
    cores: int
    capacity: int
    data: DataFindings
    measured: Measurements

    def result(self) -> CheckResult:
        figures = [*self._trial_figures(), *self._teacher_figures(), *self._memory_figures(), *self._time_figures()]
        return CheckResult(figures, self._advice(), self._problem())

    def _memory(self, engine: str) -> int:
        """Return the measured peak, with the state of the tried engine and ranks exchanged for the real ones'."""
        footprint = self.measured.footprint
        distributed = self.config.distributed
        tried = footprint.held(distributed.name, distributed, self.layout.tried, self._on_gpu)
        held = footprint.held(engine, distributed, self.layout.ranks, self._on_gpu)
        return max(0, self.measured.peak - tried) + held

    @property
    def _on_gpu(self) -> bool:
        return self.precision.device.type == "cuda"

    def _validations(self) -> int:
        if not self.measured.validation_s:
            return 0
        total = self.schedule.total_steps
        interval = validation_interval(self.config.eval, self.config.monitor, self.schedule)
        return len(range(0, total, interval)) + 1

    def _seconds(self) -> tuple[float, float]:
        """Return the time for all steps, and the time for all validations."""
        validations = self._validations() * self.measured.validation_s * self.layout.tried / self.layout.ranks
        return self.schedule.total_steps * self.measured.pace.step, validations

    def _trial_figures(self) -> Iterator[str]:
        config = self.config
        measured = self.measured
        share = config.train.batch_size // self.layout.ranks
        pass_size = config.train.pass_size(self.layout.ranks)
        yield "Trial"
        yield (
            f"  {config.loss.name} on {config.model.name} with {config.distributed.name}, on {self.layout.tried} x "
            f"{self.precision.device.type} in {self.precision.name}"
        )
        yield f"  each rank: {share} images a step, {pass_size} in a pass, {measured.workers} loader workers"
        if measured.scaled_from:
            yield f"  no whole step was run: the figures are scaled up from passes of {measured.scaled_from} images"

    def _teacher_seconds(self) -> float:
        """Return the time that the teacher takes outside of the steps."""
        teacher = self.measured.teacher
        if teacher is None:
            return 0.0
        return teacher.views * teacher.view_s / self.layout.ranks

    def _teacher_share(self) -> float:
        """Return the share of a step's time that a teacher without a cache takes."""
        if self.measured.teacher is None or self.config.teacher.cache_views:
            return 0.0
        views = self.config.train.batch_size // self.layout.ranks * self.config.views.global_count
        return min(1, views * self.measured.teacher.view_s / self.measured.pace.step)

    def _teacher_figures(self) -> Iterator[str]:
        teacher = self.measured.teacher
        if teacher is None:
            return
        yield "\nTeacher"
        yield (
            f"  {teacher.parameters / 1e6:.1f}M parameters at {teacher.size} pixels: "
            f"{1 / teacher.view_s:,.1f} views/s on each rank"
        )
        once = _duration(self._teacher_seconds())
        if self.config.teacher.cache_views:
            yield f"  its cache takes {teacher.cache_bytes / 2**20:,.1f} MiB on disk"
            yield f"  about {teacher.cached_share:.0%} of that is there, and the rest takes {once}"
        else:
            yield f"  it takes about {self._teacher_share():.0%} of a step, and {once} for its own scores"

    def _memory_figures(self) -> Iterator[str]:
        ranks = "one rank"
        if self.layout.ranks > 1:
            ranks = f"each of {self.layout.ranks} ranks"
        yield f"\nMemory on {ranks}, of {self.capacity / 2**20:,.0f} MiB"
        for engine in ENGINES:
            line = f"  {engine + ':':13}{self._memory(engine) / 2**20:8,.0f} MiB"
            if engine == self.config.distributed.name:
                line += "  (chosen)"
            yield line
        yield f"  a checkpoint takes {self.measured.footprint.checkpoint / 2**20:,.1f} MiB on disk"

    def _time_figures(self) -> Iterator[str]:
        pace = self.measured.pace
        steps, validations = self._seconds()
        yield "\nTime"
        yield f"  a step:   {pace.step:.3g} s, or {self.config.train.batch_size / pace.step:,.1f} images/s"
        yield f"  an epoch: {_duration(pace.step * self.schedule.steps_per_epoch)}"
        total = steps + validations + self._teacher_seconds() + self.data.start_up_s
        yield (
            f"  the run:  {_duration(total)}, for {self.schedule.total_steps:,} steps "
            f"and {self._validations()} validations"
        )
        limit = "loader" if pace.loader > pace.model else "model"
        yield f"  the {limit} is the limit: a step takes the model {pace.model:.3g} s, the loader {pace.loader:.3g} s"

    def _advice(self) -> list[str]:
        advice = [*self._about_the_place(), *self.data.advice, *self._about_speed()]
        chosen = self._memory(self.config.distributed.name)
        if _TIGHT * self.capacity < chosen < self.capacity and not self.layout.needs_gpu:
            advice.append(f"Memory is tight. {self._memory_cure()}")
        needed = self.measured.footprint.checkpoint * (self.config.checkpoint.keep + 2)
        free = self._free_disk()
        if free < needed:
            advice.append(
                f"The checkpoints may need {needed / 2**20:,.0f} MiB, and run.dir has {free / 2**20:,.0f} free."
            )
        return advice or ["Start the run as it is."]

    def _about_the_place(self) -> Iterator[str]:
        if self.layout.needs_gpu:
            yield "There is no GPU here, so the times and the memory are this CPU's. Check again on a GPU node."
        elif self.layout.tried < self.layout.ranks:
            yield (
                f"Only {self.layout.tried} of the {self.layout.ranks} ranks ran here. The times assume that all are "
                "as fast, and leave out the traffic between them. Start the run with `sslrun submit`, srun or torchrun."
            )

    def _about_speed(self) -> Iterator[str]:
        pace = self.measured.pace
        data = self.config.data
        if pace.loader > pace.model:
            if self._on_gpu or self.measured.workers >= self.cores:
                yield f"The loader is the limit, with {self.cores} cores a rank. Ask for more, and raise data.workers."
            if self.data.shorter_side > 1.4 * data.size:
                yield (
                    f"The images have about {self.data.shorter_side:,} pixels, for views of {data.size}. "
                    f"`sslrun pack pack.shorter_side={round(data.size * 8 / 7)}` makes them quicker to load."
                )
        if self._teacher_share() > 0.5 and self.schedule.total_steps > 2 * self.schedule.steps_per_epoch:
            yield "The teacher takes most of each step. With teacher.cache_views=1 it runs only once for each image."
        steps, validations = self._seconds()
        if validations > max(steps / 4, 60):
            yield (
                f"Validation takes {validations / (steps + validations):.0%} of the time. "
                "Raise eval.every_steps, or lower eval.bank_size."
            )

    def _problem(self) -> str | None:
        chosen = self._memory(self.config.distributed.name)
        if chosen >= self.capacity and not self.layout.needs_gpu:
            return (
                f"A rank needs about {chosen / 2**20:,.0f} MiB of memory, and has {self.capacity / 2**20:,.0f}.\n"
                f"{self._memory_cure()}"
            )
        size = self.measured.footprint.checkpoint
        if size > self._free_disk():
            return f"The disk of run.dir has no room for a checkpoint of {size / 2**20:,.0f} MiB.\nMake room there."
        if self.measured.teacher:
            return self.measured.teacher.problem
        return None

    def _memory_cure(self) -> str:
        added_by_validation = self.measured.peak - self.measured.step_peak
        for_a_step = self._memory(self.config.distributed.name) - added_by_validation
        if added_by_validation > 0 and for_a_step < _TIGHT * self.capacity:
            return "Validation needs more than a step. Try a smaller eval.batch_size, eval.bank_size or monitor.images."
        cures = ["a smaller train.micro_batch_size"]
        if self.measured.fitting_pass:
            cures = [f"train.micro_batch_size={self.measured.fitting_pass}"]
        if not self.config.train.activation_checkpointing:
            cures.append("train.activation_checkpointing=true")
        fitting_engines = [engine for engine in ENGINES if self._memory(engine) < _TIGHT * self.capacity]
        if fitting_engines:
            cures.append(f"distributed={fitting_engines[0]}")
        return f"Try {' or '.join(cures)}."

    def _free_disk(self) -> int:
        return free_bytes(Path(self.config.run.dir))


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    minutes = seconds / 60
    if minutes < 100:
        return f"{minutes:.1f} min"
    if minutes < 72 * 60:
        return f"{minutes / 60:.1f} h"
    return f"{minutes / 1440:,.1f} days"
