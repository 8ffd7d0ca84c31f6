"""Reads the teacher's cached outputs for each batch, in the loader's workers."""

import contextlib
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sslrun.data.config import ViewsConfig
from sslrun.data.views.crops import Crops
from sslrun.errors import UserError
from sslrun.runtime import comm
from sslrun.runtime.processes import control
from sslrun.teacher.cache import CacheFiles, Chunk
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
        extras = {}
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

    def __init__(self, files: CacheFiles, views: ViewsConfig, float_type: torch.dtype, patience_s: float) -> None:
        """The cache must be complete. A network file system gets `patience_s` to show this rank the others' files."""
        super().__init__(files.format, views, float_type)
        self._files = files
        deadline = time.monotonic() + patience_s
        of_views = [[self._boxes_of(chunk, deadline) for chunk in chunks] for chunks in files.chunks]
        self._boxes = np.stack([np.concatenate(boxes) for boxes in of_views], axis=1)  # [images, cached views, 4]

    def __call__(self, crops: Crops) -> dict[str, Tensor]:
        indices, keys = crops.samples
        cached_boxes = self._boxes[indices]
        self._require_encoded(indices, cached_boxes)
        extras = {}
        for view, boxes in enumerate(crops.boxes.swapaxes(0, 1)):
            chosen = overlaps(boxes[:, None], cached_boxes).argmax(axis=1)
            placement = placements(boxes, cached_boxes[np.arange(len(indices)), chosen], self.views, view, keys)
            extras |= self._named(view, self._rows(indices, chosen), placement)
        return extras

    def whole_image_features(self, indices: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """Return those of the `indices` that were readable, and the features of their view 0."""
        indices = indices[~np.isnan(self._boxes[indices, 0, 0])]
        features = torch.empty(len(indices), self.format.feature_dim, dtype=self.format.dtype)
        for start in range(0, len(indices), CHUNK_IMAGES):
            part = indices[start : start + CHUNK_IMAGES]
            features[start : start + CHUNK_IMAGES], _ = self.format.outputs(self._rows(part, np.zeros_like(part)))
            control.beat()
        return indices, features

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

    def _require_encoded(self, indices: np.ndarray, cached_boxes: np.ndarray) -> None:
        lacking = indices[np.isnan(cached_boxes).any(axis=(1, 2))]
        if len(lacking):
            raise UserError(
                f"{self._files.source.name(int(lacking[0]))!r} was unreadable when the teacher's cache was built, "
                "and is readable now.\nRun the same command again, which adds it and goes on from a checkpoint."
            )

    def _boxes_of(self, chunk: Chunk, deadline: float) -> np.ndarray:
        while True:
            boxes = self._files.boxes(chunk)
            control.beat()
            if boxes is not None:
                return boxes
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {comm.rank()} cannot see {str(chunk.path)!r} of the teacher's cache.\n"
                    "Choose a teacher.cache_dir on a file system that all nodes share."
                )
            time.sleep(0.5)
