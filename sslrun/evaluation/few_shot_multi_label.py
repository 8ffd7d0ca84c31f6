"""Draws and scores the few shots of images with several labels, where each class has its own draw, as in VISSL.

The cost is chosen on held-out training images, by draws from the other training images.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sslrun.errors import UserError
from sslrun.evaluation.accuracy import Labelled
from sslrun.evaluation.average_precision import mean_precisions
from sslrun.evaluation.few_shot import FewShotClassifier, over_draws
from sslrun.evaluation.headline import CLASS_AP, IMAGE_SCORES
from sslrun.evaluation.held_out import held_out_rows
from sslrun.evaluation.multi_label import ABSENT, IGNORED, PRESENT
from sslrun.runtime.rank_sync import Advance, ignore_progress
from sslrun.seeding import Stream, derive

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 5000
"""They are encoded besides the draws, which of a large set are a small part."""


@dataclass(frozen=True)
class ClassDraws:
    """Holds a row for each training image."""

    targets: np.ndarray
    priorities: np.ndarray
    """Each draw takes images in the order of its column of these random numbers [n, draws]."""
    held_out: np.ndarray

    @classmethod
    def of(cls, targets: np.ndarray, count: int, seed: int, chooses_cost: bool) -> "ClassDraws":
        held_out = np.zeros(len(targets), bool)
        if chooses_cost:
            share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(targets))
            held_out = held_out_rows(targets, share, seed, "choose a cost", "Give one cost, as in eval.costs=1.")
        priorities = derive(seed, Stream.EVALUATION, np.arange(count), np.arange(len(targets))[:, None])
        return cls(targets, priorities, held_out)

    def take(self, rows: np.ndarray) -> "ClassDraws":
        return ClassDraws(self.targets[rows], self.priorities[rows], self.held_out[rows])

    def drawn(self, shots: int, spare_held_out: bool = False) -> Iterator[np.ndarray]:
        """Yield each draw's targets, which are ignored but for `shots` images that have the class.

        For each other class, the class also gets `shots` images that lack it.
        """
        classes = self.targets.shape[1]
        for priorities in self.priorities.T:
            order = priorities.argsort()
            if spare_held_out:
                order = order[~self.held_out[order]]
            drawn = np.full_like(self.targets, IGNORED)
            for label in range(classes):
                column = self.targets[order, label]
                drawn[order[column == PRESENT][:shots], label] = PRESENT
                drawn[order[column == ABSENT][: shots * (classes - 1)], label] = ABSENT
            yield drawn

    def needed(self, shots: int) -> np.ndarray:
        """Return a mask of the images that take any part with up to so many shots."""
        needed = self.held_out.copy()
        for spare_held_out in (False, True):
            for drawn in self.drawn(shots, spare_held_out):
                needed |= (drawn != IGNORED).any(axis=1)
        return needed


def multi_label_scores(
    train: Labelled,
    draws: ClassDraws,
    test: Labelled,
    all_shots: list[int],
    kind: str,
    costs: list[float],
    advance: Advance = ignore_progress,
) -> dict[str, Any]:
    """Return the scores for each number of shots, and at the top level those for the most. The `costs` rise."""
    all_shots = sorted(set(all_shots))
    rows = []
    for turn, shots in enumerate(all_shots):
        score = functools.partial(
            _scores_by_cost, train, kind, costs, functools.partial(advance, turn / len(all_shots))
        )
        results = score(draws.drawn(shots), test)
        by_cost = [
            {"cost": cost, **over_draws(map=_stacked(result, "map"))}
            for cost, result in zip(costs, results, strict=True)
        ]
        best = 0
        if len(costs) > 1:
            trials = score(draws.drawn(shots, spare_held_out=True), train.take(draws.held_out))
            for row, trial in zip(by_cost, trials, strict=True):
                row["held_out_map"] = float(_stacked(trial, "map").mean())
            best = int(np.argmax([row["held_out_map"] for row in by_cost]))
        rows.append({"shots": shots, **by_cost[best], "by_cost": by_cost})
    class_precisions = _stacked(results[best], CLASS_AP).mean(axis=0).tolist()
    return {
        "map": rows[-1]["map"],
        "map_std": rows[-1]["map_std"],
        "map_uninterpolated": float(_stacked(results[best], "map_uninterpolated").mean()),
        CLASS_AP: [None if np.isnan(precision) else precision for precision in class_precisions],
        "held_out_images": int(draws.held_out.sum()),
        "by_shots": rows,
        IMAGE_SCORES: _stacked(results[best], IMAGE_SCORES).mean(axis=0).tolist(),
    }


def _scores_by_cost(
    train: Labelled,
    kind: str,
    costs: list[float],
    still_working: Callable[[], object],
    draws: Iterator[np.ndarray],
    test: Labelled,
) -> list[list[dict[str, Any]]]:
    """Return for each cost the scores of each draw."""
    results: list[list[dict[str, Any]]] = [[] for _ in costs]
    for drawn in draws:
        rows = (drawn != IGNORED).any(axis=1)
        if not rows.any():
            raise UserError("No image of one draw is readable.\nRepair the images, or raise eval.shots.")
        targets = torch.from_numpy(drawn[rows]).to(train.features.device)
        classifier = FewShotClassifier(Labelled(train.features[rows], targets), kind)
        for cost, result in zip(costs, results, strict=True):
            classifier.fit(cost, still_working)
            result.append(mean_precisions(classifier(test.features), test.labels))
    return results


def _stacked(results: list[dict[str, Any]], key: str) -> np.ndarray:
    """Return one score of all draws, with NaN for None."""
    return np.array([result[key] for result in results], float)
