"""Does one rank's part of scoring one model."""

import dataclasses
import os
import time
from pathlib import Path
from typing import Any

import torch

from sslrun.commands.compare.config import Entry
from sslrun.commands.evaluate.config import Job
from sslrun.commands.evaluate.continuing import prepare_or_continue
from sslrun.commands.evaluate.finetune import run_folder
from sslrun.commands.evaluate.rank import score
from sslrun.config.network import take_network
from sslrun.evaluation.features import FrozenEncoder
from sslrun.evaluation.protocols.finetune import FinetuneConfig
from sslrun.monitor.console import logging_to_console
from sslrun.runtime import comm
from sslrun.runtime.rank_sync import on_first_rank
from sslrun.settings import frozen_copy
from sslrun.weights.config import NetworkChoice, NetworkRunConfig
from sslrun.weights.from_run import is_run, stored_model

_TIMED_SECONDS = 0.3
_TIMED_IMAGES_ON_CPU = 8
"""A larger batch is no faster there, and would take a large network minutes."""


def score_entry(job: Job, entry: Entry, device: torch.device, cores: int) -> dict[str, Any] | None:
    """Return on rank 0 what `evaluate` would write, with the network's size and speed, or None after a stop."""
    with logging_to_console(comm.rank() == 0):
        choice = _choice(entry)
        if entry.is_final:
            job = dataclasses.replace(job, data=frozen_copy(job.data, **entry.bands))
        job = dataclasses.replace(job, network=choice)
        _, network, context, digest = prepare_or_continue(job, device, cores, _finetuning_folder)
    # A run's start is initialised with that run's seed, but all models get the same draws.
    context.seed = job.seed
    job = dataclasses.replace(job, network=frozen_copy(choice, seed=job.seed))
    if isinstance(job.eval, FinetuneConfig) and job.eval.dir:
        job = dataclasses.replace(job, eval=frozen_copy(job.eval, dir=str(_finetuning_folder(job, digest))))
    result = score(job, network, context, digest)
    if result is None:
        return None
    speed = on_first_rank("Timing", lambda _: {"images_per_second": _images_per_second(context.encoder)})
    parameters = sum(weight.numel() for weight in network.backbone.parameters())
    return result | speed | {"parameters": parameters, "size": network.preprocessing.size}


def _finetuning_folder(job: Job, digest: str) -> Path:
    """Return the folder of one model's fine-tuning. All models share `eval.dir`, so each gets a folder in it."""
    assert isinstance(job.eval, FinetuneConfig)
    if job.eval.dir:
        return Path(job.eval.dir, digest)
    return run_folder(job, digest)


def _choice(entry: Entry) -> NetworkChoice:
    if entry.is_final:
        model = stored_model(entry.model, Path(entry.label))
        return NetworkChoice(NetworkRunConfig(), model, **entry.data, seed=entry.seed)
    values = {"model": dict(entry.model), "data": dict(entry.data), "seed": entry.seed}
    if entry.model.keys() == {"weights"} and is_run(Path(os.path.expanduser(str(entry.model["weights"])))):
        values["run"] = {"checkpoint": entry.checkpoint}
    return take_network(values, [f"model.{key}" for key in entry.model])


@torch.no_grad()
def _images_per_second(encoder: FrozenEncoder) -> float:
    """Time the network alone on one rank, so that neither the disk nor the protocol enters the figure."""
    precision = encoder.precision
    count = encoder.batch_size
    if precision.device.type == "cpu":
        count = min(count, _TIMED_IMAGES_ON_CPU)
    channels = len(encoder.data.mean)
    images = torch.randn(count, channels, encoder.data.size, encoder.data.size).to(precision.device, precision.dtype)
    images = images.contiguous(memory_format=torch.channels_last)

    def seconds_of_a_pass() -> float:
        start = time.perf_counter()
        with precision.autocast():
            encoder.network(images).cpu()  # The copy waits for a GPU.
        return time.perf_counter() - start

    seconds = [seconds_of_a_pass()]
    while len(seconds) < 2 or sum(seconds) < _TIMED_SECONDS:
        seconds.append(seconds_of_a_pass())
    # The first pass chooses kernels, and any other may be disturbed.
    return count / min(seconds)
