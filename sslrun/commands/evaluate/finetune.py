"""Fine-tuning is an ordinary supervised run, in a folder of its own, that starts from the network."""

import dataclasses
import hashlib
import logging
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from sslrun.checkpoint.manifest import checkpoint_folders, final_checkpoint, read_manifest
from sslrun.checkpoint.tensors import TensorReader
from sslrun.commands.evaluate.config import Job
from sslrun.commands.evaluate.prepare import destination, follow_the_run
from sslrun.commands.train.method import build_method
from sslrun.commands.train.plan import make_plan
from sslrun.commands.train.rank import train_rank
from sslrun.config.parse import parse_config
from sslrun.config.schema import Config
from sslrun.data.loading.unreadable import too_many_unreadable
from sslrun.data.source import NO_LABEL, Source
from sslrun.data.subset import Subset
from sslrun.errors import UserError
from sslrun.evaluation.context import Context
from sslrun.evaluation.features import FrozenEncoder
from sslrun.evaluation.protocols.finetune import FinetuneConfig
from sslrun.evaluation.results import require_writable
from sslrun.models.config import ModelConfig, ViTConfig
from sslrun.monitor.console import logging_to_console
from sslrun.run_folder import RunFolder
from sslrun.runtime import comm
from sslrun.runtime.atomic_files import write_atomically
from sslrun.settings import frozen_copy
from sslrun.weights.network import Network

log = logging.getLogger(__name__)


def run_folder(job: Job, digest: str) -> Path:
    """Return `eval.dir`, or else a folder beside the result that is named after the settings."""
    assert isinstance(job.eval, FinetuneConfig)
    if job.eval.dir:
        return Path(job.eval.dir)
    out = destination(job, digest, ".json")
    if job.out is None:
        return out.with_name(out.stem)
    return out.with_name(f"{out.stem}-{digest}")


def finetuning_digest(job: Job, digest: str) -> str:
    """Return another digest if `distributed.sync_batchnorm` is off, because that alters the training.

    Earlier releases left that key out, so a folder that they began without it keeps its name.
    """
    assert isinstance(job.eval, FinetuneConfig)
    if job.distributed.sync_batchnorm:
        return digest
    has_default_folder = job.eval.dir is None
    earlier = RunFolder(run_folder(job, digest))

    def begun_without_sync() -> bool:
        checkpoints = checkpoint_folders(earlier.checkpoints)
        return bool(checkpoints) and not read_manifest(checkpoints[0])["config"]["distributed"]["sync_batchnorm"]

    if has_default_folder and comm.json_from_first_rank(begun_without_sync):
        return digest
    return hashlib.sha256(f"{digest} without sync_batchnorm".encode()).hexdigest()[: len(digest)]


def finetune(job: Job, network: Network, context: Context, folder: Path) -> dict[str, Any] | None:
    """Train, and give the context's encoder the classifier. Return facts for the result, or None after a stop."""
    encoder = context.encoder
    encoder.network.cpu()
    with logging_to_console(comm.rank() == 0):
        context.require_one_label("finetune")
        context.require_classes("finetune")
        require_writable("eval.dir", folder, is_folder=True)
        if job.network.run.dir and Path(str(network.model.weights)).resolve().is_relative_to(folder.resolve()):
            raise UserError("eval.dir holds the checkpoint that is being evaluated.\nChoose a new or empty folder.")
        config = _train_config(job, network, context, folder)
        plan = make_plan(config, comm.world_size(), job.datasets)
        follow_the_run(context, plan.splits)
        if plan.splits.train.classes != context.splits.train.classes:
            # A continued run numbers the classes as it did at first, and so does its classifier.
            context.splits = dataclasses.replace(context.splits, train=plan.splits.train, val=plan.splits.val)
        plan.load_small_data()
        plan.splits.train = _usable(plan.splits.train, encoder, config)
        _require_same_start(network, RunFolder(folder))
    context.counts["train"] = len(plan.splits.train)
    train_rank(plan, encoder.precision.device, encoder.cores, with_verdict=False)
    # Only rank 0 looks, because a network file system may show the others an older state.
    last = os.fsdecode(comm.from_first_rank(lambda: _last_checkpoint(RunFolder(folder))))
    if not last:
        with logging_to_console(comm.rank() == 0):
            log.info(f"The fine-tuning in {folder} has stopped. The same command, without any train.stop_at, goes on.")
        return None
    manifest = read_manifest(Path(last))
    reader = TensorReader(Path(last), manifest)
    method = build_method(plan.config, resumed=True)
    method.load_state_dict({name: reader.read(f"model/{name}") for name in method.state_dict()})
    classifier = nn.Sequential(method.backbone, method.get_submodule("head"))
    outputs = getattr(plan.config.loss, "classes", None) or len(plan.splits.train.classes)
    context.encoder = dataclasses.replace(encoder, network=classifier, width=outputs)
    return {"steps": manifest["step"], "dir": str(folder)}


