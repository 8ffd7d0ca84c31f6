"""Opens the training and validation images that a config names."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from sslrun.data.config import DataConfig
from sslrun.data.datasets import NO_DATASETS, Datasets
from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.in_memory import cached_if_small, sample_shapes
from sslrun.data.index.index import DamagedIndex, Index, is_index
from sslrun.data.index.labels import match_classes, named_by_position
from sslrun.data.index.layout import index_by_top_folder
from sslrun.data.index.paths import SPLIT_OF_WORD
from sslrun.data.locate import Location, locate, locate_val_path
from sslrun.data.overlap.matches import NO_MATCHES
from sslrun.data.overlap.outcome import NONE_LEFT_OUT, Overlap, describe, to_leave_out
from sslrun.data.overlap.search import find_overlap
from sslrun.data.source import Source, labels_of
from sslrun.data.sources.demo import DemoSource
from sslrun.data.sources.torchvision_sets import TorchvisionSet
from sslrun.data.subset import Subset, class_sizes, stratified
from sslrun.errors import UserError
from sslrun.runtime import comm


@dataclass
class Splits:
    train: Source
    val: Source | None
    """The validation labels are positions in the training set's classes."""
    listing: bytes | None = None
    """This is the training images' index as bytes, from which `open_sources` can open the same source again."""
    warnings: list[str] = field(default_factory=list)
    overlap: Overlap = field(default_factory=Overlap)
    """This says what became of the images that both sets hold. It has warnings of its own."""

    def cache(self, config: DataConfig, largest_view: int, progress: bool) -> None:
        limit = config.cache_mb * 2**20
        pixel_format = PixelFormat.of(config)
        self.train = cached_if_small(self.train, limit, largest_view, progress, pixel_format)
        if self.val is not None:
            self.val = cached_if_small(self.val, limit, largest_view, progress, pixel_format)


def open_splits(
    config: DataConfig, listing: bytes | None = None, match: bool = True, datasets: Datasets = NO_DATASETS
) -> Splits:
    """Open the training and validation images. All ranks call this together.

    Without `match`, the two sets are not compared: each keeps its own classes, and the images that both hold.
    """
    sources = open_sources(config, listing, datasets)
    if match:
        return held_out(sources, config)
    sources.train = _part(sources.train, used_images(sources.train, config, NONE_LEFT_OUT))
    return sources


def open_sources(config: DataConfig, listing: bytes | None = None, datasets: Datasets = NO_DATASETS) -> Splits:
    """Open the two sources whole, each with its own classes. All ranks call this together."""
    if config.name == "demo":
        splits = Splits(DemoSource("train"), DemoSource("val"))
    elif config.name == "python":
        splits = _open_dataset(config, datasets)
    elif config.name == "torchvision":
        splits = _open_torchvision(config)
        splits.warnings += _doubts_about(splits.train, config)
    else:
        splits = _open_indexed(config, listing)
        splits.warnings += _doubts_about(splits.train, config)
    if datasets.val is not None:
        splits.val = datasets.val
    elif config.val_path is not None:
        splits.val = _open_val(locate_val_path(config), config, splits)
    return splits


def held_out(sources: Splits, config: DataConfig, left_out: np.ndarray | None = None) -> Splits:
    """Return the splits in which no validation image is trained on. All ranks call this together.

    A continued run gives the training images that it `left_out` when it began, and then no others are.
    """
    whole = sources.train
    val = copy.copy(sources.val)  # Its labels are renumbered below.
    matches = NO_MATCHES
    if val is not None and not isinstance(val, DemoSource):  # The demo's two sets have no image in common.
        matches = find_overlap(whole, val, config.cache_index)
    if left_out is None:
        left_out = to_leave_out(matches, whole)
    used = used_images(whole, config, left_out)
    train = _part(whole, used)
    if len(left_out):
        _drop_emptied_classes(train, whole, left_out)
    warnings = list(sources.warnings)
    if val is not None:
        warnings += match_classes(val, train.classes, train.label_values)
    return Splits(train, val, sources.listing, warnings, describe(matches, whole, val, left_out, used))


def used_images(whole: Source, config: DataConfig, left_out: np.ndarray) -> np.ndarray:
    """Return the indices of the training images that remain, or of their share in `data.fraction`."""
    remaining = np.delete(np.arange(len(whole)), left_out)
    if config.fraction == 1:
        return remaining
    return remaining[stratified(whole.labels[remaining], config.fraction, config.fraction_seed)]


