"""Runs the teacher outside of the training, on fixed views: for its cache, and for its own scores."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.data.config import DataConfig
from sslrun.data.loading.loader import Loader
from sslrun.data.sampler import Samples
from sslrun.data.source import Source
from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.crops import Crops, random_boxes
from sslrun.errors import UserError
from sslrun.models.placeholders import placeholder_weights
from sslrun.runtime import comm
from sslrun.runtime.precision import Precision
from sslrun.runtime.processes import control
from sslrun.runtime.rank_sync import Advance
from sslrun.seeding import Stream, derive
from sslrun.teacher.network import TeacherNetwork
from sslrun.teacher.spec import TeacherSpec

CHUNK_IMAGES = 256
"""A group has at most this many images, and so has a file of the cache."""
PASS_IMAGES = 64
"""It is fixed, because a micro-batch's size follows the number of ranks, and could change the last digits."""
_VIEW_SCALE = [0.2, 0.8]
_VIEW_RATIO = [3 / 4, 4 / 3]


class Group(NamedTuple):
    """Names one fixed view of some images. View 0 is the whole image, and each other is a crop."""

    view: int
    indices: np.ndarray


class Encoded(NamedTuple):
    """Holds the teacher's outputs for the readable images of a group, on the host and in the compute type."""

    indices: np.ndarray
    boxes: np.ndarray
    """These are [n, 4], as top, left, height and width in shares of the image."""
    features: Tensor
    patches: Tensor | None


