"""The two kinds of `FrozenTeacher`: one runs in each step, and one takes its outputs from the batch."""

import torch
from torch import Tensor

from sslrun.data.batch import Batch
from sslrun.data.config import DataConfig
from sslrun.methods.parts.frozen_teacher import FrozenTeacher, TeacherOutputs
from sslrun.teacher.network import TeacherNetwork
from sslrun.teacher.placement import SAME_VIEW, resampled
from sslrun.teacher.spec import TeacherSpec


def extra_name(view: int, part: str) -> str:
    """Return the name in `Batch.extras` of a view's cached `features` or `patches`, or of its `placement`."""
    return f"teacher/{view}/{part}"


class _Teacher(FrozenTeacher):
    def __init__(self, spec: TeacherSpec) -> None:
        super().__init__()
        self.feature_dim = spec.feature_dim
        self.patch_dim = None
        if spec.map_shape:
            self.patch_dim = spec.map_shape[0]
        self.student_patch_dim = spec.student_patch_dim


class LiveTeacher(_Teacher):
    """It sees the student's very view, resized. An engine shards its blocks like those of any backbone."""

    same_view: Tensor

    def __init__(self, spec: TeacherSpec, data: DataConfig) -> None:
        super().__init__(spec)
        self.network = TeacherNetwork(spec, data.mean, data.std)
        self.register_buffer("same_view", torch.tensor([SAME_VIEW]), persistent=False)

    def forward(self, batch: Batch, view: int = 0, grid: int | None = None) -> TeacherOutputs:
        features, patches = self.network(batch.views[view], with_patches=self.patch_dim is not None)
        if patches is None:
            return TeacherOutputs(features, None, None)
        if grid is None or (grid, grid) == patches.shape[1:3]:
            return TeacherOutputs(features, patches, self.same_view.new_ones(patches.shape[:3]))
        return TeacherOutputs(features, *resampled(patches, self.same_view, grid))


class CachedTeacher(_Teacher):
    """It has no network: the loader has read the cached view that overlaps the student's most."""

    def forward(self, batch: Batch, view: int = 0, grid: int | None = None) -> TeacherOutputs:
        features = batch.extras[extra_name(view, "features")]
        if self.patch_dim is None:
            return TeacherOutputs(features, None, None)
        patches = batch.extras[extra_name(view, "patches")]
        placement = batch.extras[extra_name(view, "placement")]
        return TeacherOutputs(features, *resampled(patches, placement, grid or patches.shape[1]))
