"""Opens the training and validation images that a config names."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from sslrun import comm
from sslrun.data.cache import cached_if_small, sample_shapes
from sslrun.data.catalog import Entry, catalog_entries
from sslrun.data.config import DataConfig
from sslrun.data.demo import DemoSource
from sslrun.data.filelist import index_list, list_root
from sslrun.data.folder import index_by_top_folder, index_folder
from sslrun.data.index import DamagedIndex, Index, is_index
from sslrun.data.index_cache import cached_index
from sslrun.data.labels import match_classes
from sslrun.data.packed import INDEX_FILE, packed_split, read_pack_index
from sslrun.data.paths import named_as_image
from sslrun.data.shards import find_shards, index_shards, shards_root
from sslrun.data.source import Source
from sslrun.data.stored import FileSource, ShardSource
from sslrun.data.subset import Subset, stratified
from sslrun.data.torchvision_sets import TorchvisionSet
from sslrun.errors import UserError

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "unlabeled"}


@dataclass
class Splits:
    train: Source
    val: Source | None
    """Its labels count in the training set's classes."""
    listing: bytes | None = None
    """The index of the training images, from which `open_splits` can open the same source again."""
    warnings: list[str] = field(default_factory=list)

    def cache(self, config: DataConfig, smallest_view: int, progress: bool) -> None:
        limit = config.cache_mb * 2**20
        self.train = cached_if_small(self.train, limit, smallest_view, progress)
        if self.val is not None:
            self.val = cached_if_small(self.val, limit, smallest_view, progress)


class _Location(NamedTuple):
    kind: str
    path: str
    key: str
    """How messages call it."""
    labels: str | None = None
    min_classes: int = 2


def open_splits(config: DataConfig, listing: bytes | None = None, match: bool = True) -> Splits:
    """All ranks call this together. Without `match`, the validation images keep their own classes."""
    if config.name == "demo":
        splits = Splits(DemoSource("train"), DemoSource("val"))
    else:
        splits = _open_torchvision(config) if config.name == "torchvision" else _open_indexed(config, listing)
        splits.warnings += _doubts_about(splits.train, config)
    if config.val_path is not None:
        kind = "folder" if config.name == "folder" else _kind_of(config.val_path)
        splits.val = _open_val(_Location(kind, config.val_path, "data.val_path", config.val_labels), config, splits)
    if splits.val is not None and match:
        splits.warnings += match_classes(splits.val, splits.train.classes)
    if config.fraction < 1:
        splits.train = Subset(splits.train, stratified(splits.train.labels, config.fraction, config.fraction_seed))
    return splits


def current_listing(config: DataConfig) -> bytes:
    """The index of the training images as they are now."""
    return _listing(_locate(config)[0], config)


def read_listing(listing: bytes) -> Index:
    if not is_index(listing):  # The first runs stored a folder's paths, each ended by a zero byte.
        return index_by_top_folder(os.fsdecode(listing).split("\0")[:-1], min_classes=2)
    try:
        return Index.from_bytes(listing)
    except DamagedIndex as error:
        raise UserError(f"The run's index of images cannot be used: {error}.") from None


def _open_torchvision(config: DataConfig) -> Splits:
    dataset = TorchvisionSet(config)
    if config.download:
        _once_for_all_ranks(dataset.download, "data.path")
    train, val = dataset.splits
    return Splits(dataset.open(train), None if config.val_path else dataset.open(val))


def _open_indexed(config: DataConfig, listing: bytes | None) -> Splits:
    train, val = _locate(config)
    if not listing or bool((index := read_listing(listing)).shards) != (train.kind in ("shards", "packed")):
        index = read_listing(listing := _listing(train, config))
    splits = Splits(_source(train, index, config), None, listing, index.warnings)
    if val is not None and config.val_path is None:
        splits.val = _open_val(val, config, splits)
    return splits


