"""Encodes a set of images on all ranks, each of which takes its `own_batches`.

`Encoder` runs the network of a training through its engine, and keeps the results on every rank's device.
`FrozenEncoder` runs a loaded network, and collects the features in the host memory of rank 0.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.config import DataConfig
from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.loading.loader import Loader, default_workers
from sslrun.data.source import Source
from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.crops import pixel_bytes
from sslrun.engines.base import Engine
from sslrun.errors import UserError
from sslrun.evaluation.batches import Batches, BetweenBatches, FixedBatches, own_batches
from sslrun.methods.base import Outputs, concatenate
from sslrun.runtime import comm
from sslrun.runtime.hardware import send
from sslrun.runtime.precision import Precision
from sslrun.runtime.rank_sync import agree, progress

Keep = Callable[[Batch, Outputs], Outputs]
"""Returns what has to be held of one micro-batch's images and outputs until their batch is complete."""


@dataclass(frozen=True)
class Encoder:
    """Encodes images during a training. All ranks call its methods together, within `engine.evaluation()`."""

    engine: Engine
    pass_size: int
    """No forward pass takes more images than this."""

    def outputs(
        self,
        loader: Loader,
        plan: FixedBatches,
        features_only: bool,
        between_batches: BetweenBatches,
        keep: Keep,
        shared: Sequence[str] = (),
    ) -> Iterator[tuple[int, Outputs]]:
        """Yield the number of each of this rank's batches, with what `keep` made of its micro-batches, joined by rows.

        `shared` names the outputs that are the same for every micro-batch.
        """
        blank = loader.blank(centered=features_only)

        def encode(micro_batches: Iterator[Batch | None]) -> Iterator[Outputs]:
            for micro_batch in micro_batches:
                if micro_batch:
                    yield keep(micro_batch, self.engine(micro_batch, features_only))
                elif comm.world_size() > 1:
                    # Under FSDP a forward is a collective, so every rank makes equally many.
                    self.engine(blank, features_only)
                del micro_batch

        with contextlib.closing(own_batches(loader, plan, self.pass_size, features_only, between_batches)) as batches:
            for number, micro_batches in batches:
                outputs = concatenate(encode(micro_batches), shared)
                if outputs:
                    yield number, outputs
                del outputs

    def tables(
        self,
        loader: Loader,
        plan: FixedBatches,
        between_batches: BetweenBatches,
        tables: list[Tensor],
        rows_of: Callable[[Batch, Tensor], list[Tensor]],
    ) -> tuple[np.ndarray, list[Tensor]]:
        """Fill tables of zeros, a row an image, with what `rows_of` makes of a micro-batch and its features.

        Every rank gets the indices of the readable images, and their rows.
        """
        encoded = torch.zeros(len(plan.indices), dtype=torch.int32)

        def enter(micro_batch: Batch, outputs: Outputs) -> Outputs:
            places = np.searchsorted(plan.indices, micro_batch.indices)
            encoded[places] = 1
            for table, rows in zip(tables, rows_of(micro_batch, outputs["features"]), strict=True):
                table[send(places, table.device, table.dtype)] = rows
            return {}

        for _ in self.outputs(loader, plan, True, between_batches, enter):
            pass
        readable = comm.sum_(encoded).bool()
        # Each row comes from one rank, so adding over the ranks is exact.
        tables = [comm.sum_(table) for table in tables]
        if readable.all():
            return plan.indices, tables
        return plan.indices[readable.numpy()], [table[readable] for table in tables]

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return zeros on the engine's device, by default of its type."""
        precision = self.engine.precision
        return torch.zeros(shape, dtype=dtype or precision.dtype, device=precision.device)


class Encoded(NamedTuple):
    indices: np.ndarray
    """These are the places of the readable images in their source."""
    features: Tensor
    """These are float32 [len(indices), width], on the host."""


