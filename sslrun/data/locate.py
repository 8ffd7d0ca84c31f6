"""Finds where a config's images are, and which kind of source each place is."""

import os
from typing import NamedTuple

from sslrun.data.config import DataConfig
from sslrun.data.index import paths
from sslrun.data.index.cache import cached_index
from sslrun.data.index.index import Index
from sslrun.data.index.indexed_source import FileSource, ShardSource
from sslrun.data.index.place import Place
from sslrun.data.source import Source
from sslrun.data.sources.archive_files import find_archives, kind_of_archives
from sslrun.data.sources.filelist import index_list, list_root
from sslrun.data.sources.folder import index_folder
from sslrun.data.sources.nearby_lists import advice_on_labels
from sslrun.data.sources.packed import INDEX_FILE, packed_split, read_pack_index
from sslrun.data.sources.parquet.indexing import index_parquet
from sslrun.data.sources.parquet.source import ParquetSource
from sslrun.data.sources.shards import find_shards, index_shards, shards_root
from sslrun.data.sources.vissl_catalog import Entry, catalog_entries
from sslrun.data.sources.zip.indexing import index_zip
from sslrun.data.sources.zip.source import ZipSource
from sslrun.settings import frozen_copy

_CONTAINER_OF_KIND = {"shards": "tar", "packed": "tar", "zip": "zip", "parquet": "parquet"}
_INDEXERS_OF_SPLITS = {"parquet": index_parquet, "zip": index_zip}
"""These kinds may hold the validation images too."""
_KEYS_OF_A_READING = (
    *("root", "encoding", "exclude", "split", "split_column"),
    *("image_column", "label_column", "label_separator", "repeated_rows"),
)


class Location(NamedTuple):
    kind: str
    """The kind is folder, filelist, shards, packed, zip or parquet."""
    path: str
    key: str
    """Messages call the location by this name."""
    labels: str | None = None
    min_classes: int = 2

    @property
    def is_validation(self) -> bool:
        return self.min_classes == 1

    def own_keys(self, config: DataConfig) -> DataConfig:
        """Return the config in which `root`, `label_column` and `split` are those that hold for this location."""
        if self.is_validation:
            root = config.val_root or config.root
            label_column = config.val_label_column or config.label_column
            config = frozen_copy(config, root=root, label_column=label_column, split=config.val_split)
        if config.name in ("catalog", "torchvision"):  # Their splits are entries of their own.
            config = frozen_copy(config, split=None)
        return config

    def listing(self, config: DataConfig) -> bytes:
        """Return the location's index as bytes, from the cache if it is there. This may raise OSError."""
        if self.kind == "packed":
            return read_pack_index(self.path, self.key)
        config = self.own_keys(config)
        place = Place(self.path, self.key, config, self.is_validation)
        shards = find_shards(self.path, self.key) if self.kind == "shards" else []
        if self.kind in _INDEXERS_OF_SPLITS:
            shards = find_archives(self.path, self.key, self.kind)

        def build(watched: list[str]) -> Index:
            if self.kind in _INDEXERS_OF_SPLITS:
                return _INDEXERS_OF_SPLITS[self.kind](place, shards, watched)
            if self.kind == "folder":
                index = index_folder(place, watched)
                index.warnings += advice_on_labels(place, index)
                return index
            if self.kind == "shards":
                return index_shards(place, shards, watched)
            return index_list(place, self.labels, watched)

        identity = (self, os.path.realpath(self.path), shards, [getattr(config, key) for key in _KEYS_OF_A_READING])
        return cached_index(repr(identity), build, config.cache_index)

    def can_open(self, index: Index) -> bool:
        """A run may move between loose files and archives, and the index of one kind cannot read another."""
        if index.shards:
            return index.container == _CONTAINER_OF_KIND.get(self.kind)
        return self.kind not in _CONTAINER_OF_KIND or index.container == self.kind  # Parquet may list loose files.

    def open(self, index: Index, config: DataConfig) -> Source:
        if self.kind == "packed":
            return ShardSource(self.path, index, names_root="")
        if self.kind == "shards":
            root = shards_root(self.path)
            return ShardSource(root, index, names_root=root)
        if self.kind == "zip":
            return ZipSource(shards_root(self.path), index)
        if self.kind == "parquet":
            source = ParquetSource if index.shards else FileSource
            return source(shards_root(self.path), index)
        if self.kind == "folder":
            return FileSource(self.path, index)
        return FileSource(list_root(self.path, self.own_keys(config)), index)


def locate(config: DataConfig) -> tuple[Location, Location | None]:
    """Return the location of the training images, and of the validation images that come with them."""
    assert config.path is not None
    if config.name == "catalog":
        return _locate_in_catalog(config)
    if config.name == "packed":
        train_folder = packed_split(config.path, "train")
        val_folder = packed_split(config.path, "val")
        if train_folder:
            train = Location("packed", train_folder, "data.path")
            if not val_folder:
                return train, None
            return train, _for_validation(train._replace(path=val_folder))
    train = Location(config.name, config.path, "data.path", config.labels)
    if config.name in _INDEXERS_OF_SPLITS:
        return train, _for_validation(train)
    if config.name == "filelist" and config.val_split:
        return train, _for_validation(train._replace(key="data.val_split"))
    return train, None


def locate_val_path(config: DataConfig) -> Location:
    assert config.val_path is not None
    kind = _kind_of(config.val_path)
    return _for_validation(Location(kind, config.val_path, "data.val_path", config.val_labels))


def _for_validation(location: Location) -> Location:
    """Adapt a location to validation, where one class is enough and a whole pack means its validation images."""
    path = location.path
    if location.kind == "packed":
        path = packed_split(path, "val") or packed_split(path, "train") or path
    return location._replace(path=path, min_classes=1)


def _locate_in_catalog(config: DataConfig) -> tuple[Location, Location | None]:
    train_entry, val_entry = catalog_entries(config)
    train = _in_catalog(train_entry, "training")
    if val_entry is None:
        return train, None
    return train, _for_validation(_in_catalog(val_entry, "validation"))


def _in_catalog(entry: Entry, role: str) -> Location:
    path, labels = entry
    if not path.lower().endswith(".npy"):
        labels = None
    return Location(_kind_of(path), path, f"the catalog's {role} images", labels)


def _kind_of(path: str) -> str:
    kind = kind_of_archives(path)
    if kind:
        return kind
    if not os.path.isdir(path):
        if paths.named_as_tar(path) or ("*" in path and not os.path.exists(path)):
            return "shards"
        if os.path.exists(path) or os.path.splitext(path)[1]:
            return "filelist"
        return "folder"
    if os.path.isfile(os.path.join(path, INDEX_FILE)) or packed_split(path, "train"):
        return "packed"
    if not os.access(path, os.R_OK):
        return "folder"
    with os.scandir(path) as entries:
        has_tar_files = False
        for entry in entries:
            if not entry.name.startswith(".") and (entry.is_dir() or paths.named_as_plain_image(entry.name)):
                return "folder"
            has_tar_files |= entry.name.lower().endswith(".tar")
    return "shards" if has_tar_files else "folder"
