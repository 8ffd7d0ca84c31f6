"""Opens the images of `evaluate` and `embed`, and says where the network may have seen the validation images."""

import dataclasses
import os

import numpy as np

from sslrun.checkpoint.manifest import Manifest
from sslrun.commands.evaluate.config import Job
from sslrun.data.config import DataConfig
from sslrun.data.index.indexed_source import FileSource
from sslrun.data.overlap.by_origin import Paths, same_names, same_paths
from sslrun.data.overlap.outcome import NONE_LEFT_OUT, Overlap, recorded
from sslrun.data.source import Source
from sslrun.data.splits import Splits, held_out, open_sources, read_listing, used_images
from sslrun.run_folder import RunFolder, index_name
from sslrun.runtime import comm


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
            splits.overlap = _with_caveat(splits.overlap, _left_out_only_now(splits, of_the_run))
        elif of_the_run and splits.val is not None:
            seen = _among_the_runs_files(splits.val, RunFolder(str(job.network.run.dir)), of_the_run)
            splits.overlap = _with_caveat(splits.overlap, seen)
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


def _left_out_only_now(splits: Splits, manifest: Manifest) -> int:
    """Count the images that are left out now and that the run kept, as when it had other validation images."""
    record = manifest["data"].get("left_out")
    if record and splits.listing and manifest["data"]["index"] != index_name(splits.listing):
        return 0  # The images have been numbered anew since.
    return len(np.setdiff1d(splits.overlap.left_out, recorded(record)))


def _among_the_runs_files(val: Source, folder: RunFolder, manifest: Manifest) -> int:
    """Count the validation images whose paths the run trained on, as when it took a root with all its splits."""
    data = manifest["config"]["data"]
    val_paths = Paths.of(val)
    index = manifest["data"].get("index")
    if not (val_paths and index and data["name"] in ("folder", "filelist") and manifest["step"] > 0):
        return 0

    def count() -> int:
        listing = folder.stored_index(index)
        if listing is None:
            return 0
        root = data["path"]
        if data["name"] == "filelist":
            root = data.get("root") or os.path.dirname(root)
        trained = Paths(FileSource(root, read_listing(listing)))
        matches = same_paths(trained, val_paths, same_names(trained, val_paths))
        kept = np.setdiff1d(matches.train.indices, recorded(manifest["data"].get("left_out")))
        return len(np.unique(matches.with_training_images(kept).val.indices))

    return comm.json_from_first_rank(count)


def _with_caveat(overlap: Overlap, seen: int) -> Overlap:
    if not seen or overlap.caveat:
        return overlap
    caveat = (
        f"These scores may be too high: the run's own training did not leave out {seen:,} of the validation "
        "images, so its network has seen them."
    )
    return dataclasses.replace(overlap, caveat=caveat, warnings=[*overlap.warnings, caveat])
