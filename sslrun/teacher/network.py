"""The teacher's backbone behind its own size and normalisation."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sslrun.models.build import is_foreign
from sslrun.models.sync_batchnorm import batch_norms, freeze_statistics
from sslrun.teacher.spec import TeacherSpec


class TeacherNetwork(nn.Module):
    """It stays in eval mode, and computes no gradient."""

    channels: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, spec: TeacherSpec, view_mean: Sequence[float], view_std: Sequence[float]) -> None:
        """The views that it gets were normalised with `view_mean` and `view_std`."""
        super().__init__()
        self._spec = spec
        self.backbone = spec.backbone().requires_grad_(False)
        for layer in batch_norms(self.backbone):
            freeze_statistics(layer)
        own = spec.input
        self._takes_all_channels = own.channels == list(range(len(view_mean)))
        scale = np.array(view_std)[own.channels] / own.std
        shift = (np.array(view_mean)[own.channels] - own.mean) / own.std
        self.register_buffer("channels", torch.tensor(own.channels), persistent=False)
        self.register_buffer("scale", torch.tensor(scale)[:, None, None], persistent=False)
        self.register_buffer("shift", torch.tensor(shift)[:, None, None], persistent=False)
        self.train()

    def train(self, mode: bool = True) -> "TeacherNetwork":
        return super().train(False)

    @torch.no_grad()
    def forward(self, views: Tensor, with_patches: bool) -> tuple[Tensor, Tensor | None]:
        """Return the features [n, feature_dim] of square views, and perhaps the patches [n, rows, columns, width]."""
        images = self.normalized(views)
        size = self._spec.input.size
        if images.shape[-1] != size:
            images = F.interpolate(images, (size, size), mode="bilinear", antialias=images.shape[-1] > size)
        if not with_patches:
            return self.backbone(images), None
        features, feature_map = self.backbone.features_and_map(images)
        return features, feature_map.permute(0, 2, 3, 1)

    def normalized(self, views: Tensor) -> Tensor:
        """Return the teacher's channels of the views, in its own normalisation."""
        if not self._takes_all_channels:
            views = views.index_select(1, self.channels)
        return torch.addcmul(self.shift, views, self.scale)

    def round_weights(self, dtype: torch.dtype | None) -> None:
        """Keep in 16 bits the weights that autocast to `dtype` would round in every pass, which changes no output."""
        for layer in self.roundable_layers(dtype):
            layer.to(dtype)

    def roundable_layers(self, dtype: torch.dtype | None) -> list[nn.Module]:
        # A library's or a user's code may use a layer's weight outside of autocast.
        if dtype is None or is_foreign(self._spec.model):
            return []
        return [layer for layer in self.backbone.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
