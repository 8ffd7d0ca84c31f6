"""Joins the two stages: crops from worker processes, views on the device."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from sslrun.data.batch import Batch
from sslrun.data.config import DataConfig
from sslrun.data.loading.shared_memory import PackedBatch, SharedBuffer
from sslrun.data.loading.upload import uploaded_ahead
from sslrun.data.loading.workers import ITEMS_AHEAD, in_workers
from sslrun.data.sampler import Samples, samples_at
from sslrun.data.source import Source
from sslrun.data.views.augment import Augmenter
from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.crops import BoxChooser, Cropper, Crops, blank_crops
from sslrun.data.views.parameters import COLUMNS, draw
from sslrun.errors import UserError
from sslrun.runtime.precision import Precision

_PREFETCH_BYTES = 2**33
_EXTRA_BYTES = 8 * COLUMNS
"""This is room for a label, or for one sample's augmentation parameters."""


class BatchPlan(Protocol):
    """A plan gives the samples of each batch, by the batch's number."""

    def __getitem__(self, number: int, /) -> Samples: ...


class Extras(Protocol):
    """Loads further tensors for each batch in the workers, which become its `Batch.extras`."""

    image_bytes: int
    """The tensors take at most this many bytes for each image."""

    def __call__(self, crops: Crops) -> dict[str, Tensor]:
        """Return tensors with a row for each row of the crops."""

    def blank(self) -> dict[str, Tensor]:
        """Return the tensors for a batch of one image that does not count."""


_Stages = Callable[[int], int | None]


class _Prepared(NamedTuple):
    packed: PackedBatch
    """This holds the labels, the extras, each view's crops and, for a GPU, each view's `AugmentParameters.table`."""
    samples: Samples
    skipped: dict[int, str]
    extra_names: list[str]


@dataclass
class _Preparation(Dataset):
    """Prepares a batch in a worker, given the batch's position in `numbers`."""

    cropper: Cropper
    plan: BatchPlan
    numbers: Sequence[int]
    stages: _Stages | None
    tables: Callable[[np.ndarray], list[Tensor]] | None
    extras: Extras | None
    shared_buffer: SharedBuffer

    def __getitem__(self, position: int) -> _Prepared | UserError:
        number = self.numbers[position]
        stage = self.stages(number) if self.stages else None
        try:
            crops = self.cropper(self.plan[number], stage)
            extras = self.extras(crops) if self.extras else {}
        except UserError as error:  # Raised, the DataLoader would bury the message in a traceback.
            return error
        tensors = [crops.labels, *extras.values(), *crops.views]
        if self.tables:
            tensors += self.tables(crops.samples.keys)
        return _Prepared(self.shared_buffer.pack(position, tensors), crops.samples, crops.skipped, list(extras))


def _tables(views: ViewsConfig, dtype: torch.dtype, keys: np.ndarray) -> list[Tensor]:
    return [torch.from_numpy(draw(views, view, keys).table()).to(dtype) for view in range(views.count)]


