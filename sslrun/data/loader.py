"""Joins the two stages: crops from worker processes, views on the device."""

import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch.utils.data import Dataset

from sslrun.data.augment import Augmenter
from sslrun.data.batch import Batch
from sslrun.data.config import DataConfig, ViewsConfig
from sslrun.data.crops import Cropper, Crops
from sslrun.data.sampler import Samples, samples_at
from sslrun.data.source import Source
from sslrun.data.workers import in_workers
from sslrun.errors import UserError
from sslrun.precision import Precision

_PREFETCH_BYTES = 2**33


class Plan(Protocol):
    """The samples of each batch, by its number."""

    def __getitem__(self, number: int, /) -> Samples: ...


_Stages = Callable[[int], int | None]


class _CropDataset(Dataset):
    def __init__(self, cropper: Cropper, plan: Plan, stages: _Stages | None) -> None:
        self._cropper, self._plan, self._stages = cropper, plan, stages

    def __getitem__(self, number: int) -> Crops | UserError:
        try:
            return self._cropper(self._plan[number], self._stages(number) if self._stages else None)
        except UserError as error:  # Raised, the DataLoader would bury the message in a traceback.
            return error


class Loader:
    """Reads batches of one source."""

    def __init__(
        self, source: Source, data: DataConfig, views: ViewsConfig, precision: Precision, workers: int
    ) -> None:
        self.source, self._size, self._views = source, data.size, views
        self.workers, self._device = workers, precision.device
        self.augmenter = Augmenter(data, views, precision.device, precision.dtype)
        self.skipped: dict[int, str] = {}
        """Unreadable images, with the reason, that were met since the owner last emptied this."""

    def augmented(
        self, plan: Plan, numbers: Sequence[int], replace: bool, total_steps: int | None = None
    ) -> Generator[Batch, None, None]:
        """An unreadable image is replaced by another, or else left out. With `total_steps`, `views.stages` hold."""
        stages = functools.partial(self._views.stage, total_steps=total_steps) if total_steps else None
        for crops in self._crops(Cropper(self.source, self._size, self._views, replace), plan, numbers, stages):
            views = [self.augmenter(rows, view, crops.samples.keys) for view, rows in enumerate(crops.views)]
            yield Batch(views, crops.labels, *crops.samples)
            del views  # Or two batches would be on the device at once.

    def centered(self, plan: Plan, numbers: Sequence[int]) -> Generator[Batch, None, None]:
        """One plain view of each readable image."""
        for crops in self._crops(Cropper(self.source, self._size, None, replace=False), plan, numbers):
            yield Batch([self.augmenter.normalize(crops.views[0])], crops.labels, *crops.samples)

    def blank(self, centered: bool) -> Batch:
        """One black image, in the form of `centered` or of `augmented`."""
        sizes = [self._size] if centered else self._views.sizes(self._size)
        crops = [torch.zeros(1, size, size, 3, dtype=torch.uint8, device=self._device) for size in sizes]
        label = torch.zeros(1, dtype=torch.int64, device=self._device)
        return Batch([self.augmenter.normalize(crop) for crop in crops], label, *samples_at(np.zeros(1, int), 0, 0))

    def _crops(
        self, cropper: Cropper, plan: Plan, numbers: Sequence[int], stages: _Stages | None = None
    ) -> Iterator[Crops]:
        workers, on_gpu = min(self.workers, len(numbers)), self._device.type == "cuda"
        items = in_workers(_CropDataset(cropper, plan, stages), numbers, workers, pin_memory=on_gpu)
        copies = torch.cuda.Stream(self._device) if on_gpu else None
        for item in items:
            if isinstance(item, UserError):
                raise item
            self.skipped.update(item.skipped)
            yield item if copies is None else self._upload(item, copies)

    def _upload(self, crops: Crops, copies: torch.cuda.Stream) -> Crops:
        """The host runs ahead of the GPU, so a copy on its own stream overlaps the previous step."""
        compute = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(copies):
            tensors = [tensor.to(self._device, non_blocking=True) for tensor in (*crops.views, crops.labels)]
        compute.wait_stream(copies)
        for tensor in tensors:
            tensor.record_stream(compute)
        return crops._replace(views=tensors[:-1], labels=tensors[-1])


def default_workers(source: Source, cores: int, device: torch.device, batch_bytes: int) -> int:
    """`cores` and `batch_bytes` are one rank's share. On a CPU, workers compete with the network for the cores."""
    if device.type == "cuda":
        workers = min(4 if source.in_memory else 16, max(1, cores - 1))
    else:
        workers = 0 if source.in_memory else min(4, max(1, cores // 4))
    # Each worker keeps two batches ready.
    return min(workers, max(2, _PREFETCH_BYTES // (2 * batch_bytes)))
