"""What the child process does for each function: compose, `parse` and `run`, to a result that JSON can hold."""

import contextlib
import dataclasses
import functools
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from sslrun.api.default_folder import claimed
from sslrun.api.open_datasets import open_datasets
from sslrun.api.request import Request
from sslrun.api.values import compose_request
from sslrun.commands.embed import command as embed
from sslrun.commands.evaluate import command as evaluate
from sslrun.commands.export import command as export
from sslrun.commands.train import command as train
from sslrun.errors import UserError
from sslrun.launch import external
from sslrun.launch.environment import found_place, is_first_process
from sslrun.monitor.console import logging_to_console
from sslrun.run_folder import DEFAULT_FOLDER_PATTERN
from sslrun.runtime import comm


def run_command(request: Request) -> Any:
    """Return the command's result. An error that speaks of a folder's keys also says what stands for them here."""
    try:
        return _run(request)
    except UserError as error:
        message = str(error)
        names_a_path = "data.path" in message or "data.val_path" in message
        if request.dataset is None or "dataset=" in message or not names_a_path:
            raise
        raise UserError(
            f"{message}\nIn this call, dataset= takes the place of data.path, and val_dataset= that of data.val_path."
        ) from None


def _run(request: Request) -> Any:
    if request.command == "train":
        return _train(request)
    if request.command == "evaluate":
        return _encode(request, evaluate, "scores.json")
    if request.command == "embed":
        return _encode(request, embed, "features.npz")
    return _export(request)


def _train(request: Request) -> dict[str, Any]:
    composed = compose_request(request, {})
    config = train.parse(composed.values)
    if config.data.name == "demo":
        _refuse_lone_val_dataset(request)
    datasets = open_datasets(request.dataset, request.val_dataset, config.data.workers)
    external.sole_job = external.SoleJob(request.job_number)
    is_default = "run.dir" not in composed.typed_keys and re.search(DEFAULT_FOLDER_PATTERN, config.run.dir)
    with contextlib.ExitStack() as stack:
        # The ranks of srun or torchrun share the folder that rank 0 has named.
        if is_default and found_place() is None:
            folder = stack.enter_context(claimed(Path(config.run.dir)))
            config = config.with_keys({"run.dir": str(folder)})
        run = train.run(config, datasets)
    return dataclasses.asdict(run) | {"dir": str(run.dir)}


def _encode(request: Request, command: ModuleType, file_name: str) -> str | None:
    """Run `evaluate` or `embed`, and return the file that holds the result."""
    composed = compose_request(request, command.DEFAULTS)
    job = command.parse(composed.values, composed.typed_keys)
    if not (job.names_images or job.network.run.dir):
        _refuse_lone_val_dataset(request)
    temporary = request.scratch / file_name
    # Without eval.dir, a fine-tuning's run folder lies beside `out`, and must outlast the call to be continued.
    if job.out is None and not (job.training and job.eval.dir is None):
        job = dataclasses.replace(job, out=str(temporary))
    job = dataclasses.replace(job, datasets=open_datasets(request.dataset, request.val_dataset, job.data.workers))
    external.sole_job = external.SoleJob(request.job_number, functools.partial(_share_file, temporary))
    out = command.run(job)
    return out and str(out)


def _share_file(own_copy: Path, out: str | None) -> str | None:
    """Give each rank of srun or torchrun the file that rank 0 has written, and return where this rank has it."""
    if out is None:
        return None
    content = comm.from_first_rank(Path(out).read_bytes)
    if comm.rank() == 0:
        return out
    own_copy.write_bytes(content)
    return str(own_copy)


def _export(request: Request) -> str:
    composed = compose_request(request, {})
    job = export.parse(composed.values, composed.typed_keys)
    if is_first_process():
        with logging_to_console(True):
            export.run(job).announce()
    return str(job.config.out)


def _refuse_lone_val_dataset(request: Request) -> None:
    if request.val_dataset is not None:
        raise UserError("val_dataset= is given, but the training images would be the demo's.\nAdd dataset=.")