class Loader:
    """Reads batches of one source."""

    def __init__(
        self, source: Source, data: DataConfig, views: ViewsConfig, precision: Precision, workers: int
    ) -> None:
        self.source = source
        self._size = data.size
        self._views = views
        self.workers = workers
        self._device = precision.device
        self._dtype = precision.dtype
        self.augmenter = Augmenter(data, views, precision.device, precision.dtype)
        self._format = self.augmenter.pixel_format
        self.skipped: dict[int, str] = {}
        """This maps each unreadable image that was met since the owner last emptied it to the reason."""
        self.extras: Extras | None = None
        """The owner may set this, and augmented batches then carry its tensors."""

    def augmented(
        self, plan: BatchPlan, numbers: Sequence[int], replace: bool, total_steps: int | None = None
    ) -> Generator[Batch, None, None]:
        """Yield the batches with these numbers as augmented views.

        An unreadable image is replaced by another if `replace` is set, and otherwise left out. `views.stages` apply
        only when `total_steps` is given.
        """
        stages = None
        if total_steps:
            stages = functools.partial(self._views.stage, total_steps=total_steps)
        tables = None
        if self._device.type == "cuda" and self._format is None:  # The kernels that read them take only RGB.
            tables = functools.partial(_tables, self._views, self._dtype)
        cropper = Cropper(self.source, self._size, self._views, replace, pixel_format=self._format)
        count = self._views.count
        for samples, labels, extras, tensors in self._prepared(cropper, plan, numbers, stages, tables, self.extras):
            crops_and_tables = itertools.zip_longest(tensors[:count], tensors[count:])
            views = [self.augmenter(crops, n, samples.keys, table) for n, (crops, table) in enumerate(crops_and_tables)]
            yield Batch(views, labels, *samples, extras)
            del views  # Or two batches would be on the device at once.

    def centered(self, plan: BatchPlan, numbers: Sequence[int]) -> Generator[Batch, None, None]:
        """Yield the batches with these numbers as one centre crop of each readable image."""
        cropper = Cropper(self.source, self._size, None, replace=False, pixel_format=self._format)
        for samples, labels, _, (crops,) in self._prepared(cropper, plan, numbers):
            yield Batch([self.augmenter.normalize(crops)], labels, *samples)

    def chosen(self, plan: BatchPlan, numbers: Sequence[int], choose: BoxChooser) -> Generator[Batch, None, None]:
        """Yield the batches with these numbers as one chosen crop of each readable image, without augmentation."""
        cropper = Cropper(self.source, self._size, None, replace=False, choose=choose, pixel_format=self._format)
        for samples, labels, extras, views in self._prepared(cropper, plan, numbers, extras=self.extras):
            yield Batch([self.augmenter.normalize(crops) for crops in views], labels, *samples, extras)

    def blank(self, centered: bool) -> Batch:
        """Return a batch of one black image, in the form of `centered` or of `augmented`."""
        sizes = [self._size] if centered else self._views.sizes(self._size)
        crops = [torch.from_numpy(blank_crops((1, size, size), self._format)).to(self._device) for size in sizes]
        label = torch.zeros(1, dtype=torch.int64, device=self._device)
        views = [self.augmenter.normalize(crop) for crop in crops]
        extras = {}
        if self.extras and not centered:
            extras = {name: tensor.to(self._device) for name, tensor in self.extras.blank().items()}
        return Batch(views, label, *samples_at(np.zeros(1, int), 0, 0), extras)

    def _prepared(
        self,
        cropper: Cropper,
        plan: BatchPlan,
        numbers: Sequence[int],
        stages: _Stages | None = None,
        tables: Callable[[np.ndarray], list[Tensor]] | None = None,
        extras: Extras | None = None,
    ) -> Iterator[tuple[Samples, Tensor, dict[str, Tensor], list[Tensor]]]:
        """Yield each batch's samples, and its labels, extras and other tensors on the device.

        The extras and the other tensors are valid until the next batch is asked for.
        """
        if not len(numbers):
            return
        workers = min(self.workers, len(numbers))
        image_bytes = cropper.image_bytes + _EXTRA_BYTES * (self._views.count + 1)
        if extras:
            image_bytes += extras.image_bytes
        slot_bytes = len(plan[numbers[0]].keys) * image_bytes
        shared_buffer = SharedBuffer(min(ITEMS_AHEAD * workers + 1, len(numbers)), slot_bytes + 2**16)
        items = in_workers(
            _Preparation(cropper, plan, numbers, stages, tables, extras, shared_buffer), range(len(numbers)), workers
        )
        for item, flat in self._on_device(items, shared_buffer):
            if isinstance(item, UserError):
                raise item
            self.skipped.update(item.skipped)
            labels, *tensors = item.packed.unpack(flat)
            names = item.extra_names
            yield item.samples, labels.clone(), dict(zip(names, tensors, strict=False)), tensors[len(names) :]

    def _on_device(
        self, items: Iterator[_Prepared | UserError], shared_buffer: SharedBuffer
    ) -> Iterator[tuple[_Prepared | UserError, Tensor]]:
        """Yield each item with its bytes on the device. On a CPU they are the shared buffer's slot itself."""

        def bytes_of(item: _Prepared | UserError) -> Tensor:
            if isinstance(item, UserError):  # It waits for its turn, so that the same steps run on any device.
                return torch.empty(0, dtype=torch.uint8)
            return shared_buffer.bytes_of(item.packed)

        if self._device.type == "cuda":
            return uploaded_ahead(items, bytes_of, self._device)
        return ((item, bytes_of(item)) for item in items)


def default_workers(source: Source, cores: int, device: torch.device, batch_bytes: int) -> int:
    """Return how many workers a rank starts, given its share of the cores and the bytes of its batch."""
    if device.type == "cuda":
        most = 8 if source.in_memory else 16
        workers = min(most, max(1, cores - 1))
    elif source.in_memory:
        workers = 0
    else:
        # On a CPU, workers compete with the network for the cores.
        workers = min(4, max(1, cores // 4))
    return min(workers, max(2, _PREFETCH_BYTES // (ITEMS_AHEAD * batch_bytes)))
