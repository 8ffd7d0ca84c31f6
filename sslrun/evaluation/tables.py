"""Lays scores out for the console."""

from collections.abc import Mapping, Sequence
from typing import Any

_ACCURACIES = {
    "top1": "top-1 %",
    "top5": "top-5 %",
    "mean_class_top1": "mean class top-1 %",
    "map": "mAP %",
    "map_uninterpolated": "mAP without interpolation %",
}


def accuracy_rows(scores: Mapping[str, Any]) -> list[list[str]]:
    """Return a title and a figure for each accuracy or mean average precision that the scores have."""
    return [[title, f"{scores[key]:.2f}"] for key, title in _ACCURACIES.items() if scores.get(key) is not None]


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Return the rows as lines, with the first column aligned to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        lines.append("   ".join(cells))
    return "\n".join(lines)