def _part(whole: Source, indices: np.ndarray) -> Source:
    if len(indices) == len(whole):
        return whole
    return Subset(whole, indices)


def _drop_emptied_classes(train: Source, whole: Source, left_out: np.ndarray) -> None:
    """Drop the classes that only validation images had, such as the validation folder inside the training folder."""
    remaining = labels_of(whole, np.delete(np.arange(len(whole)), left_out))
    kept = np.flatnonzero((class_sizes(remaining) > 0) | (class_sizes(whole) == 0))
    if len(kept) < len(whole.classes):
        label_values = None if whole.label_values is None else whole.label_values[kept]
        match_classes(train, [whole.classes[label] for label in kept], label_values)


def current_listing(config: DataConfig) -> bytes:
    """Return the index of the training images as they are now."""
    return _listing(locate(config)[0], config)


def read_listing(listing: bytes) -> Index:
    if not is_index(listing):  # The first runs stored a folder's paths, each ended by a zero byte.
        return index_by_top_folder(os.fsdecode(listing).split("\0")[:-1], min_classes=2)
    try:
        return Index.from_bytes(listing)
    except DamagedIndex as error:
        raise UserError(f"The run's index of images cannot be used: {error}.") from None


def _open_dataset(config: DataConfig, datasets: Datasets) -> Splits:
    if datasets.train is None:
        raise UserError(
            "The images of this run are a Python program's Dataset, which the run folder does not hold.\n"
            "Call sslrun.train, evaluate or embed with dataset=, or name other images with data=folder data.path=DIR."
        )
    return Splits(datasets.train, None, warnings=_doubts_about(datasets.train, config))


def _open_torchvision(config: DataConfig) -> Splits:
    dataset = TorchvisionSet(config)
    if config.download:
        _once_for_all_ranks(dataset.download, "data.path")
    train, val = dataset.splits
    if config.val_path:
        return Splits(dataset.open(train), None)
    return Splits(dataset.open(train), dataset.open(val))


def _open_indexed(config: DataConfig, listing: bytes | None) -> Splits:
    train, val = locate(config)
    index = read_listing(listing) if listing else None
    if index is None or not train.can_open(index):
        listing = _listing(train, config)
        index = read_listing(listing)
    splits = Splits(train.open(index, config), None, listing, index.warnings)
    if val is not None and config.val_path is None:
        splits.val = _open_val(val, config, splits)
    return splits


def _open_val(location: Location, config: DataConfig, splits: Splits) -> Source | None:
    index = read_listing(_listing(location, config))
    if not len(index.labels):  # Only listing an archive shows whether it has a validation split.
        return None
    splits.warnings += index.warnings
    if config.val_positions:
        index.classes = named_by_position(index.classes, splits.train.classes)
        index.label_values = None
    return location.open(index, config)


def _listing(location: Location, config: DataConfig) -> bytes:
    """Return the index of a location as bytes. Rank 0 builds it or takes it from the cache."""
    return _once_for_all_ranks(lambda: location.listing(config), location.key)


def _once_for_all_ranks(work: Callable[[], bytes | None], key: str) -> bytes:
    """Do the work on rank 0. All ranks get its result, or raise its refusal."""

    def reading() -> bytes:
        try:
            return work() or b""
        except OSError as error:
            raise UserError(f"{key}: cannot read {error.filename or 'it'!r}: {error.strerror}.") from None

    return comm.from_first_rank(reading)


def _doubts_about(train: Source, config: DataConfig) -> list[str]:
    doubts = []
    size = config.size
    # Folders, lists and archives are judged as they are indexed, and get the keys to type.
    is_judged = config.name not in ("python", "packed", "parquet")
    if not is_judged and train.classes and {name.lower() for name in train.classes} <= SPLIT_OF_WORD.keys():
        doubts.append(
            f"The classes in data.path ({', '.join(train.classes)}) look like splits, and all are used for "
            "training. To hold one out, point data.path and data.val_path at one each."
        )
    side = max(map(min, sample_shapes(train)), default=size)
    if 2 * side <= size:
        doubts.append(f"The images are about {side} pixels, far below data.size={size}. Try data.size={side}.")
    elif config.name == "torchvision" and side >= 3 * size:
        doubts.append(f"The images have {side} pixels, far above data.size={size}. Try data.size={side}.")
    return doubts
