"""Counts predicted pixels against the truth, and computes the intersection over union (IoU) of each class."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.runtime import comm

_SCORES_AT_ONCE = 2**24


def predicted_mask(scores: Tensor, shape: torch.Size) -> Tensor:
    """Resize scores [rows, columns, classes] bilinearly, and return each pixel's best class, of equals the first.

    It takes a few classes at a time, because all of them at a photograph's size would fill gigabytes.
    """
    best = scores.new_full(shape, -torch.inf)
    classes = torch.zeros(shape, dtype=torch.int64, device=scores.device)
    at_once = max(1, _SCORES_AT_ONCE // shape.numel())
    for first in range(0, scores.shape[2], at_once):
        planes = scores[None, :, :, first : first + at_once].permute(0, 3, 1, 2).contiguous()
        for number, plane in enumerate(F.interpolate(planes, shape, mode="bilinear")[0], first):
            classes.masked_fill_(plane > best, number)
            torch.maximum(best, plane, out=best)
    return classes


class PixelCounts:
    """Holds a confusion matrix, and a few numbers for each image from which the standard error follows."""

    def __init__(self, classes: int) -> None:
        self.confusion = torch.zeros(classes, classes, dtype=torch.int64)
        """Its rows are the true classes, and its columns the predicted ones."""
        self._of_images: dict[int, np.ndarray] = {}
        """An image has a column for each of its classes: the number, the intersection and the union."""

    @property
    def images(self) -> int:
        return len(self._of_images)

    @property
    def places(self) -> np.ndarray:
        """Return the counted images' places among the pairs, in the order of `pseudo_values`."""
        return np.array(list(self._of_images), np.int64)

    def add(self, image: int, truth: Tensor, prediction: Tensor) -> None:
        """Count one image's pixels. In `truth`, the number after the last class marks an ignored pixel."""
        classes = len(self.confusion)
        counts = (truth * classes + prediction).flatten().bincount(minlength=(classes + 1) * classes)
        confusion = counts.view(classes + 1, classes)[:classes].cpu()
        self.confusion += confusion
        intersections, unions = _intersections_and_unions(confusion)
        present = np.flatnonzero(unions)
        self._of_images[image] = np.stack([present, intersections[present], unions[present]])

    def add_other_ranks(self) -> None:
        """Give every rank the counts of all. They are integers, so the number of ranks changes nothing."""
        comm.sum_(self.confusion)
        own = json.dumps([(image, columns.tolist()) for image, columns in self._of_images.items()])
        everyones = sorted(item for text in comm.gather_text(own) for item in json.loads(text))
        self._of_images = {image: np.array(columns, np.int64) for image, columns in everyones}

    def class_iou(self) -> list[float | None]:
        """Return each class's IoU in percent, or None if it occurs in neither truth nor prediction."""
        intersections, unions = _intersections_and_unions(self.confusion)
        pairs = zip(intersections.tolist(), unions.tolist(), strict=True)
        return [100 * intersection / union if union else None for intersection, union in pairs]

    def miou(self) -> float:
        return _mean_iou(*_intersections_and_unions(self.confusion))

    def pixel_accuracy(self) -> float:
        return 100 * int(self.confusion.trace()) / int(self.confusion.sum())

    def pseudo_values(self) -> np.ndarray:
        """Return the jackknife's value for each image. The standard error of their mean is that of the mIoU."""
        whole = self.miou()
        totals = np.stack(_intersections_and_unions(self.confusion))
        values = np.full(self.images, whole)
        for place, columns in enumerate(self._of_images.values()):
            others = totals.copy()
            others[:, columns[0]] -= columns[1:]
            if others[1].any():
                values[place] += (self.images - 1) * (whole - _mean_iou(*others))
        return values


def _intersections_and_unions(confusion: Tensor) -> tuple[np.ndarray, np.ndarray]:
    counts = confusion.numpy()
    return counts.diagonal(), counts.sum(axis=0) + counts.sum(axis=1) - counts.diagonal()


def _mean_iou(intersections: np.ndarray, unions: np.ndarray) -> float:
    present = unions > 0
    return 100 * float((intersections[present] / unions[present]).mean())
