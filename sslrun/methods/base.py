"""The base class of methods. The split into `encode` and `loss` gives every method exact accumulation."""

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from sslrun.data.batch import Batch
from sslrun.data.source import Source
from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.crops import view_keys
from sslrun.methods.config import MethodConfig
from sslrun.models.backbone import Backbone
from sslrun.models.vit import VisionTransformer
from sslrun.schedules import Progress

Outputs = dict[str, Tensor]
"""Each tensor has one row a sample. `features` holds the backbone's for the first view, detached, for monitoring."""

EncodeSet = Callable[[], Iterator[Outputs]]
"""Encodes every training image as a step would, and yields this rank's outputs of each batch as `after_step` gets them.

The last batch is filled up with images that have come before. All ranks use up the iterator together.
"""

EXTRA_LOSS = "sslrun/extra_loss"
"""The mean of this output [n] is added to the loss. An adaptation's anchor gives it, and no method sees it."""

_HALF_TYPES = (torch.float16, torch.bfloat16)


class Method(nn.Module, abc.ABC):
    """A method is the root module that an engine wraps. Its buffers and frozen parameters are equal on all ranks."""

    Config: ClassVar[type[MethodConfig]]
    min_views: ClassVar[int] = 2
    max_views: ClassVar[int | None] = None
    needs_vit: ClassVar[bool] = False
    needs_teacher: ClassVar[bool] = False
    """The constructor then takes a fourth argument: the `FrozenTeacher` of the `teacher` section."""
    evaluated: ClassVar[str] = "backbone"
    """The submodule that is validated, evaluated and exported."""
    embedding: ClassVar[str | None] = None
    """The output, [n, dim] or [n, views, dim], that could collapse. The alarm watches it besides the features."""
    couples_samples: bool = True
    """False when the loss is a mean of terms of one sample each, which saves a pass under accumulation."""
    loss_only_outputs: ClassVar[tuple[str, ...]] = ()
    """Outputs that only `loss` reads. They are freed after it, and `after_step` does not get them."""
    shared_outputs: ClassVar[tuple[str, ...]] = ()
    """Outputs that depend on no sample and have no row for each, such as a layer's weight.

    With them `loss` can apply a very wide last layer to a few samples at a time. They are freed after it too.
    """
    input_parameters: ClassVar[tuple[str, ...]] = ()
    """The method's parameters that enter the backbone, such as a mask token. They freeze with its first layers."""

    def __init__(self, config: Any, backbone: Backbone, views: ViewsConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self.views = views

    @classmethod
    def fit(cls, config: Any, source: Source) -> list[str]:
        """Settle the keys of `config` that depend on the training images, and return warnings."""
        return []

    @classmethod
    def uses_teacher_patches(cls, config: Any) -> bool:
        """Return whether the frozen teacher has to give patch features too, which make up most of its cache."""
        return False

    @classmethod
    def derived_sides(cls, config: Any, view_sides: list[int]) -> list[int]:
        """Return the sides of the images, such as tiles, that the method makes of its views for the backbone."""
        return []

    def before_epoch(self, encode_set: EncodeSet, progress: Progress) -> None:
        """Prepare state for an epoch, on all ranks and without gradient.

        A run that is stopped during `encode_set` calls this again, so it must overwrite what it has changed until then.
        """

    def before_step(self, batch: Batch) -> Batch:
        """Return the batch to train on, given this rank's whole share of it. All ranks call this together.

        It is the place to mix samples, as mixup does. Validation does not call it.
        """
        return batch

    @abc.abstractmethod
    def encode(self, batch: Batch) -> Outputs:
        """Return each sample's outputs. Only BatchNorm may mix samples, and nothing else uses trainable parameters."""

    @abc.abstractmethod
    def loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        """Return a scalar whose mean over the ranks is the global batch's loss. `gather` and `mean` span the ranks."""

    def validation_loss(self, outputs: Outputs, progress: Progress) -> Tensor:
        """Return the loss of a whole validation batch. A method with state for each training image overrides this."""
        return self.loss(outputs, progress)

    def features(self, images: Tensor) -> Tensor:
        """Return the features [n, feature_dim] that are validated and evaluated."""
        return self.get_submodule(self.evaluated)(images)

    def frozen(self, progress: Progress) -> tuple[str, ...]:
        """Return the prefixes of the parameters that this step must not update, not even by decay or momentum."""
        return ()

    def after_step(self, outputs: Outputs, progress: Progress) -> None:
        """Update state such as a teacher or a queue, which a step changes nowhere else. This runs without gradient."""

    def forward(self, batch: Batch, features_only: bool = False, maps_only: bool = False) -> Outputs:
        # Engines hook the root's forward, so every use of the parameters has to enter here.
        if maps_only:
            evaluated = cast(Backbone, self.get_submodule(self.evaluated))
            return {"maps": _copy_for_loss(evaluated.feature_maps(batch.views[0])[-1])}
        if features_only:
            return {"features": _copy_for_loss(self.features(batch.views[0]))}
        return {key: _copy_for_loss(value) for key, value in self.encode(batch).items()}


def _copy_for_loss(output: Tensor) -> Tensor:
    """Return the output in at least fp32. It is always a copy, because FSDP's hooks are not safe on a view."""
    if output.dtype in _HALF_TYPES:
        return output.float()
    return output.clone()


def concatenate(parts: Iterable[Outputs], shared: Sequence[str] = ()) -> Outputs:
    """Join the outputs of micro-batches. Of the outputs named in `shared`, only the first one's are held."""
    collected: dict[str, list[Tensor]] = {}
    for part in parts:
        for key in part:
            if key not in shared or key not in collected:
                collected.setdefault(key, []).append(part[key])
        del part  # The next one may be computed only now.
    joined = {}
    for key, tensors in collected.items():
        if len(tensors) == 1:
            joined[key] = tensors[0]
        else:
            joined[key] = torch.cat(tensors)
        tensors.clear()
    return joined


def encode_views(backbone: nn.Module, batch: Batch, views: Sequence[int] | None = None) -> Tensor:
    """Return the features [views, n, feature_dim] of these views, or of all. Views of one size form one batch."""
    if views is None:
        views = range(len(batch.views))
    groups = _join_views_by_size(batch, views)
    # Not for a subclass, which may have a `forward` of its own.
    if len(groups) > 1 and type(backbone) is VisionTransformer:
        features = backbone.features_of_sizes(groups)
    else:
        features = [backbone(images, keys) for images, keys in groups]
    return torch.cat(features).unflatten(0, (len(views), len(batch)))


def _join_views_by_size(batch: Batch, views: Sequence[int]) -> list[tuple[Tensor, np.ndarray]]:
    """Return the result of `join_views` for each run of consecutive views of one size."""
    runs = itertools.groupby(views, key=lambda view: batch.views[view].shape)
    return [join_views(batch, list(run)) for _, run in runs]


def join_views(batch: Batch, views: Sequence[int]) -> tuple[Tensor, np.ndarray]:
    """Return views of one size, one after the other as [views * n, 3, side, side], and each row's random key."""
    keys = np.concatenate([view_keys(batch.keys, view) for view in views])
    if len(views) == 1:
        return batch.views[views[0]], keys
    return torch.cat([batch.views[view] for view in views]), keys


def project(head: nn.Module, features: Tensor) -> Tensor:
    """Return the head's outputs [n, views, dim] for features [views, n, width]. BatchNorm sees all views together."""
    projections = head(features.flatten(0, 1))  # [views * n, dim]
    return projections.unflatten(0, features.shape[:2]).transpose(0, 1)