def _require_same_start(network: Network, folder: RunFolder) -> None:
    """Refuse a folder that began from other weights, whose run would continue and give their score."""

    def compare() -> None:
        record = folder.path / "started_from.sha256"
        if not checkpoint_folders(folder.checkpoints):
            folder.path.mkdir(parents=True, exist_ok=True)
            write_atomically(record, network.checksum)
        elif _recorded_checksum(record) not in (None, network.checksum):
            raise UserError(f"eval.dir={str(folder.path)!r} was started from other weights.\nChoose a new folder.")

    comm.json_from_first_rank(compare)


def _recorded_checksum(record: Path) -> str | None:
    """Return the file's checksum, or None if it is missing or damaged, which must not block a resume."""
    try:
        text = record.read_text(errors="replace")
    except OSError:
        return None
    return text if re.fullmatch("[0-9a-f]{64}", text) else None


def _train_config(job: Job, network: Network, context: Context, folder: Path) -> Config:
    assert isinstance(job.eval, FinetuneConfig) and context.views is not None
    sections: dict[str, Any] = {
        "model": _model_to_tune(network.model, job.eval),
        "data": context.encoder.data,
        "views": context.views,
        "distributed": job.distributed,
    }
    return parse_config(
        {name: dataclasses.asdict(section) for name, section in sections.items()}
        | job.training
        | {"eval": {"every_steps": job.eval.every_steps, "batch_size": max(2, job.eval.batch_size)}}
        | {"run": {"dir": str(folder)}, "seed": job.seed}
    )


def _model_to_tune(model: ModelConfig, config: FinetuneConfig) -> ModelConfig:
    """Return the network's `model` keys, with those that the fine-tuning replaces. They change no tensor's shape."""
    for key in ("pooling", "drop_path"):
        value = getattr(config, key)
        if value is None:
            continue
        if not hasattr(model, key):
            raise UserError(f"eval.{key} sets model.{key}, which model={model.name} lacks.\nAdd eval.{key}=null.")
        model = frozen_copy(model, **{key: value})
    if config.train_positions and isinstance(model, ViTConfig):
        return frozen_copy(model, sincos=False)
    return model


def _usable(source: Source, encoder: FrozenEncoder, config: Config) -> Source:
    """Return the readable images with a label. The trainer would replace an unreadable one by another."""
    labelled = np.flatnonzero(source.labels != NO_LABEL)
    unreadable = encoder.unreadable(source, labelled)
    error = too_many_unreadable(source, unreadable, config.data.max_bad_fraction)
    if error:
        raise error
    usable = labelled[~np.isin(labelled, list(unreadable))]
    if len(usable) < config.train.batch_size:
        raise UserError(
            f"{len(usable)} training images are readable and have a label, "
            f"fewer than train.batch_size={config.train.batch_size}.\nLower train.batch_size."
        )
    return Subset(source, usable) if len(usable) < len(source) else source


def _last_checkpoint(folder: RunFolder) -> bytes:
    """Return a finished run's last checkpoint, and never the best, which the validation images chose."""
    finished = folder.status().get("state") == "finished"
    return os.fsencode(final_checkpoint(folder.checkpoints).folder) if finished else b""
