"""A few real steps, timed and weighed. All ranks run it together, and nothing is written."""

import contextlib
import dataclasses
import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from sslrun.checkpoint.tensors import snapshot
from sslrun.commands.check.brief_validation import validate_briefly
from sslrun.commands.check.footprint import measure_footprint
from sslrun.commands.check.pass_costs import Cost, PassCosts
from sslrun.commands.check.teacher import TeacherCosts, costs_with_cache, costs_without_cache
from sslrun.commands.check.timing import seconds_each, slowest, validation_seconds
from sslrun.commands.train.assembly import assemble
from sslrun.commands.train.images import build_loader, build_loaders
from sslrun.commands.train.plan import Plan
from sslrun.data.batch import Batch
from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.loading.loader import Loader
from sslrun.data.sampler import StepSampler
from sslrun.data.views.crops import pixel_bytes
from sslrun.engines.memory import Footprint
from sslrun.errors import UserError
from sslrun.evaluation.features import Encoder
from sslrun.monitor.speed import Speedometer
from sslrun.runtime import comm
from sslrun.runtime.hardware import peak_memory_bytes
from sslrun.runtime.precision import Precision
from sslrun.runtime.rank_sync import agree
from sslrun.schedules import Progress
from sslrun.teacher.encoder import TeacherEncoder

LONGEST_STEP_S = 20
"""On a CPU, a step that would take longer is not run, but scaled up from smaller ones."""
_WARM_UP_STEPS = 2
_TIMED_STEPS = 3
_ENDLESS = range(2**31)
_LOADER_TEST_PIXELS = 2**23


class Pace(NamedTuple):
    """The seconds that one step takes in all, in the model alone, and in the loader alone."""

    step: float
    model: float
    loader: float


@dataclass
class Measurements:
    pace: Pace
    validation_s: float
    """The time for one validation and health check, on these ranks."""
    peak: int
    footprint: Footprint
    workers: int
    scaled_from: int | None
    """The images in the largest pass that was run, if no whole step was."""
    fitting_pass: int | None
    """The images in a pass that would fit in memory, if the configured pass does not."""
    step_peak: int
    """The peak without validation."""
    teacher: TeacherCosts | None


