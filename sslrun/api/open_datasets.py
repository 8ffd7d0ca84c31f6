"""Makes sources of the caller's Datasets: checks their items, and finds their labels and classes."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

from sslrun.data.datasets import Datasets
from sslrun.data.images.arrays import ArrayPicture
from sslrun.data.index.labels import Labels, canonical
from sslrun.data.loading.map_images import map_images
from sslrun.data.source import NO_LABEL, Source, UnreadableImage, values_of
from sslrun.data.sources.dataset import DatasetSource
from sslrun.data.sources.dataset_items import ACCEPTED, Label, WrongItem, label_of
from sslrun.errors import UserError, brief

log = logging.getLogger(__name__)

_SMALL = 4096
"""Up to this many items, every one is read before the run."""
_SAMPLES = 64
_READ_BY_ONE_PROCESS = 60_000
"""Up to this many items are read without workers, between which an open file of the Dataset would be shared."""


class _Opened(NamedTuple):
    source: DatasetSource
    names: list[str] | None
    """What the Dataset calls its classes 0, 1 and so on."""


class _Seen(NamedTuple):
    """What reading an item has shown."""

    label: Label
    is_pair: bool
    is_path: bool
    digest: bytes


def open_datasets(dataset: Any, val_dataset: Any, workers: int | None) -> Datasets:
    """Return the sources of those that are not None. `workers` is `data.workers`."""
    # OpenMP's threads do not survive the fork of the ranks, so a transform must start none here.
    torch.set_num_threads(1)
    train = None
    val = None
    if dataset is not None:
        train = _open(dataset, "dataset", workers)
        # As in a folder, a single class is no labelling. A Dataset without labels often gives 0 for each image.
        _number_labels(train.source, train.names, min_classes=2)
    if val_dataset is not None:
        val = _open(val_dataset, "val_dataset", workers)
        _number_labels(val.source, _names_for_validation(train, val), min_classes=1)
    return Datasets(train.source if train else None, val.source if val else None)


def _open(dataset: Any, argument: str, workers: int | None) -> _Opened:
    _require_dataset(dataset, argument)
    source = DatasetSource(_as_files(dataset), argument)
    indices: Sequence[int] = range(len(source))
    if len(source) > _SMALL:
        indices = source.spread_indices(_SAMPLES)
    seen = dict(_read(source, indices, workers=0))
    if not seen:
        raise UserError(f"No item of {argument}= that was tried is readable, such as {_first_fault(source)}.")
    _require_repeatable(source, seen)
    _warn_if_normalised(source, min(seen))

    targets = _targets(dataset)
    names = _class_names(dataset)
    if targets is not None and all(targets[index] == item.label for index, item in seen.items()):
        labels = targets
    else:
        labels = _read_labels(source, seen, workers)
        if targets is not None:
            names = None  # They belong to the targets, which something has changed on their way into the items.
    source.given_labels = labels
    source.gives_paths = all(item.is_path for item in seen.values())
    source.digest = _digest(labels, seen)
    return _Opened(source, names)


def _require_dataset(dataset: Any, argument: str) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, str | bytes | os.PathLike):
        raise UserError(f'{argument}= is a {kind}.\nFor a folder of images, pass "data=folder" and "data.path=DIR".')
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UserError(
            f"{argument}= is a {kind}, which lacks __len__ or __getitem__.\n"
            f"Pass a Dataset or a list, and of a DataLoader its .dataset. {ACCEPTED}"
        )
    try:
        length = len(dataset)
    except Exception as error:
        raise UserError(
            f"len({argument}) raised {type(error).__name__}: {brief(error)}\n"
            "Pass a list, or an instance of a Dataset whose __len__ gives the number of items."
        ) from None
    if length == 0:
        raise UserError(f"{argument}= is empty.\nPass a Dataset with images, or leave out the argument.")
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise UserError(
            f"{argument}= is a {kind} with keys such as {next(iter(dataset))!r}, and has no item 0.\n"
            "Pass the one of its values that holds the images, or a list."
        )
    # Its rows would pass for grey images of a few columns.
    if isinstance(dataset, np.ndarray) and dataset.ndim == 3 and dataset.shape[2] <= 4:
        raise UserError(
            f"{argument}= is an array of shape {list(dataset.shape)}, which is one image.\nPass [image], or an array "
            "[images, height, width] or [images, height, width, channels]."
        )


def _as_files(dataset: Any) -> Any:
    """Return the paths and labels of an ImageFolder that only decodes, so that it is decoded as `data=folder` is."""
    if type(dataset) is Subset:
        return Subset(_as_files(dataset.dataset), dataset.indices)
    if type(dataset) is not ImageFolder:
        return dataset
    if dataset.loader is default_loader and dataset.transform is None and dataset.target_transform is None:
        return dataset.samples
    return dataset


def _read(source: DatasetSource, indices: Sequence[int], workers: int | None) -> Iterator[tuple[int, _Seen]]:
    """Yield the readable ones of these items."""
    for index, seen in map_images(_look_at, source, np.asarray(indices), workers, f"Reading {source.argument}"):
        if isinstance(seen, UserError):
            raise seen
        if not isinstance(seen, UnreadableImage):
            yield index, seen


def _look_at(source: Source, index: int) -> _Seen | UserError:
    assert isinstance(source, DatasetSource)
    try:
        item = source.item(index)
        return _Seen(item.label, item.is_pair, item.path is not None, hashlib.sha256(item.identity()).digest())
    except UserError as error:  # Raised in a worker, it would be buried in a traceback.
        return error


def _first_fault(source: DatasetSource) -> str:
    try:
        values_of(source.open(0))
    except UnreadableImage as error:
        return f"{source.name(0)}: {error}"
    return source.name(0)


def _require_repeatable(source: DatasetSource, seen: dict[int, _Seen]) -> None:
    indices = [index for index in source.spread_indices(_SAMPLES) if index in seen]
    for index, again in _read(source, indices, workers=0):
        if again != seen[index]:
            raise UserError(
                f"{source.argument}[{index}] is different each time it is read, so the run could be neither "
                "repeated nor continued.\nRemove the Dataset's random transforms. sslrun crops and augments the "
                "images itself, as the keys of `views` say."
            )


def _warn_if_normalised(source: DatasetSource, index: int) -> None:
    """Floats of any range may be measurements. But grey or RGB within 3 of zero is mostly a normalised photo."""
    with contextlib.suppress(UnreadableImage):
        picture = source.open(index)
        if not isinstance(picture, ArrayPicture) or picture.bands.count not in (1, 3):
            return
        if picture.bands.dtype.kind != "f":
            return
        if picture.values().min() < 0 and np.abs(picture.values()).max() <= 3:
            log.warning(
                f"{source.argument}[{index}] has negative values, so it counts as measurements, which "
                "get no colour augmentation. For photographs, leave out any Normalize: sslrun normalises itself."
            )


def _targets(dataset: Any) -> list[Label] | None:
    """Return the labels that the Dataset lists, as those of torchvision do, if it lists one for each item."""
    if type(dataset) is Subset:
        whole = _targets(dataset.dataset)
        return whole and [whole[index] for index in dataset.indices]
    targets = getattr(dataset, "targets", None)
    if isinstance(targets, np.ndarray | torch.Tensor):
        targets = targets.tolist()
    if not (isinstance(targets, list | tuple) and len(targets) == len(dataset)):
        return None
    try:
        return [label_of(target) for target in targets]
    except WrongItem:
        return None


def _class_names(dataset: Any) -> list[str] | None:
    """Return the Dataset's `classes`, if they are distinct names."""
    if type(dataset) is Subset:
        return _class_names(dataset.dataset)
    classes = getattr(dataset, "classes", None)
    if not (isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes)):
        return None
    names = [canonical(name) for name in classes]
    if len(set(names)) < len(names):
        return None
    return names


