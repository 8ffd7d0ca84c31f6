"""Reads the teacher's cached outputs for each batch, in the loader's workers."""

import contextlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sslrun.data.source import Picture, Source, UnreadableImage
from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.crops import Crops
from sslrun.errors import UserError
from sslrun.runtime import comm
from sslrun.runtime.rank_sync import Advance
from sslrun.teacher.cache import CacheFiles, Chunk, once_visible
from sslrun.teacher.chunk_file import ChunkFormat
from sslrun.teacher.encoder import CHUNK_IMAGES
from sslrun.teacher.modules import extra_name
from sslrun.teacher.placement import SAME_VIEW, overlaps, placements


@dataclass
class StandInReader:
    """Gives tensors as large as the cache's, with values that mean nothing. `sslrun check` builds no cache."""

    format: ChunkFormat
    views: ViewsConfig
    float_type: torch.dtype

    def __post_init__(self) -> None:
        self.image_bytes = self.views.count * (self.format.row_bytes + len(SAME_VIEW) * self.float_type.itemsize)

    def __call__(self, crops: Crops) -> dict[str, Tensor]:
        return self._meaningless(len(crops.labels))

    def blank(self) -> dict[str, Tensor]:
        return self._meaningless(1)

    def _meaningless(self, count: int) -> dict[str, Tensor]:
        rows = np.zeros((count, self.format.row_bytes), np.uint8)
        extras: dict[str, Tensor] = {}
        for view in range(self.views.count):
            extras |= self._named(view, rows, np.tile(SAME_VIEW, (count, 1)))
        return extras

    def _named(self, view: int, rows: np.ndarray, placement: np.ndarray) -> dict[str, Tensor]:
        features, patches = self.format.outputs(rows)
        extras = {extra_name(view, "features"): features}
        if patches is not None:
            extras[extra_name(view, "patches")] = patches
            extras[extra_name(view, "placement")] = torch.from_numpy(placement).to(self.float_type)
        return extras


class CacheReader(StandInReader):
    """Pairs each of the student's views with the cached view of its image that overlaps it most."""

    def __init__(self, files: CacheFiles, views: ViewsConfig, float_type: torch.dtype, deadline: float) -> None:
        """The cache must be complete. `once_visible` explains the `deadline`."""
        super().__init__(files.format, views, float_type)
        self._files = files
        of_views = [[self._boxes_of(chunk, deadline) for chunk in chunks] for chunks in files.chunks]
        self._boxes = np.stack([np.concatenate(boxes) for boxes in of_views], axis=1)  # [images, cached views, 4]
        self._lacking = np.isnan(self._boxes).any(axis=(1, 2))
        self.source = files.source
        """A loader must take its images from this, in which those that the cache lacks are unreadable."""
        if self._lacking.any():
            self.source = _WithoutLacking(files.source, self._lacking)

    def __call__(self, crops: Crops) -> dict[str, Tensor]:
        indices, keys = crops.samples
        cached_boxes = self._boxes[indices]
        extras: dict[str, Tensor] = {}
        for view, boxes in enumerate(crops.boxes.swapaxes(0, 1)):
            chosen = overlaps(boxes[:, None], cached_boxes).argmax(axis=1)
            placement = placements(boxes, cached_boxes[np.arange(len(indices)), chosen], self.views, view, keys)
            extras |= self._named(view, self._rows(indices, chosen), placement)
        return extras

    def whole_image_features(self, indices: np.ndarray, advance: Advance) -> tuple[np.ndarray, Tensor]:
        """Return those of the `indices` that were readable, and the features of their view 0. All ranks take part."""
        indices = indices[~self._lacking[indices]]
        features = torch.zeros(len(indices), self.format.feature_dim, dtype=self.float_type)
        for first in range(0, len(indices), CHUNK_IMAGES * comm.world_size()):
            advance(first / len(indices))
            start = first + CHUNK_IMAGES * comm.rank()
            part = indices[start : start + CHUNK_IMAGES]
            if len(part):
                features[start : start + len(part)], _ = self.format.outputs(self._rows(part, np.zeros_like(part)))
        # Each row comes from one rank, so adding over the ranks is exact.
        return indices, comm.sum_(features)

    def _rows(self, indices: np.ndarray, cached_views: np.ndarray) -> np.ndarray:
        rows = np.empty((len(indices), self.format.row_bytes), np.uint8)
        for out, index, view in zip(rows, indices.tolist(), cached_views.tolist(), strict=True):
            number, row = divmod(index, CHUNK_IMAGES)
            path, group = self._files.chunks[view][number]
            if not self.format.read_row(path, len(group.indices), row, out):
                with contextlib.suppress(OSError):
                    path.unlink()
                raise UserError(
                    f"The file {str(path)!r} of the teacher's cache was damaged or removed.\n"
                    "Run the same command again, which computes it anew and continues from the last checkpoint."
                )
        return rows

    def _boxes_of(self, chunk: Chunk, deadline: float) -> np.ndarray:
        return once_visible(chunk.path, lambda _: self._files.boxes(chunk), deadline)


class _WithoutLacking(Source):
    """The student may well read a crop of a damaged file, of which the teacher could not read the whole."""

    def __init__(self, source: Source, lacking: np.ndarray) -> None:
        super().__init__(source.labels, source.classes)
        self._source = source
        self._lacking = lacking
        self.in_memory = source.in_memory
        self.digest = source.digest

    def name(self, index: int) -> str:
        return self._source.name(index)

    def open(self, index: int) -> Picture:
        picture = self._source.open(index)  # Its own reason comes first, if it has one.
        if self._lacking[index]:
            raise UnreadableImage("it could not be decoded whole for the teacher's cache")
        return picture