class Trial:
    def __init__(self, plan: Plan, schedule: Progress, precision: Precision, cores: int) -> None:
        """`schedule` is the real run's, at its start."""
        config = plan.config
        self._config = config
        self._splits = plan.splits
        self._schedule = schedule
        self._precision = precision
        self._cores = cores
        self._share = config.train.batch_size // comm.world_size()
        self._pass_size = config.train.pass_size(comm.world_size())
        self._sides = Counter(config.views.stages or [config.data.size])
        self._earlier_peak = 0
        self._teacher: TeacherCosts | None = None
        if plan.teacher and config.teacher.cache_views:
            # As in a run, the teacher has the device to itself while it builds its cache.
            loaders = build_loaders(config, plan.splits, precision, cores)
            encoder = TeacherEncoder(plan.teacher.spec, config.data, precision, loaders[0].workers)
            with self._searching_kernels():
                self._teacher = costs_with_cache(config.teacher, encoder, [loader.source for loader in loaders])
        assembly = assemble(plan, precision, cores, trial=True)
        self._learner = assembly.learner
        self._loaders = assembly.loaders
        self._diagnostics = assembly.diagnostics
        self._steps = 0

    def run(self, seconds: float, capacity: int) -> Measurements:
        """Time steps for about `seconds`, or scale smaller ones up if a step would not fit in `capacity` bytes."""
        costs = self._empty_costs()
        # A GPU refuses cleanly what does not fit, where a host would start to kill processes.
        if self._precision.device.type == "cpu":
            self._measure_growing_passes(costs, capacity)
        whole = None
        if costs.predicts:
            whole = costs.whole_step(self._pass_size)
        scaled_from = None
        if whole is None or (whole.peak < capacity and whole.seconds < LONGEST_STEP_S):
            paces = [self._pace(side, seconds / len(self._sides)) for side in sorted(self._sides)]
            validation_s = self._validation_seconds(self._pass_size)
            step_peak = self._peak_with_a_checkpoint()
            self._validate_between_steps(self._share, self._pass_size)
        else:
            paces = [self._scaled_pace(side, whole.seconds) for side in sorted(self._sides)]
            scaled_from = costs.measured[-1].images
            validation_s = self._validation_seconds(scaled_from)
            self._validate_between_steps(scaled_from, scaled_from)
            step_peak = int(whole.peak)
        teacher = self._teacher or self._teacher_without_cache()
        peak = max(step_peak, self._peak())
        weights = [self._sides[side] for side in sorted(self._sides)]
        pace = Pace(*np.average(paces, axis=0, weights=weights).tolist())
        fitting = None
        if scaled_from and step_peak >= capacity:
            fitting = costs.fitting_pass(self._pass_size, capacity)
        footprint = measure_footprint(self._learner)
        workers = self._loaders[0].workers
        return Measurements(pace, validation_s, peak, footprint, workers, scaled_from, fitting, step_peak, teacher)

    def _teacher_without_cache(self) -> TeacherCosts | None:
        config = self._config
        scores = self._diagnostics.teacher_scores
        if scores is None:
            return None
        # Timing it alone takes a whole teacher, which such a run never holds. Its steps have counted it.
        if config.distributed.shards_parameters and config.eval.every_steps == 0:
            return None
        with self._searching_kernels():
            return costs_without_cache(scores.encoder, self._splits.train, scores.images(config.monitor.images))

    def _empty_costs(self) -> PassCosts:
        of_a_pixel = pixel_bytes(PixelFormat.of(self._config.data))
        of_a_pixel += self._config.model.in_channels * self._precision.dtype.itemsize
        view_bytes = self._pixels(max(self._sides)) * of_a_pixel
        return PassCosts(self._share, view_bytes, self._learner.method.couples_samples)

    def _measure_growing_passes(self, costs: PassCosts, capacity: int) -> None:
        """Run ever larger single passes, for as long as the next promises to be safe and quick."""
        measured = costs.measured
        loader = self._loader(max(self._sides))
        images = 4
        while images <= self._pass_size and images < self._share:
            if costs.predicts:
                expected = costs.one_pass(images)
                if expected.peak > capacity / 2 or expected.seconds > LONGEST_STEP_S / 4:
                    break
            (batch,) = loader.augmented(self._sampler(images), [0], True, len(_ENDLESS))
            with torch.compiler.set_stance("force_eager"):
                if not measured or measured[-1].seconds < 1:  # In a long step, warming up weighs little.
                    self._step(batch)
                start = time.perf_counter()
                self._step(batch)
            measured.append(Cost(images, slowest(time.perf_counter() - start), self._peak()))
            if measured[-1].seconds > 1 or (images == 4 and self._pass_size < 16):
                images *= 2
            else:
                images *= 4

    def _pace(self, side: int, seconds: float) -> Pace:
        """Time whole steps on views of this side."""
        loader = self._loader(side)
        speed = Speedometer(self._precision.device)
        with contextlib.closing(loader.augmented(self._sampler(self._share), _ENDLESS, True, len(_ENDLESS))) as batches:
            with self._searching_kernels():
                for number in range(_WARM_UP_STEPS):
                    # As at the end of the run, so that the later steps hold the optimizer state of every layer.
                    self._step(next(batches), last=number == _WARM_UP_STEPS - 1)
            speed.read()
            deadline = time.perf_counter() + seconds
            timed = 0
            while timed < _TIMED_STEPS or any(comm.largest(time.perf_counter() < deadline)):
                with speed.loading(1):
                    batch = next(batches)
                # One step as at the end of the run, when no layer is frozen and all have optimizer state.
                self._step(batch, last=timed == _TIMED_STEPS - 1)
                del batch
                timed += 1
            figures = speed.read()
        step = 1 / figures["speed/images_per_s"]
        waiting = figures["speed/data_wait"]
        loading = step * waiting
        if loader.workers:
            # Workers had batches ready from the warm-up, which would hide that they cannot keep up.
            loading = self._loading_seconds(side)
        return Pace(*map(slowest, (max(step, loading), step * (1 - waiting), loading)))

    def _scaled_pace(self, side: int, largest_seconds: float) -> Pace:
        model = largest_seconds * self._pixels(side) / self._pixels(max(self._sides))
        loading = slowest(self._loading_seconds(side))
        return Pace(model + loading, model, loading)

    def _loading_seconds(self, side: int) -> float:
        """Return the time to load one step's images, with nothing else to do."""
        loader = self._loader(side)
        images = min(self._share, max(8, _LOADER_TEST_PIXELS // self._pixels(side)))
        workers = max(1, loader.workers)
        # Other images than before, which the system has cached.
        sampler = dataclasses.replace(self._sampler(images), seed=self._config.seed ^ 1)
        batches = loader.augmented(sampler, range(6 * workers), True, len(_ENDLESS))
        return seconds_each(batches, self._precision.device, warm_up=2 * workers) * self._share / images

    def _validation_seconds(self, pass_size: int) -> float:
        encoder = Encoder(self._learner.engine, pass_size)
        method = self._learner.method
        train = self._splits.train
        validated = self._loaders[-1]
        with self._searching_kernels():
            return validation_seconds(
                self._config, self._diagnostics, method, encoder, train, validated, self._schedule
            )

    def _validate_between_steps(self, share: int, pass_size: int) -> None:
        """Reach a validation's peak. In a run, the training loader still holds its last batch then."""
        batches = self._loader(max(self._sides)).augmented(self._sampler(share), _ENDLESS, True, len(_ENDLESS))
        with contextlib.closing(batches):
            next(batches)
            validate_briefly(self._diagnostics, self._learner.engine, pass_size, self._schedule)

    @contextlib.contextmanager
    def _searching_kernels(self) -> Iterator[None]:
        """Leave a GPU's peak in here uncounted. The same work must be done again afterwards.

        For each new shape cuDNN tries its algorithms, in workspaces as large as the free memory allows.
        """
        device = self._precision.device
        self._earlier_peak = max(self._earlier_peak, peak_memory_bytes(device))
        yield
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def _peak_with_a_checkpoint(self) -> int:
        """Return the peak including a save, which first copies the state to the host."""
        if self._precision.device.type == "cpu":
            snapshot(self._learner.state())
        return self._peak()

    def _step(self, batch: Batch, last: bool = False) -> None:
        final = self._schedule.total_steps - 1
        step = final if last else min(self._steps, final)
        progress = dataclasses.replace(self._schedule, step=step)
        if not self._steps:
            self._learner.backprop.rehearse(batch, progress)
        result = self._learner.step(batch, progress)
        self._diagnostics.follow(result.outputs, batch.labels, progress)
        self._steps += 1
        # Reading the loss makes the host wait for the device, which training does only now and then.
        if (last or self._steps == 1) and not math.isfinite(comm.mean(result.loss)):
            raise UserError(
                f"The loss is not finite after {self._steps} steps.\n"
                "Try a lower optim.lr, optim.clip_norm=1, or train.precision=fp32."
            )
        agree()

    def _loader(self, side: int) -> Loader:
        views = dataclasses.replace(self._config.views, stages=[side])
        config = dataclasses.replace(self._config, views=views)
        loader = build_loader(config, self._splits.train, self._precision, self._cores)
        loader.extras = self._loaders[0].extras
        return loader

    def _sampler(self, share: int) -> StepSampler:
        ranks = comm.world_size()
        return StepSampler(len(self._splits.train), share * ranks, self._config.seed, comm.rank(), ranks)

    def _pixels(self, side: int) -> int:
        return sum(length**2 for length in self._config.views.sizes(self._config.data.size, side))

    def _peak(self) -> int:
        return comm.largest(max(self._earlier_peak, peak_memory_bytes(self._precision.device)))[0]