def _read_labels(source: DatasetSource, seen: dict[int, _Seen], workers: int | None) -> list[Label]:
    """Return each item's label, and read the items that have not been seen unless all so far are bare images."""
    labels: list[Label] = [None] * len(source)
    for index, item in seen.items():
        labels[index] = item.label
    if len(source) > _SMALL and any(item.is_pair for item in seen.values()):
        if len(source) <= _READ_BY_ONE_PROCESS:
            workers = 0
        for index, item in _read(source, range(len(source)), workers):
            labels[index] = item.label
    return labels


def _digest(labels: list[Label], seen: dict[int, _Seen]) -> str:
    digest = hashlib.sha256(json.dumps(labels).encode())
    for item in seen.values():
        digest.update(item.digest)
    return digest.hexdigest()


def _names_for_validation(train: _Opened | None, val: _Opened) -> list[str] | None:
    """Classes are matched by name. Where only one of two Datasets names its numbers, equal numbers are one class."""
    if train is None or any(isinstance(label, str) for label in train.source.given_labels):
        return val.names
    if train.names is None or train.source.classes != train.names:
        return None
    if val.names is not None:
        return val.names
    # A number beyond the training set's classes is a class that it lacks.
    unknown = {label for label in val.source.given_labels if isinstance(label, int) and label >= len(train.names)}
    return train.names + [str(number) for number in range(len(train.names), max(unknown, default=0) + 1)]


def _number_labels(source: DatasetSource, names: list[str] | None, min_classes: int) -> None:
    """Set the source's `labels` and `classes`. Both numbers and texts are numbered in sorted order."""
    given = source.given_labels
    distinct = set(given) - {None}
    if len(distinct) < min_classes:
        return
    numbers = [label for label in distinct if isinstance(label, int)]
    if len(numbers) == len(distinct) and names is not None and max(numbers) < len(names):
        source.labels = np.array([NO_LABEL if label is None else label for label in given], np.int64)
        source.classes = names
        return
    texts = Labels()
    for label in given:
        texts.add("" if label is None else str(label))
    if len(numbers) == len(distinct):
        source.take_labels(texts.by_value())
    else:
        source.take_labels(texts.by_name())
