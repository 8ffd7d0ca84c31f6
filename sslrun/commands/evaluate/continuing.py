"""Lets a fine-tuning read its images as it did at first, although the defaults of `data` have changed since."""

import dataclasses
import glob
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from sslrun.commands.evaluate.config import Job
from sslrun.commands.evaluate.finetune import finetuning_digest, run_folder
from sslrun.commands.evaluate.prepare import prepare
from sslrun.config.schema import defaults_of, former_values
from sslrun.data.config import DataConfig
from sslrun.errors import UserError
from sslrun.evaluation.context import Context
from sslrun.runtime import comm
from sslrun.settings import frozen_copy
from sslrun.weights.from_run import stored_config
from sslrun.weights.network import Network

_ANY_DIGEST = "0" * 8


def prepare_or_continue(
    job: Job, device: torch.device, cores: int, folder_of: Callable[[Job, str], Path] = run_folder
) -> tuple[Job, Network, Context, str]:
    """Do as `prepare`, with the digest by which `folder_of` names the folder of a fine-tuning.

    That digest depends on how the images are read, so a folder that began otherwise is found only by trying.
    """
    if not job.eval.trains:
        return prepare(job, device, cores)

    def prepared(job: Job) -> tuple[Job, Network, Context, str]:
        job, network, context, digest = prepare(job, device, cores)
        return job, network, context, finetuning_digest(job, digest)

    before = former_values(DataConfig)
    now = defaults_of(DataConfig)
    former = {key: before[key] for key in now if getattr(job.data, key) == now[key] != before[key]}
    folders = comm.json_from_first_rank(lambda: _begun_with(former, folder_of(job, _ANY_DIGEST)))
    if folders:
        as_before = prepared(dataclasses.replace(job, data=frozen_copy(job.data, **former)))
        if str(folder_of(job, as_before[-1])) in folders:
            return as_before
    return prepared(job)


def _begun_with(former: dict[str, Any], example: Path) -> list[str]:
    """Return the fine-tunings with these values of `data`, among those named like `example` but for the digest."""
    pattern = glob.escape(example.name)
    if pattern.endswith(_ANY_DIGEST):
        pattern = pattern.removesuffix(_ANY_DIGEST) + "?" * len(_ANY_DIGEST)
    folders = []
    for folder in example.parent.glob(pattern):
        try:
            config = stored_config(folder)
        except (OSError, ValueError, UserError):  # The plan reports it, if this is the folder.
            continue
        if config and all(config["data"].get(key, value) == value for key, value in former.items()):
            folders.append(str(folder))
    return folders
