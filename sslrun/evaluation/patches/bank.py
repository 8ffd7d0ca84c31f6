"""Collects a bounded bank of patch features, each labelled with the shares of the classes among its pixels."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.data.masks.pairs import MaskedImages
from sslrun.data.subset import sample_of
from sslrun.evaluation.patches.encoder import MapEncoder
from sslrun.runtime import comm
from sslrun.runtime.hardware import send
from sslrun.runtime.rank_sync import Advance
from sslrun.seeding import Stream


class Bank(NamedTuple):
    features: Tensor
    """These are [patches, width], in the order of the images."""
    shares: Tensor
    """These are [patches, classes]. Each row adds up to 1, since ignored pixels have no share."""
    images: int
    """So many images were readable."""
    available: int
    """So many of their patches have a pixel that counts."""


def class_counts(mask: Tensor, rows: int, columns: int, classes: int) -> Tensor:
    """Return how many pixels of each class lie in each patch of an even grid, as [rows * columns, classes].

    The mask's number `classes` marks an ignored pixel.
    """
    # A mask that is smaller than the grid is repeated, so that every patch has a pixel.
    mask = mask.repeat_interleave(-(-rows // mask.shape[0]), dim=0)
    mask = mask.repeat_interleave(-(-columns // mask.shape[1]), dim=1)
    patch_rows = _patch_of_each_pixel(mask.shape[0], rows, mask.device)
    patch_columns = _patch_of_each_pixel(mask.shape[1], columns, mask.device)
    bins = (patch_rows[:, None] * columns + patch_columns) * (classes + 1) + mask
    counts = bins.flatten().bincount(minlength=rows * columns * (classes + 1))
    return counts.view(rows * columns, classes + 1)[:, :classes]


def _patch_of_each_pixel(pixels: int, patches: int, device: torch.device) -> Tensor:
    """Return for one axis the patch in which each pixel's centre lies."""
    return (2 * torch.arange(pixels, device=device) + 1) * patches // (2 * pixels)


def build_bank(encoder: MapEncoder, images: MaskedImages, size: int, seed: int, advance: Advance) -> Bank:
    """Return the same bank of at most `size` patches on every rank. Each image gives an equal part, at random."""
    device = encoder.precision.device
    dtype = encoder.precision.dtype
    classes = len(images.classes)
    each, remainder = divmod(size, len(images.pairs))
    own: dict[int, tuple[Tensor, Tensor]] = {}
    tallies = torch.zeros(3, len(images.pairs), dtype=torch.int64)  # Readable, available and taken, for each image.
    for image in itertools.chain.from_iterable(encoder.own_batches(images, advance)):
        counts = class_counts(image.mask, image.patches.shape[0], image.patches.shape[1], classes)
        labelled = np.flatnonzero(counts.any(dim=1).cpu().numpy())
        quota = each + (image.place < remainder)
        chosen = labelled[sample_of(len(labelled), quota, seed, Stream.BANK, images.pairs[image.place].image)]
        rows = send(chosen, device, dtype)
        own[image.place] = (image.patches.flatten(0, 1)[rows], F.normalize(counts[rows].to(dtype), p=1, dim=1))
        tallies[:, image.place] = torch.tensor([1, len(labelled), len(chosen)])
    readable, available, taken = comm.sum_(tallies)
    starts = [0, *taken.cumsum(dim=0).tolist()]
    features = torch.zeros(starts[-1], encoder.width, dtype=dtype, device=device)
    shares = torch.zeros(starts[-1], classes, dtype=dtype, device=device)
    for place in list(own):
        span = slice(starts[place], starts[place + 1])
        features[span], shares[span] = own.pop(place)
    # Each row comes from one rank, so adding over the ranks is exact.
    return Bank(comm.sum_(features), comm.sum_(shares), int(readable.sum()), int(available.sum()))