def fixed_boxes(shapes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the Box [n, 1, 4] of each image. The key 0 stands for the whole image."""
    whole = np.hstack([np.zeros_like(shapes), shapes])
    crops = random_boxes(shapes, keys, _VIEW_SCALE, _VIEW_RATIO)
    return np.where(keys[:, None] == 0, whole, crops)[:, None]


def _samples(group: Group) -> Samples:
    """The keys do not depend on `seed`, so that the runs of a sweep over seeds share their cache."""
    if group.view == 0:
        return Samples(group.indices, np.zeros(len(group.indices), np.uint64))
    return Samples(group.indices, derive(Stream.TEACHER_VIEWS, group.view, group.indices))


class _Boxes:
    """Passes each crop's box on as an extra of its batch."""

    image_bytes = 32

    def __call__(self, crops: Crops) -> dict[str, Tensor]:
        return {"boxes": torch.from_numpy(crops.boxes[:, 0])}

    def blank(self) -> dict[str, Tensor]:
        return {"boxes": torch.zeros(1, 4, dtype=torch.float64)}


@dataclass
class TeacherEncoder:
    """All ranks call its methods together, and each runs a whole teacher on images of its own."""

    spec: TeacherSpec
    student_data: DataConfig
    precision: Precision
    workers: int
    _network: TeacherNetwork | None = field(default=None, init=False)

    @property
    def dtype(self) -> torch.dtype:
        return self.precision.autocast_dtype or self.precision.dtype

    @property
    def data(self) -> DataConfig:
        """Return the keys for images in [0, 1] at the teacher's size, which no student's normalisation rounds."""
        channels = len(self.student_data.mean)
        keys = {"size": self.spec.input.size, "mean": [0.0] * channels, "std": [1.0] * channels}
        return dataclasses.replace(self.student_data, **keys)  # type: ignore[arg-type]

    def load(self) -> None:
        """Load the teacher on rank 0 and send it to all, unless they have it. It must come before any encoding."""
        if self._network is not None:
            return
        with placeholder_weights(enabled=comm.rank() > 0):
            network = TeacherNetwork(self.spec, self.data.mean, self.data.std)
        layers = network.roundable_layers(self.precision.autocast_dtype)
        rounded = {id(weight) for layer in layers for weight in layer.parameters()}
        # One tensor at a time, so that neither a host nor a device holds more than it keeps.
        for tensor in (*network.parameters(), *network.buffers()):
            dtype = self.precision.dtype if tensor.is_floating_point() else tensor.dtype
            if id(tensor) in rounded:
                dtype = self.dtype
            tensor.data = tensor.data.to(self.precision.device, dtype, copy=True).contiguous()
            if comm.world_size() > 1:
                dist.broadcast(tensor.data, 0)
        self._network = network.to(memory_format=torch.channels_last)

    def unload(self) -> None:
        """Free the teacher's memory for the training."""
        self._network = None

    def whole_image_features(self, source: Source, indices: np.ndarray, advance: Advance) -> tuple[np.ndarray, Tensor]:
        """Return those of the rising `indices` that are readable, and the features of their view 0."""
        self.load()
        groups = [Group(0, indices[start : start + CHUNK_IMAGES]) for start in range(0, len(indices), CHUNK_IMAGES)]
        features = torch.zeros(len(indices), self.spec.feature_dim, dtype=self.precision.dtype)
        encoded = torch.zeros(len(indices), dtype=torch.int32)
        for _, batch in self.own_batches(source, groups, advance):
            places = np.searchsorted(indices, batch.indices)
            features[places] = self.encode(batch, source, with_patches=False).features.to(features.dtype)
            encoded[places] = 1
        # Each row comes from one rank, so adding over the ranks is exact.
        readable = comm.sum_(encoded).bool()
        return indices[readable.numpy()], comm.sum_(features)[readable]

    def last_map(self, images: Tensor) -> Tensor:
        """Return the last feature map of images in [0, 1], which keep their size. Only this rank takes part."""
        assert self._network is not None
        with torch.no_grad(), self.precision.autocast():
            return self._network.backbone.feature_maps(self._network.normalized(images))[-1]

    def own_batches(self, source: Source, groups: Sequence[Group], advance: Advance) -> Iterator[tuple[int, Batch]]:
        """Yield the place and the images of each of this rank's groups. All ranks call `advance` equally often."""
        loader = Loader(source, self.data, ViewsConfig(global_count=1), self.precision, self.workers)
        loader.extras = _Boxes()
        places = range(comm.rank(), len(groups), comm.world_size())
        rounds = math.ceil(len(groups) / comm.world_size())
        plan = [_samples(groups[place]) for place in places]
        with contextlib.closing(loader.chosen(plan, range(len(plan)), fixed_boxes)) as batches:
            for number in range(rounds):
                advance(number / rounds)
                if number < len(plan):
                    yield places[number], next(batches)

    def encode(self, batch: Batch, source: Source, with_patches: bool) -> Encoded:
        """Return the outputs for one of `own_batches`. Only this rank takes part."""
        assert self._network is not None
        features = torch.empty(len(batch), self.spec.feature_dim, dtype=self.dtype)
        patches = None
        if with_patches:
            assert self.spec.map_shape is not None
            width, rows, columns = self.spec.map_shape
            patches = torch.empty(len(batch), rows, columns, width, dtype=self.dtype)
        for start in range(0, len(batch), PASS_IMAGES):
            part = slice(start, start + PASS_IMAGES)
            with self.precision.autocast():
                part_features, part_patches = self._network(batch.views[0][part], with_patches)
            features[part] = part_features
            if patches is not None:
                patches[part] = part_patches
            control.beat()
        for outputs in (features, patches):
            if outputs is not None:
                self._require_finite(outputs, batch, source)
        return Encoded(batch.indices, batch.extras["boxes"].cpu().numpy().copy(), features, patches)

    def _require_finite(self, outputs: Tensor, batch: Batch, source: Source) -> None:
        faulty = batch.indices[~outputs.flatten(1).isfinite().all(dim=1).numpy()]
        if not len(faulty):
            return
        cure = "Check teacher.weights."
        if self.precision.name == "fp16":
            cure = "Try train.precision=bf16 or fp32."
        raise UserError(f"The teacher's output for {source.name(int(faulty[0]))!r} is not finite.\n{cure}")
