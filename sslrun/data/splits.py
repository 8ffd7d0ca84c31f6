"""Opens the training and validation images that a config names."""

from dataclasses import dataclass, field

import numpy as np

from sslrun import comm
from sslrun.data.cache import cached_if_small, sample_shapes
from sslrun.data.config import DataConfig
from sslrun.data.demo import DemoSource
from sslrun.data.folder import FolderSource, list_images, require_folder
from sslrun.data.source import NO_LABEL, Source
from sslrun.data.subset import Subset, stratified

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "unlabeled"}


@dataclass
class Splits:
    train: Source
    val: Source | None
    """Its labels count in the training set's classes."""
    listing: bytes | None = None
    """The training folder's list of images, from which `open_splits` can open the same source again."""
    warnings: list[str] = field(default_factory=list)

    def cache(self, config: DataConfig, smallest_view: int, progress: bool) -> None:
        limit = config.cache_mb * 2**20
        self.train = cached_if_small(self.train, limit, smallest_view, progress)
        if self.val is not None:
            self.val = cached_if_small(self.val, limit, smallest_view, progress)


def open_splits(config: DataConfig, listing: bytes | None = None) -> Splits:
    splits = _whole_splits(config, listing)
    if config.fraction < 1:
        splits.train = Subset(splits.train, stratified(splits.train.labels, config.fraction, config.fraction_seed))
    return splits


def _whole_splits(config: DataConfig, listing: bytes | None) -> Splits:
    if config.name == "demo":
        return Splits(DemoSource("train"), DemoSource("val"))
    assert config.path is not None
    require_folder(config.path, "data.path")
    listing = listing or _list_once(config.path, "data.path")
    train = FolderSource(config.path, listing)
    splits = Splits(train, None, listing, _doubts_about(train, config.size))
    if config.val_path is not None:
        splits.val = FolderSource(config.val_path, _list_once(config.val_path, "data.val_path"), min_classes=1)
        splits.warnings += _match_classes(splits.val, train.classes)
    return splits


def _list_once(root: str, key: str) -> bytes:
    return comm.from_first_rank(lambda: list_images(root, key))


def _doubts_about(train: Source, size: int) -> list[str]:
    doubts = []
    if train.classes and {name.lower() for name in train.classes} <= _SPLIT_NAMES:
        doubts.append(
            f"The folders in data.path ({', '.join(train.classes)}) look like splits, and all are used for "
            "training. To hold one out, point data.path and data.val_path at one each."
        )
    side = max(map(min, sample_shapes(train)), default=size)
    if 2 * side <= size:
        doubts.append(f"The images are about {side} pixels, far below data.size={size}. Try data.size={side}.")
    return doubts


def _match_classes(val: Source, classes: list[str]) -> list[str]:
    """Renumber the validation labels by class name, and say which images kNN cannot score."""
    numbers = {name: number for number, name in enumerate(classes)}
    unknown = [name for name in val.classes if name not in numbers]
    # The extra entry is where NO_LABEL, as index -1, finds itself.
    renumbered = np.array([numbers.get(name, NO_LABEL) for name in val.classes] + [NO_LABEL])
    val.labels, val.classes = renumbered[val.labels], classes
    left_out = int((val.labels == NO_LABEL).sum())
    if not left_out or not (classes or len(unknown) > 1):
        return []
    examples = f" (such as {', '.join(map(repr, unknown[:3]))})" if unknown else ""
    return [
        f"kNN leaves out {left_out} of {len(val)} validation images: they are not in a class folder "
        f"that the training set has{examples}."
    ]