def _open_val(location: _Location, config: DataConfig, splits: Splits) -> Source:
    if location.kind == "packed":
        location = location._replace(
            path=packed_split(location.path, "val") or packed_split(location.path, "train") or location.path
        )
    index = read_listing(_listing(location._replace(min_classes=1), config))
    splits.warnings += index.warnings
    return _source(location, index, config)


def _locate(config: DataConfig) -> tuple[_Location, _Location | None]:
    """The training images, and the validation images that come with them."""
    assert config.path is not None
    if config.name == "catalog":
        train, val = catalog_entries(config)
        return _in_catalog(train, "training"), _in_catalog(val, "validation") if val else None
    if config.name == "packed" and (folder := packed_split(config.path, "train")):
        held_out = packed_split(config.path, "val")
        return _Location("packed", folder, "data.path"), _Location(
            "packed", held_out, "data.path"
        ) if held_out else None
    return _Location(config.name, config.path, "data.path", config.labels), None


def _in_catalog(entry: Entry, role: str) -> _Location:
    path, labels = entry
    kind = _kind_of(path)
    return _Location(kind, path, f"the catalog's {role} images", labels if path.lower().endswith(".npy") else None)


def _kind_of(path: str) -> str:
    if not os.path.isdir(path):
        if path.lower().endswith((".tar", ".tar.gz", ".tgz")) or ("*" in path and not os.path.exists(path)):
            return "shards"
        return "filelist" if os.path.exists(path) or os.path.splitext(path)[1] else "folder"
    if os.path.isfile(os.path.join(path, INDEX_FILE)) or packed_split(path, "train"):
        return "packed"
    if not os.access(path, os.R_OK):
        return "folder"
    with os.scandir(path) as entries:
        found = False
        for entry in entries:
            if not entry.name.startswith(".") and (entry.is_dir() or named_as_image(entry.name)):
                return "folder"
            found |= entry.name.lower().endswith(".tar")
    return "shards" if found else "folder"


def _listing(location: _Location, config: DataConfig) -> bytes:
    kind, path, key, labels, min_classes = location

    def produce() -> bytes:
        if kind == "packed":
            return read_pack_index(path, key)
        shards = find_shards(path, key) if kind == "shards" else []

        def build(watched: list[str]) -> Index:
            if kind == "folder":
                return index_folder(path, key, min_classes, watched)
            if kind == "shards":
                return index_shards(shards_root(path), shards, key, min_classes, watched)
            return index_list(path, labels, key, config, watched)

        identity = (location, os.path.realpath(path), shards, config.root, config.encoding, config.label_column)
        return cached_index(repr(identity), build, config.cache_index)

    return _once_for_all_ranks(produce, key)


def _source(location: _Location, index: Index, config: DataConfig) -> Source:
    if location.kind == "packed":
        return ShardSource(location.path, index, names_root="")
    if location.kind == "shards":
        return ShardSource(root := shards_root(location.path), index, names_root=root)
    return FileSource(location.path if location.kind == "folder" else list_root(location.path, config), index)


def _once_for_all_ranks(work: Callable[[], bytes | None], key: str) -> bytes:
    """Rank 0 does the work. All ranks get its result, or raise its refusal."""

    def marked() -> bytes:
        try:
            return b"+" + (work() or b"")
        except OSError as error:
            return _refusal(f"{key}: cannot read {error.filename or 'it'!r}: {error.strerror}.")
        except UserError as error:
            return _refusal(str(error))

    result = comm.from_first_rank(marked)
    if result.startswith(b"-"):
        raise UserError(result[1:].decode(errors="surrogatepass"))
    return result[1:]


def _refusal(message: str) -> bytes:
    return b"-" + message.encode(errors="surrogatepass")


def _doubts_about(train: Source, config: DataConfig) -> list[str]:
    doubts, size = [], config.size
    if train.classes and {name.lower() for name in train.classes} <= _SPLIT_NAMES:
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
