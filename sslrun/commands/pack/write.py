"""Writes a config's training and validation images as a pack."""

import functools
import logging
from pathlib import Path

import numpy as np
import torch

from sslrun.commands.pack.out_folder import require_empty, unfinished_pack
from sslrun.commands.pack.shrink import stored_form
from sslrun.commands.pack.shrink_bands import undeclared_nodata
from sslrun.data.config import DataConfig, PackConfig
from sslrun.data.loading.map_images import map_images
from sslrun.data.loading.unreadable import list_skipped, too_many_unreadable
from sslrun.data.source import Source, UnreadableImage
from sslrun.data.sources.packed import PackWriter
from sslrun.data.splits import open_splits
from sslrun.errors import RunError
from sslrun.runtime import hardware
from sslrun.runtime.processes import stopping_at_once
from sslrun.settings import frozen_copy

log = logging.getLogger(__name__)


def write_pack(data: DataConfig, config: PackConfig, out: Path) -> None:
    """Write the training and validation images into the folder `out`, whole or not at all."""
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    hardware.raise_open_file_limit()
    require_empty(out)
    splits = open_splits(data, match=False)
    for warning in splits.warnings:
        log.warning(warning)
    if config.shorter_side is not None and data.nodata is None:
        data = frozen_copy(data, nodata=undeclared_nodata(splits.train))
        if data.nodata is not None:
            log.info(f"{data.nodata:g} marks missing data, and counts in no average.")
    try:
        with stopping_at_once(), unfinished_pack(out) as folder:
            for name, source in (("train", splits.train), ("val", splits.val)):
                if source is not None:
                    _pack_split(source, folder / name, data, config)
    except OSError as error:
        if error.errno is None or error.filename == "/dev/shm":  # It is a worker's error, and none of the pack's disk.
            raise
        raise RunError(f"Cannot write the pack to {str(out)!r}: {error.strerror}. Nothing was kept.") from None


def _pack_split(source: Source, folder: Path, data: DataConfig, config: PackConfig) -> None:
    writer = PackWriter(folder, source, config.shard_mb * 2**20)
    unreadable = {}
    original_bytes = 0
    stored_bytes = 0
    too_large = 0
    results = map_images(
        functools.partial(stored_form, config, data), source, np.arange(len(source)), data.workers, folder.name
    )
    try:
        for index, result in results:
            if isinstance(result, UnreadableImage):
                unreadable[index] = str(result)
                list_skipped(folder.with_name("skipped.tsv"), source.name(index), str(result))
                error = too_many_unreadable(source, unreadable, data.max_bad_fraction)
                if error:
                    raise error
            else:
                writer.add(index, result.content, result.extension)
                original_bytes += result.original_bytes
                stored_bytes += len(result.content)
                too_large += result.too_large
    finally:
        writer.close_shard()
    writer.finish()
    summary = f"{folder.name}: {len(source) - len(unreadable):,} images, {stored_bytes / 2**20:,.1f} MiB"
    if config.shorter_side:
        summary += f" (from {original_bytes / 2**20:,.1f})"
    summary += f" in {len(writer.shards)} tar file"
    if len(writer.shards) != 1:
        summary += "s"
    if unreadable:
        summary += f"; left out {len(unreadable):,} unreadable"
    log.info(summary)
    if too_large:
        log.warning(
            f"{folder.name}: {too_large:,} DICOM files keep their size, since shrinking would lose their windows."
        )
