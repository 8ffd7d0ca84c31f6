"""Does the work of `eval=segmentation`: checks the masks, makes the head, and segments the validation images."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

from sslrun.data.images.pixel_format import PixelFormat
from sslrun.data.loading.loader import default_workers
from sslrun.data.loading.mask_survey import open_masks
from sslrun.data.masks.pairs import MaskedImages
from sslrun.data.views.crops import pixel_bytes
from sslrun.errors import UserError
from sslrun.evaluation.context import Context
from sslrun.evaluation.features import not_finite
from sslrun.evaluation.headline import IMAGE_SCORES
from sslrun.evaluation.patches.bank import Bank, build_bank
from sslrun.evaluation.patches.encoder import MapEncoder, NotFinite, frozen_last_map
from sslrun.evaluation.patches.knn import PatchKnn
from sslrun.evaluation.patches.linear import linear_head
from sslrun.evaluation.patches.picture import SegmentationPicture
from sslrun.evaluation.patches.segment import Head, segment
from sslrun.evaluation.patches.sizing import find_sizing
from sslrun.models.backbone import Backbone
from sslrun.runtime import comm
from sslrun.runtime.rank_sync import Advance, agree, progress


class SegmentationSettings(Protocol):
    """Names the keys of `eval=segmentation`."""

    batch_size: int
    head: str
    ignore_index: int | None
    bank_size: int
    bank_images: int
    k: int
    temperature: float
    weight_decay: float


def segmentation_scores(context: Context, config: SegmentationSettings) -> dict[str, Any]:
    """Return the scores on rank 0, and leave the picture in the context. All ranks call this together."""
    encoder = _map_encoder(context, config.batch_size)
    bank_images = min(config.bank_images, config.bank_size)
    masked = open_masks(context.splits, encoder.data, config.ignore_index, bank_images, None, context.seed)
    for warning in masked.warnings:
        context.warn(warning)
    picture = SegmentationPicture(masked.val)
    try:
        bank = _bank(context, encoder, masked.train, config)
        head, about_head = _head(context, bank, config)
        with _stoppable_progress(f"Segmenting {len(masked.val.pairs):,} validation images") as advance:
            counts = segment(encoder, masked.val, head, advance, picture.add)
    except NotFinite as image:
        raise not_finite(str(image), encoder.precision) from None
    if not counts.confusion.any():
        raise _nothing_readable("validation", masked.skipped | encoder.skipped)
    context.picture = picture.finished()
    context.counts |= {"train": bank.images, "val": counts.images}
    context.encoder.skipped |= masked.skipped | encoder.skipped
    if comm.rank():
        return {}
    return {
        "miou": counts.miou(),
        "pixel_accuracy": counts.pixel_accuracy(),
        "class_iou": counts.class_iou(),
        "class_names": masked.val.classes.names,
        "class_pixels": counts.confusion.sum(dim=1).tolist(),
        "classes": len(masked.val.classes),
        "confusion": counts.confusion.tolist(),
        "bank_size": len(bank.features),
        "bank_available": bank.available,
        **about_head,
        IMAGE_SCORES: counts.pseudo_values().tolist(),
    }


def _map_encoder(context: Context, batch_size: int) -> MapEncoder:
    frozen = context.encoder
    assert isinstance(frozen.network, Backbone)
    size = frozen.data.size
    sizing = find_sizing(frozen.network, size)
    if sizing.step is None:
        context.warn(f"This backbone takes only squares, so each image is squeezed to {size} x {size} pixels.")
    workers = frozen.data.workers
    if workers is None:
        batch_bytes = pixel_bytes(PixelFormat.of(frozen.data)) * size**2 * batch_size
        workers = default_workers(context.splits.train, frozen.cores, frozen.precision.device, batch_bytes)
    last_map = frozen_last_map(frozen.network, frozen.precision)
    return MapEncoder(last_map, sizing, frozen.data, frozen.precision, batch_size, workers)


def _bank(context: Context, encoder: MapEncoder, images: MaskedImages, config: SegmentationSettings) -> Bank:
    with _stoppable_progress(f"Encoding {len(images.pairs):,} training images") as advance:
        bank = build_bank(encoder, images, config.bank_size, context.seed, advance)
    if not len(bank.features):
        raise _nothing_readable("training", encoder.skipped)
    return bank


def _head(context: Context, bank: Bank, config: SegmentationSettings) -> tuple[Head, dict[str, Any]]:
    """Return the head, and what the result says of it."""
    if config.head == "linear":
        return linear_head(bank, config.weight_decay), {"head": "linear"}
    k = min(config.k, len(bank.features))
    if k < config.k:
        context.warn(f"eval.k={config.k} is more than the {k} patches of the bank, so all of them vote.")
    return PatchKnn(bank, k, config.temperature), {"head": "knn", "k": k}


@contextlib.contextmanager
def _stoppable_progress(title: str) -> Iterator[Advance]:
    with progress(title) as show:

        def advance(share: float) -> None:
            agree()
            show(share)

        yield advance


def _nothing_readable(split: str, skipped: dict[str, str]) -> UserError:
    name, reason = next(reversed(skipped.items()))
    return UserError(f"No {split} image with a pixel that counts is readable, such as {name!r}: {reason}.")
