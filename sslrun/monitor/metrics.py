"""The metrics that are printed or compared: each one's key, names, format and direction."""

import dataclasses
from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    key: str
    """Its key in metrics.jsonl, TensorBoard and the trackers."""
    title: str
    """Its name in the closing lines of a run."""
    label: str
    """Its name within a line of several metrics."""
    template: str
    lower_is_better: bool = False

    def format(self, value: float) -> str:
        return self.template.format(value)


TRAIN_LOSS = Metric("train/loss", "train/loss", "loss", "{:.4f}", lower_is_better=True)
TRAIN_PROBE = Metric("train/probe_top1", "Online probe top-1", "probe top-1", "{:.2f}%")
VAL_LOSS = Metric("val/loss", "val/loss", "loss", "{:.4f}", lower_is_better=True)
KNN = Metric("val/knn_top1", "kNN top-1", "kNN top-1", "{:.2f}%")
VAL_PROBE = Metric("val/probe_top1", "Online probe top-1", "probe top-1", "{:.2f}%")
TRAIN_KNN = Metric("train/knn_top1", "Leave-one-out kNN top-1", "leave-one-out kNN top-1", "{:.2f}%")
MIOU = Metric("val/miou", "mIoU", "mIoU", "{:.2f}%")
RANKME = Metric("health/rankme", "RankMe", "RankMe", "{:.1f}")
SPREAD = Metric("health/spread", "Spread", "spread", "{:.3f}")
DIRECTIONS = Metric("health/directions", "Directions with 90% of the variance", "directions", "{:.0f}")
DIRECTIONS_KEPT = Metric("health/directions_kept", "Directions kept", "directions kept", "{:.0%}")
NEIGHBOURS_KEPT = Metric("health/neighbours_kept", "Neighbours kept", "neighbours kept", "{:.0%}")
NEIGHBOURS_SHARED = Metric("teacher/neighbours_shared", "Neighbours shared with the teacher", "shared", "{:.0%}")
OF_THE_TEACHER = {
    KNN: dataclasses.replace(KNN, key="teacher/knn_top1"),
    TRAIN_KNN: dataclasses.replace(TRAIN_KNN, key="teacher/train_knn_top1"),
    MIOU: dataclasses.replace(MIOU, key="teacher/miou"),
}
"""A frozen teacher's own scores, by the student's metric."""
OUTCOME = "verdict/outcome"
"""It is 1 if the network is better than at step 0, -1 if it is worse, and 0 without a measurable change."""

VALIDATION_LINE = (VAL_LOSS, KNN, TRAIN_KNN, MIOU, VAL_PROBE, RANKME, SPREAD)
"""What the console shows after a validation."""
VERDICT = (KNN, TRAIN_KNN, MIOU, NEIGHBOURS_SHARED, VAL_PROBE, RANKME, SPREAD, DIRECTIONS)
"""What the closing lines of a run compare with step 0."""
MAIN_CURVES = (TRAIN_LOSS, KNN, TRAIN_KNN, MIOU, VAL_PROBE, RANKME)
"""What TensorBoard shows first."""
BEST_CHOICES = {metric.key: metric for metric in (KNN, TRAIN_KNN, MIOU, VAL_PROBE, VAL_LOSS, RANKME)}
"""What `checkpoint.best` may name."""
