"""Segments the validation images one after the other, so that memory does not grow with their number."""

from collections.abc import Callable

import torch
from torch import Tensor

from sslrun.data.masks.pairs import MaskedImages
from sslrun.evaluation.patches.encoder import EncodedImage, MapEncoder
from sslrun.evaluation.patches.iou import PixelCounts, predicted_mask
from sslrun.runtime.rank_sync import Advance

Head = Callable[[Tensor], Tensor]
"""Turns patch features [n, width] into scores [n, classes]."""
Watcher = Callable[[EncodedImage, Tensor], object]
"""Is shown each of this rank's images, with its predicted mask."""


def segment(
    encoder: MapEncoder, images: MaskedImages, head: Head, advance: Advance, watcher: Watcher | None = None
) -> PixelCounts:
    """Return the counts of all images on every rank."""
    counts = PixelCounts(len(images.classes))
    for batch in encoder.own_batches(images, advance):
        # A whole batch at once, because kNN reads the bank for each call.
        scores = head(torch.cat([image.patches.flatten(0, 1) for image in batch]))
        for image, own_scores in zip(batch, scores.chunk(len(batch)), strict=True):
            prediction = predicted_mask(own_scores.unflatten(0, image.patches.shape[:2]), image.mask.shape)
            counts.add(image.place, image.mask, prediction)
            if watcher:
                watcher(image, prediction)
    counts.add_other_ranks()
    return counts
