"""Fits classifiers to a few labels of each class. Both problems are convex, and are solved in float64."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sslrun.data.subset import places_in_class
from sslrun.evaluation.accuracy import Labelled, percent
from sslrun.evaluation.headline import IMAGE_SCORES
from sslrun.evaluation.multi_label import ABSENT, IGNORED, PRESENT
from sslrun.evaluation.ranking import precisions
from sslrun.runtime.rank_sync import Advance, ignore_progress
from sslrun.seeding import Stream, derive

_POSITIVE_WEIGHT = 2.0
"""In VISSL's SVMs an image of the class counts twice."""
_ROWS = 4096


def draws(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return [count, images] numbers. An image is among the k shots of a draw if its number is below k."""
    keys = derive(seed, Stream.EVALUATION, np.arange(count))
    return np.stack([places_in_class(labels, key) for key in keys])


def _logistic_objective(logits: Tensor, weights: Tensor, targets: Tensor, cost: float) -> Tensor:
    """Return the objective of scikit-learn's LogisticRegression, whose bias is free."""
    if targets.ndim == 1:
        loss = F.cross_entropy(logits, targets, reduction="sum")
    else:  # Each class has a regression of its own.
        losses = F.binary_cross_entropy_with_logits(logits, (targets == PRESENT).to(logits.dtype), reduction="none")
        loss = (losses * (targets != IGNORED)).sum()
    return cost * loss + weights[:-1].square().sum() / 2


def _svm_objective(margins: Tensor, weights: Tensor, targets: Tensor, cost: float) -> Tensor:
    """Return liblinear's squared hinge objective for each class against the rest, which penalises the bias too."""
    if targets.ndim == 1:
        targets = F.one_hot(targets, margins.shape[1])
    of_others = (1 + margins).relu().square() * (targets == ABSENT)
    losses = torch.where(targets == PRESENT, _POSITIVE_WEIGHT * (1 - margins).relu().square(), of_others)
    return cost * losses.sum() + weights.square().sum() / 2


class FewShotClassifier:
    """Classifies features of unit length linearly. Logistic regression first centres them on the labelled ones."""

    def __init__(self, train: Labelled, kind: str) -> None:
        self._objective = _svm_objective if kind == "svm" else _logistic_objective
        self._origin = 0.0 if kind == "svm" else train.features.double().mean(dim=0)
        if train.labels.ndim == 1:
            self.classes, self._targets = train.labels.unique(return_inverse=True)
        else:
            self.classes = torch.arange(train.labels.shape[1], device=train.labels.device)
            self._targets = train.labels
        self._inputs = self._prepared(train.features)
        self._weights = self._inputs.new_zeros(self._inputs.shape[1], len(self.classes))

    def fit(self, cost: float, still_working: Callable[[], object] = lambda: None) -> None:
        """Solve for this cost. It starts from the last solution, which is near when the costs rise."""
        weights = self._weights.requires_grad_()
        solver = torch.optim.LBFGS(
            [weights],
            max_iter=2000,
            tolerance_grad=1e-6,
            tolerance_change=1e-13,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            still_working()
            solver.zero_grad()
            value = self._objective(self._inputs @ weights, weights, self._targets, cost) / (cost * len(self._inputs))
            value.backward()
            return value.detach()

        solver.step(objective)
        self._weights = weights.detach()

    def __call__(self, features: Tensor) -> Tensor:
        """Return a score for each of `classes`."""
        return torch.cat([self._prepared(part) @ self._weights for part in features.split(_ROWS)])

    def _prepared(self, features: Tensor) -> Tensor:
        return F.pad(F.normalize(features.double() - self._origin, dim=1), (0, 1), value=1)


def mean_average_precision(scores: Tensor, classes: Tensor, labels: Tensor) -> float:
    """Return the mean over the classes in `labels`, in percent. As in VISSL, it is interpolated like VOC 2010's."""
    columns = {label: column for column, label in enumerate(classes.tolist())}
    present = labels.unique().tolist()
    total = 0.0
    for label in set(present) & columns.keys():
        ranking = scores[None, :, columns[label]]
        precision, _ = precisions(ranking[:, labels == label], ranking)
        total += float(precision.cummax(dim=1).values.mean())
    return 100 * total / len(present)


def low_shot_scores(
    train: Labelled,
    places: np.ndarray,
    test: Labelled,
    all_shots: list[int],
    kind: str,
    costs: list[float],
    advance: Advance = ignore_progress,
) -> dict[str, Any]:
    """Return the scores for each number of shots, and at the top level those for the most.

    `places` holds the `draws` for the rows of `train`, and `costs` rise.
    """
    all_shots = sorted(set(all_shots))
    rows = []
    for turn, shots in enumerate(all_shots):
        results = np.zeros((len(costs), 2, len(places)))
        times_right = np.zeros((len(costs), len(test.labels)))
        for draw, drawn in enumerate(places):
            classifier = FewShotClassifier(train.take(drawn < shots), kind)
            for number, cost in enumerate(costs):
                classifier.fit(cost, functools.partial(advance, (turn + draw / len(places)) / len(all_shots)))
                scores = classifier(test.features)
                hits = classifier.classes[scores.argmax(dim=1)] == test.labels
                mean_precision = mean_average_precision(scores, classifier.classes, test.labels)
                results[number, :, draw] = (percent(hits), mean_precision)
                times_right[number] += hits.cpu().numpy()
        by_cost = [
            {"cost": cost, **over_draws(top1=top1, map=mean_precisions)}
            for cost, (top1, mean_precisions) in zip(costs, results, strict=True)
        ]
        best = max(by_cost, key=lambda row: row["map" if kind == "svm" else "top1"])
        rows.append({"shots": shots, **best, "by_cost": by_cost})
    image_scores = 100 * times_right[by_cost.index(best)] / len(places)
    of_most_shots = {key: rows[-1][key] for key in ("top1", "top1_std", "map", "map_std")}
    return of_most_shots | {"by_shots": rows, IMAGE_SCORES: image_scores.tolist()}


def over_draws(**scores: np.ndarray) -> dict[str, Any]:
    """Return the mean, the standard deviation and the single values of each score."""
    summary: dict[str, Any] = {}
    for name, values in scores.items():
        summary |= {name: float(values.mean()), f"{name}_std": float(values.std()), f"{name}_by_seed": values.tolist()}
    return summary
