"""Loads the network and opens the images of `evaluate` and `embed`, and names their result."""

import dataclasses
import logging
import os
from pathlib import Path

import numpy as np
import torch

from sslrun.checkpoint.manifest import read_manifest
from sslrun.commands.evaluate.bands import before_the_bands, with_bands
from sslrun.commands.evaluate.config import Job
from sslrun.commands.evaluate.digest import result_digest
from sslrun.commands.evaluate.images import open_images
from sslrun.data.bands.describe import describe_bands
from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.splits import Splits
from sslrun.evaluation.context import Context
from sslrun.evaluation.features import FrozenEncoder
from sslrun.evaluation.results import require_writable
from sslrun.runtime import comm
from sslrun.runtime.precision import Precision
from sslrun.settings import frozen_copy
from sslrun.weights.config import NetworkChoice, NetworkRunConfig
from sslrun.weights.network import Network, load_network

log = logging.getLogger(__name__)

_DEFAULT_FOLDER = "evaluations"
_SKIPPED_SHOWN = 5
_CHOOSING_IMAGES = ("path", "val_path", "val_split", "labels", "val_labels", "root", "encoding")
"""A training may continue with other values of these, but they change a score."""
_CHOOSING_IMAGES_IF_SET = ("val_root", "val_label_column", "val_positions")
"""These count only if they are set, so that a fine-tuning of a release without them finds its folder again."""


def prepare(job: Job, device: torch.device, cores: int) -> tuple[Job, Network, Context, str]:
    """Return the job with what it takes from a run, the network, a context, and a digest of what decides the result."""
    network = _load_on_all_ranks(before_the_bands(job.network))
    of_the_run = None
    manifest = None
    if job.network.run.dir:
        manifest = read_manifest(Path(str(network.model.weights)))
        run_config = manifest["config"]
        job = job.with_ignore_index_of(run_config)
        of_the_run = run_config["data"]
    shape = network.preprocessing
    data = job.data_for({"size": shape.size}, of_the_run)
    splits, listed_images = open_images(job, data, manifest)
    data = with_bands(job, network, data, splits)
    pixel_format = PixelFormat.of(data)
    if (pixel_format, data.mean, data.std) != (shape.pixel_format, shape.mean, shape.std):
        choice = _pinned(job.network, network.model.weights)
        network = load_network(frozen_copy(choice, mean=data.mean, std=data.std, pixel_format=pixel_format))
    precision = Precision.resolve(job.precision, device)
    places = [getattr(data, key) for key in _CHOOSING_IMAGES]
    places += [{key: getattr(data, key)} for key in _CHOOSING_IMAGES_IF_SET if getattr(data, key)]
    if job.eval.reads_masks:
        places += [data.masks, data.val_masks, data.mask_classes, data.require_masks]
    # A Dataset has no path that would tell it from another of its length.
    contents = [source.digest for source in (job.datasets.train, job.datasets.val) if source is not None]
    digest = result_digest(job, network, data, [*places, listed_images, *contents])
    if device.type == "cuda" and not job.eval.trains:
        # By default fp32 convolutions round to TF32, which would move the features in the third digit.
        torch.backends.cudnn.allow_tf32 = False
    encoder = FrozenEncoder(network.backbone, network.backbone.feature_dim, data, precision, job.eval.batch_size, cores)
    context = Context(splits, encoder, job.seed, job.views_for(data.size))
    log.info(network.report)
    log.info(
        f"{job.name} on {data.path or data.name} at {data.size} pixels; "
        f"{comm.world_size()} x {device.type} in {precision.name}"
    )
    for line in describe_bands(data):
        log.info(line)
    for warning in network.warnings + splits.warnings + splits.overlap.warnings:
        context.warn(warning)
    return job, network, context, digest


def follow_the_run(context: Context, splits: Splits) -> None:
    """Have the context score a fine-tuning on its run's splits. A continued one keeps the images it began with."""
    same_images = np.array_equal(context.splits.overlap.left_out, splits.overlap.left_out)
    if same_images and context.splits.train.classes == splits.train.classes:
        return
    context.warnings[:] = [warning for warning in context.warnings if warning not in context.splits.overlap.warnings]
    context.splits = dataclasses.replace(splits)
    for warning in splits.overlap.warnings:
        context.warn(warning)


def _load_on_all_ranks(choice: NetworkChoice) -> Network:
    """Load the network on rank 0 first, which makes any download and picks the checkpoint of a running run."""
    first = load_network(choice) if comm.rank() == 0 else None
    weights = os.fsdecode(comm.from_first_rank(lambda: os.fsencode((first and first.model.weights) or "")))
    return first or load_network(_pinned(choice, weights))


def _pinned(choice: NetworkChoice, weights: str | None) -> NetworkChoice:
    """Return the choice of the very checkpoint, file or commit that has been loaded before."""
    if choice.model is None:
        return dataclasses.replace(choice, run=NetworkRunConfig(weights))
    return dataclasses.replace(choice, model=dataclasses.replace(choice.model, weights=weights or None))


def destination(job: Job, digest: str, suffix: str) -> Path:
    """Return `out`, or else a file named after the settings, once it is known to be writable."""
    origin = job.network.model.name if job.network.model else Path(str(job.network.run.dir)).name
    name = f"{origin[:100].replace(os.sep, '_')}-{job.name}-{digest}{suffix}"
    out = Path(job.out or os.path.abspath(os.path.join(_DEFAULT_FOLDER, name)))
    if comm.rank() == 0:
        require_writable("out", out)
    return out


def warn_of_skipped(context: Context, out: Path) -> None:
    """Warn of the unreadable images, if there were any, and name the first few."""
    skipped = list(context.encoder.skipped.items())
    if skipped:
        shown = "".join(f"\n  {name!r}: {reason}" for name, reason in skipped[:_SKIPPED_SHOWN])
        count = "1 unreadable image" if len(skipped) == 1 else f"{len(skipped):,} unreadable images"
        log.warning(f"Left out {count}; `skipped` in {out.name} lists all.{shown}")
