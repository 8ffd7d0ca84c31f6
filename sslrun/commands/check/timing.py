"""Times what a trial does besides its steps. All ranks call these together."""

import time
from collections.abc import Iterable

import numpy as np
import torch

from sslrun.config.schema import Config
from sslrun.data.loading.loader import Loader
from sslrun.data.source import NO_LABEL, Source
from sslrun.diagnostics.diagnostics import Diagnostics
from sslrun.diagnostics.validation import batch_losses
from sslrun.evaluation.batches import FixedBatches
from sslrun.evaluation.features import Encoder
from sslrun.methods.base import Method
from sslrun.runtime import comm
from sslrun.runtime.processes import control
from sslrun.runtime.rank_sync import agree
from sslrun.schedules import Progress


def validation_seconds(
    config: Config,
    diagnostics: Diagnostics,
    method: Method,
    encoder: Encoder,
    train: Source,
    validated: Loader,
    progress: Progress,
) -> float:
    """Return a validation's seconds, from the time of both kinds of pass and the images that go through each."""
    val = validated.source
    plain = 0
    augmented = 0
    if diagnostics.feature_sampler:
        plain = min(config.monitor.images, len(val))
    if diagnostics.leave_one_out:
        plain += len(diagnostics.leave_one_out.images.indices)
    if diagnostics.mask_scorer:
        plain += diagnostics.mask_scorer.images
    if diagnostics.validator:
        augmented = len(val)
    if diagnostics.validator and diagnostics.validator.has_labels:
        plain += min(config.eval.bank_size, int((train.labels != NO_LABEL).sum()))
        plain += int((val.labels != NO_LABEL).sum())
    ranks = comm.world_size()
    size = min(config.eval.batch_size, encoder.pass_size)
    plan = FixedBatches(np.arange(3 * ranks * size) % len(val), size, config.seed)

    def seconds_for(images: int, batches: Iterable[object]) -> float:
        if not images:
            return 0.0
        with encoder.engine.evaluation():
            return images * slowest(seconds_each(batches, encoder.engine.precision.device, warm_up=1) / (ranks * size))

    features = encoder.outputs(validated, plan, True, agree, lambda _, outputs: outputs)
    losses = batch_losses(method, encoder, validated, plan, progress, agree)
    return seconds_for(plain, features) + seconds_for(augmented, losses)


def seconds_each(items: Iterable[object], device: torch.device, warm_up: int) -> float:
    times = []
    for _ in items:
        control.beat()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter())
    timed = times[warm_up - 1 :]
    if len(timed) < 2:
        return 0.0
    return (timed[-1] - timed[0]) / (len(timed) - 1)


def slowest(seconds: float) -> float:
    return comm.largest(round(seconds * 1e9))[0] / 1e9
