"""Settles the images on which all models are scored, and a protocol that suits them."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from sslrun.commands.compare.config import Comparison, Entry
from sslrun.commands.evaluate.config import Job
from sslrun.data.source import NO_LABEL
from sslrun.data.splits import Splits, open_splits
from sslrun.errors import UserError
from sslrun.evaluation.protocols.registry import PROTOCOLS
from sslrun.settings import frozen_copy
from sslrun.weights.from_run import stored_config

log = logging.getLogger(__name__)

_ABOUT_IMAGES = ("rgb_bands", "nodata", "window", "region")
"""These keys of a run's `data` say how any network should read its images."""


def with_images(comparison: Comparison) -> Job:
    """Return the job with the images that all models get. They are opened once here, since no row is to blame."""
    job = comparison.job
    run_config = None
    if not job.names_images:
        for entry in comparison.entries:
            run_config = _config_of_run(entry)
            if run_config:
                log.info(f"The images are those of {entry.label}.")
                break
        else:
            log.warning("The images are the demo's. For your own, add data.path and data.val_path.")
    of_the_run = run_config["data"] if run_config else None
    if not comparison.names_protocol:
        with_masks = _with_protocol(job, "segmentation")
        data = with_masks.data_for({}, of_the_run)
        if data.masks and data.val_masks:
            log.info("The images have masks, so this is eval=segmentation.")
            job = with_masks
    data = job.data_for({}, of_the_run)
    splits = open_splits(data)
    job = dataclasses.replace(job.with_ignore_index_of(run_config), data=data, names_images=True)
    if of_the_run:
        job = dataclasses.replace(job, about_images={key: of_the_run.get(key) for key in _ABOUT_IMAGES})
    if comparison.names_protocol or data.masks:
        return job
    return _with_fitting_protocol(job, splits)


def _with_fitting_protocol(job: Job, splits: Splits) -> Job:
    """Return the job with another protocol in place of kNN, if the images do not allow that."""
    if any(source is not None and source.label_sets is not None for source in (splits.train, splits.val)):
        if splits.val is not None:
            return job
        log.warning(
            "Images with several labels are scored only on validation images, so this is eval=health. "
            "It shows a collapse, and not which is better."
        )
        return _with_protocol(job, "health")
    if len(np.setdiff1d(splits.train.labels, NO_LABEL)) < 2:
        log.warning("The images have no classes, so this is eval=health. It shows a collapse, and not which is better.")
        return _with_protocol(job, "health")
    if splits.val is None:
        log.info("There are no validation images, so this is eval=retrieval among the training images.")
        return _with_protocol(job, "retrieval")
    return job


def _with_protocol(job: Job, name: str) -> Job:
    return dataclasses.replace(job, name=name, eval=frozen_copy(PROTOCOLS[name].Config()))


def _config_of_run(entry: Entry) -> dict[str, Any] | None:
    """Return the config of an entry that is a run or a checkpoint, and None for any other."""
    if not entry.model.get("weights"):
        return None
    path = Path(os.path.expanduser(str(entry.model["weights"])))
    try:
        return stored_config(path)
    except (OSError, ValueError, UserError):  # Its row will say what is wrong.
        return None
