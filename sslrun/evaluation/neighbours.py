"""Finds nearest neighbours by cosine similarity, in tiles, so that memory never grows with queries times bank."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.evaluation.accuracy import Labelled, accuracies, places_of
from sslrun.evaluation.average_precision import mean_precisions
from sslrun.evaluation.multi_label import IGNORED, PRESENT
from sslrun.runtime.rank_sync import Advance, ignore_progress

_QUERY_ROWS = 1024
_BANK_ROWS = {"cpu": 8192, "cuda": 65536}


def nearest(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the similarities and the bank's rows of each query's k nearest, nearest first: both [queries, k]."""
    found = [_nearest_to_block(F.normalize(block, dim=1), bank, k) for block in queries.split(_QUERY_ROWS)]
    return torch.cat([similarities for similarities, _ in found]), torch.cat([rows for _, rows in found])


def _nearest_to_block(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    best = queries.new_empty(len(queries), 0)
    rows = queries.new_empty(len(queries), 0, dtype=torch.int64)
    stride = _BANK_ROWS[bank.device.type]
    for start in range(0, len(bank), stride):
        part = F.normalize(bank[start : start + stride], dim=1)
        similarities, columns = (queries @ part.T).topk(min(k, len(part)), sorted=False)
        best, kept = torch.cat([best, similarities], dim=1).topk(min(k, start + len(part)))
        rows = torch.cat([rows, columns + start], dim=1).gather(1, kept)
    return best, rows


class KnnClassifier:
    """Classifies by weighted votes of the k most similar features (Wu et al., 2018), or of all if there are fewer."""

    def __init__(self, bank: Tensor, labels: Tensor, k: int, temperature: float) -> None:
        self._bank = bank
        self._labels = labels
        self._k = k
        self._temperature = temperature
        self._classes = int(labels.max()) + 1

    def votes(self, queries: Tensor) -> Tensor:
        """Return each class's share of the votes: [queries, classes]."""
        similarities, neighbours = nearest(queries, self._bank, self._k)
        # Softmax scales all of a query's votes alike, and cannot overflow at a low temperature.
        weights = (similarities / self._temperature).softmax(dim=1)
        return weights.new_zeros(len(queries), self._classes).scatter_add_(1, self._labels[neighbours], weights)

    def predict(self, queries: Tensor) -> Tensor:
        return torch.cat([self.votes(block).argmax(dim=1) for block in queries.split(_QUERY_ROWS)])


def knn_scores(
    train: Labelled, test: Labelled, k: int, temperature: float, advance: Advance = ignore_progress
) -> dict[str, Any]:
    classifier = KnnClassifier(*train, k, temperature)
    places = []
    for start in range(0, len(test.labels), _QUERY_ROWS):
        advance(start / len(test.labels))
        queries, labels = test.take(slice(start, start + _QUERY_ROWS))
        # The logarithm keeps a class without a vote out of the top five.
        places.append(places_of(labels, classifier.votes(queries).double().log()))
    return accuracies(torch.cat(places), test.labels, len(train.labels.unique()))


def multi_label_knn_scores(
    train: Labelled, test: Labelled, k: int, temperature: float, advance: Advance = ignore_progress
) -> dict[str, Any]:
    """Rank the test images, for each class, by the weighted share of their neighbours that have it."""
    shares = []
    for start in range(0, len(test.labels), _QUERY_ROWS):
        advance(start / len(test.labels))
        similarities, neighbours = nearest(test.features[start : start + _QUERY_ROWS], train.features, k)
        weights = (similarities.double() / temperature).softmax(dim=1)
        in_favour = weights.new_zeros(len(weights), train.labels.shape[1])
        cast = torch.zeros_like(in_favour)
        # One neighbour at a time, so that memory does not grow with k times the classes.
        for weight, rows in zip(weights.T, neighbours.T, strict=True):
            targets = train.labels[rows]
            in_favour += weight[:, None] * (targets == PRESENT)
            cast += weight[:, None] * (targets != IGNORED)
        shares.append((in_favour / cast).nan_to_num(0))
    return mean_precisions(torch.cat(shares), test.labels)