@dataclass
class FrozenEncoder:
    """Encodes images with a network that does not train. All ranks call its methods together."""

    network: nn.Module
    width: int
    data: DataConfig
    precision: Precision
    batch_size: int
    cores: int
    """This rank may use so many CPU cores."""
    skipped: dict[str, str] = field(default_factory=dict)
    """This maps the name of each image that was left out to the reason."""

    def __post_init__(self) -> None:
        self.network.to(self.precision.device, self.precision.dtype, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

    def centered(self, source: Source, indices: np.ndarray, what: str) -> Encoded:
        """Return the features of the readable images' centre crops on rank 0, and no rows elsewhere."""
        capacity = len(indices) if comm.rank() == 0 else 0
        readable = np.empty(capacity, np.int64)
        features = torch.empty(capacity, self.width)
        filled = 0
        plan = FixedBatches(indices, self.batch_size, 0)
        for batch in self.stream(source, plan, f"Encoding {len(indices):,} {what}"):
            rows = slice(filled, filled + len(batch.indices))
            readable[rows] = batch.indices
            features[rows] = batch.features
            filled = rows.stop
        if comm.rank() == 0 and not filled:
            name = source.name(int(indices[0]))
            raise UserError(f"None of the {what} is readable, such as {name!r}: {self.skipped[name]}.")
        return Encoded(readable[:filled], features[:filled])

    def stream(self, source: Source, plan: Batches, title: str, views: ViewsConfig | None = None) -> Iterator[Encoded]:
        """Yield each batch's features on rank 0, and nothing elsewhere. Without `views` they are of centre crops."""
        loader = self._loader(source, plan, views)
        for number, batch in _with_progress(loader, plan, title, centered=views is None):
            of_each_rank = self._gather(self._encode(batch, source), plan.largest)
            # The batches of the last ranks may lie past the end.
            yield from of_each_rank[: len(plan) - number]
        self._note_skipped(loader)

    def unreadable(self, source: Source, indices: np.ndarray) -> dict[int, str]:
        """Decode the images without encoding them, and return on every rank why any of them failed, by index."""
        plan = FixedBatches(indices, self.batch_size, 0)
        loader = self._loader(source, plan, None)
        for _ in _with_progress(loader, plan, f"Checking {len(indices):,} images", centered=True):
            pass
        return self._note_skipped(loader)

    def _loader(self, source: Source, plan: Batches, views: ViewsConfig | None) -> Loader:
        workers = self.data.workers
        if workers is None:
            batch_bytes = pixel_bytes(PixelFormat.of(self.data)) * self.data.size**2 * plan.largest
            workers = default_workers(source, self.cores, self.precision.device, batch_bytes)
        return Loader(source, self.data, views or ViewsConfig(), self.precision, workers)

    def _note_skipped(self, loader: Loader) -> dict[int, str]:
        """Add the unreadable images of all ranks to `skipped`, and return their reasons by index."""
        unreadable = dict(sorted(comm.gather_items(list(loader.skipped.items()))))
        self.skipped |= {loader.source.name(index): reason for index, reason in unreadable.items()}
        return unreadable

    def _encode(self, batch: Batch | None, source: Source) -> Encoded:
        if not batch:
            return Encoded(np.empty(0, np.int64), torch.empty(0, self.width))
        with torch.no_grad(), self.precision.autocast():
            outputs = [self.network(images) for images in batch.views[0].split(self.batch_size)]
            features = torch.cat(outputs).float().cpu()
        faulty = batch.indices[~features.isfinite().all(dim=1).numpy()]
        if len(faulty):
            raise not_finite(source.name(int(faulty[0])), self.precision)
        return Encoded(batch.indices, features)

    def _gather(self, own: Encoded, largest: int) -> list[Encoded]:
        """Return every rank's batch on rank 0, and nothing elsewhere."""
        if comm.world_size() == 1:
            return [own]
        # A gather takes tensors of one size, so the index -1 marks the padding.
        padded_indices = torch.full((largest,), -1)
        padded_indices[: len(own.indices)] = torch.from_numpy(own.indices)
        padded_features = torch.zeros(largest, self.width)
        padded_features[: len(own.indices)] = own.features
        batches = zip(_to_first_rank(padded_indices), _to_first_rank(padded_features), strict=True)
        return [Encoded(indices[indices >= 0].numpy(), features[indices >= 0]) for indices, features in batches]


def not_finite(image: str, precision: Precision) -> UserError:
    cure = "Try train.precision=fp32." if precision.name == "fp16" else "Check its weights."
    return UserError(f"The network's output for {image!r} is not finite.\n{cure}")


def _with_progress(loader: Loader, plan: Batches, title: str, centered: bool) -> Iterator[tuple[int, Batch | None]]:
    """Yield this rank's batches whole, with their numbers, while showing the progress and heeding a stop signal."""
    batches = own_batches(loader, plan, plan.largest, centered, agree)
    with contextlib.closing(batches), progress(title) as advance:
        for number, whole in batches:
            advance((number - comm.rank()) / len(plan))
            yield number, next(whole)


def _to_first_rank(tensor: Tensor) -> list[Tensor]:
    """Return every rank's tensor on rank 0, and nothing elsewhere."""
    if comm.rank():
        dist.gather(tensor, dst=0)
        return []
    tensors = [torch.empty_like(tensor) for _ in range(comm.world_size())]
    dist.gather(tensor, tensors, dst=0)
    return tensors
