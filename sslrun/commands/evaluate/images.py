"""Opens the images of `evaluate` and `embed`, and says where the network may have seen the validation images."""

import dataclasses

import numpy as np

from sslrun.checkpoint.manifest import Manifest
from sslrun.commands.evaluate.config import Job
from sslrun.data.config import DataConfig
from sslrun.data.overlap.outcome import NONE_LEFT_OUT, Overlap, recorded
from sslrun.data.splits import Splits, held_out, open_sources, used_images
from sslrun.run_folder import index_name


def open_images(job: Job, data: DataConfig, of_the_run: Manifest | None) -> tuple[Splits, int]:
    """Return the splits, and how many training images there would be with none left out.

    A fine-tuning's folder is named after that number, so that it is found again whatever its run leaves out.
    """
    sources = open_sources(data, datasets=job.datasets)
    if job.name == "embed":
        splits = _with_every_image(sources, data)
    else:
        splits = held_out(sources, data)
        if of_the_run and _trained_on(of_the_run, data, sources):
            splits.overlap = _with_what_the_run_saw(splits, of_the_run)
    return splits, len(used_images(sources.train, data, NONE_LEFT_OUT))


def _with_every_image(sources: Splits, data: DataConfig) -> Splits:
    """`embed` scores nothing, and its users expect a row for each image."""
    splits = held_out(sources, data, NONE_LEFT_OUT)
    shared = splits.overlap.in_training
    warnings = []
    if shared:
        warnings.append(
            f"The training images include {shared:,} of the validation images. embed writes a row for every image, "
            "so leave those out of any score that you compute."
        )
    splits.overlap = Overlap(in_training=shared, warnings=warnings)
    return splits


def _trained_on(manifest: Manifest, data: DataConfig, sources: Splits) -> bool:
    """Return whether a run was given the same source of training images."""
    keys = ("name", "path", "dataset", "split")
    same_keys = all(manifest["config"]["data"].get(key) == getattr(data, key) for key in keys)
    return same_keys and manifest["step"] > 0 and manifest["data"].get("digest") == sources.train.digest


def _with_what_the_run_saw(splits: Splits, manifest: Manifest) -> Overlap:
    """Add a caveat if the run did not leave out what is left out now, as when it had other validation images."""
    overlap = splits.overlap
    record = manifest["data"].get("left_out")
    if record and splits.listing and manifest["data"]["index"] != index_name(splits.listing):
        return overlap  # The images have been numbered anew since.
    seen = np.setdiff1d(overlap.left_out, recorded(record))
    if not len(seen):
        return overlap
    caveat = (
        f"These scores may be too high: the run's own training did not leave out {len(seen):,} of the validation "
        "images, so its network has seen them."
    )
    return dataclasses.replace(overlap, caveat=caveat, warnings=[*overlap.warnings, caveat])
