"""Encodes whole images to feature maps on all ranks, in batches that do not depend on the number of ranks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sslrun.data.config import DataConfig
from sslrun.data.loading.whole_images import Sizing, WholeBatch, batches_by_shape, load_whole
from sslrun.data.masks.pairs import MaskedImages
from sslrun.data.views.augment import Augmenter
from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.crops import blank_crops
from sslrun.models.backbone import Backbone
from sslrun.runtime import comm
from sslrun.runtime.hardware import send
from sslrun.runtime.precision import Precision
from sslrun.runtime.rank_sync import Advance

LastMap = Callable[[Tensor], Tensor]
"""Turns normalised images [n, channels, height, width] into their last feature map [n, width, rows, columns]."""


class NotFinite(Exception):
    """The features of the image that the message names are not all finite. All ranks raise it together."""


class EncodedImage(NamedTuple):
    place: int
    """This is the image's place among the pairs."""
    pixels: np.ndarray
    """These show what the network saw, as uint8 [height, width, 3]."""
    patches: Tensor
    """These are [rows, columns, width]."""
    mask: Tensor
    """This has each pixel's class number, as int64 at the image's original size."""


@dataclass
class MapEncoder:
    """All ranks use it together. They call `last_map` equally often, because under FSDP a forward is a collective."""

    last_map: LastMap
    sizing: Sizing
    data: DataConfig
    precision: Precision
    batch_size: int
    workers: int
    skipped: dict[str, str] = field(default_factory=dict)
    """This maps the name of each image that any rank left out to the reason."""
    missing: list[tuple[MaskedImages, int]] = field(default_factory=list)
    """Of those, these have met an error of the file system. Each is a set of images and a place among its pairs."""
    width: int = 0
    """A patch has this many features, which is known after the first batch."""

    def own_batches(self, images: MaskedImages, advance: Advance) -> Iterator[list[EncodedImage]]:
        """Yield this rank's batches of readable images. All ranks call `advance` equally often, and it may raise."""
        batches = batches_by_shape(images.pairs, self.sizing, self.batch_size)
        rounds = math.ceil(len(batches) / comm.world_size())
        augmenter = Augmenter(self.data, ViewsConfig(), self.precision.device, self.precision.dtype)
        own = batches[comm.rank() :: comm.world_size()]
        loaded = load_whole(images, self.sizing, own, self.workers, augmenter.pixel_format)
        skipped: dict[str, str] = {}
        missing: list[int] = []
        try:
            for number in range(rounds):
                advance(number / rounds)
                batch = next(loaded, WholeBatch())
                skipped |= batch.skipped
                missing += batch.missing
                encoded = list(self._encode(batch, augmenter))
                not_finite = [image.place for image in encoded if not image.patches.isfinite().all()]
                (place,) = comm.largest(max(not_finite, default=-1))
                if place >= 0:
                    raise NotFinite(images.source.name(images.pairs[place].image))
                if encoded:
                    yield encoded
        finally:
            del loaded  # This ends the workers, which a traceback would keep alive.
        self.skipped |= dict(sorted(comm.gather_items(list(skipped.items()))))
        self.missing += [(images, place) for place in sorted(comm.gather_items(missing))]

    def _encode(self, batch: WholeBatch, augmenter: Augmenter) -> Iterator[EncodedImage]:
        device = self.precision.device
        dtype = self.precision.dtype
        pixels = batch.pixels or [blank_crops(self.sizing.of(1, 1), augmenter.pixel_format)]
        maps = self.last_map(augmenter.normalize(send(np.stack(pixels), device, dtype)))
        self.width = maps.shape[1]
        for row, place in enumerate(batch.places):
            patches = maps[row].permute(1, 2, 0).to(dtype)
            shown = pixels[row]
            if augmenter.pixel_format:
                shown = np.rint(255 * shown[..., augmenter.pixel_format.shown_channels].clip(0, 1)).astype(np.uint8)
            yield EncodedImage(place, shown, patches, send(batch.masks[row], device, dtype).long())


def frozen_last_map(backbone: Backbone, precision: Precision) -> LastMap:
    """Return the function that encodes with a backbone that is on its device, in eval mode and not under an engine."""

    def last_map(images: Tensor) -> Tensor:
        with torch.no_grad(), precision.autocast():
            return backbone.feature_maps(images)[-1]

    return last_map
