"""Gives the linear probe its loss and its scores: softmax for one label an image, and a sigmoid a class for several."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.evaluation.accuracy import accuracies, places_of
from sslrun.evaluation.average_precision import mean_precisions
from sslrun.evaluation.headline import IMAGE_SCORES, MAP, TOP1
from sslrun.evaluation.multi_label import IGNORED, PRESENT


class OneLabel:
    headline = TOP1

    def __init__(self, labels: Tensor) -> None:
        self._classes = labels.unique()
        self._targets = torch.searchsorted(self._classes, labels)
        self.outputs = len(self._classes)

    def errors(self, logits: Tensor, rows: Tensor) -> Tensor:
        """Return the loss's gradient by the logits [..., outputs, n] of these training rows."""
        errors = logits.softmax(dim=-2)
        errors -= (torch.arange(self.outputs, device=logits.device)[:, None] == self._targets[rows]).float()
        return errors

    def measure(self, parts: Iterable[tuple[Tensor, Tensor]]) -> tuple[dict[str, Any], float]:
        """Return the scores and the summed loss, given logits [n, outputs] and their labels in parts."""
        places = []
        all_labels = []
        loss = 0.0
        for logits, labels in parts:
            targets = torch.searchsorted(self._classes, labels)
            targets[~torch.isin(labels, self._classes)] = self.outputs
            places.append(places_of(targets, logits))
            all_labels.append(labels)
            loss += float(F.cross_entropy(logits, targets, ignore_index=self.outputs, reduction="sum"))
        return accuracies(torch.cat(places), torch.cat(all_labels), self.outputs), loss

    @staticmethod
    def standard_error(scores: dict[str, Any]) -> float:
        return math.sqrt(scores["top1"] * (100 - scores["top1"]) / len(scores[IMAGE_SCORES]))


class SeveralLabels:
    """Has the methods of `OneLabel`, for targets [n, classes]."""

    headline = MAP

    def __init__(self, targets: Tensor) -> None:
        self._targets = targets
        self.outputs = targets.shape[1]

    def errors(self, logits: Tensor, rows: Tensor) -> Tensor:
        targets = self._targets[rows].T
        return (logits.sigmoid() - (targets == PRESENT).float()) * (targets != IGNORED)

    def measure(self, parts: Iterable[tuple[Tensor, Tensor]]) -> tuple[dict[str, Any], float]:
        logits, targets = map(torch.cat, zip(*parts, strict=True))
        losses = F.binary_cross_entropy_with_logits(logits, (targets == PRESENT).to(logits.dtype), reduction="none")
        return mean_precisions(logits, targets), float((losses * (targets != IGNORED)).sum())

    @staticmethod
    def standard_error(scores: dict[str, Any]) -> float:
        pseudo_values = scores[IMAGE_SCORES]
        return float(np.std(pseudo_values)) / math.sqrt(max(1, len(pseudo_values) - 1))
