"""Gives the rows their standard errors and their paired differences."""

import math
from typing import Any

import numpy as np

from sslrun.diagnostics.comparisons import LEAST_MIOU_CHANGE, outcome_of
from sslrun.diagnostics.significance import mcnemar_p, paired_t_p
from sslrun.evaluation.headline import IMAGE_SCORES, Headline
from sslrun.monitor.judgement import BETTER, NO_CHANGE, WORSE

Row = dict[str, Any]
"""A row has `model`, and either `error` or what `evaluate` writes. That of a run also has the row of its `start`."""

_SIGNIFICANT = 0.05
_VERDICTS = {BETTER: "better", WORSE: "worse", NO_CHANGE: "no measurable change"}


def finished_rows(rows: list[Row], headline: Headline) -> list[Row]:
    """Return the rows as the file holds them: with what follows from the images' scores, and without those."""
    first = next((row for row in rows if "error" not in row), None)
    finished = []
    for row in rows:
        result = _with_standard_error(row)
        if first is not None and row is not first and "error" not in row:
            result["against_first"] = _difference(row, first, headline)
        if "start" in row:
            result["start"] = _with_standard_error(row["start"])
            if "error" not in row["start"]:
                result["against_start"] = _difference(row, row["start"], headline)
        finished.append(result)
    return finished


def _with_standard_error(row: Row) -> Row:
    result = {key: value for key, value in row.items() if key != IMAGE_SCORES}
    if "error" not in row:
        result["standard_error"] = _standard_error(np.array(row.get(IMAGE_SCORES, [])))
    return result


def _standard_error(values: np.ndarray) -> float | None:
    if len(values) < 2:
        return None
    return float(values.std(ddof=1)) / math.sqrt(len(values))


def _difference(row: Row, other: Row, headline: Headline) -> dict[str, Any]:
    """Return by how much the row's headline exceeds the other's, and whether that could be chance."""
    difference = row[headline.key] - other[headline.key]
    ours = np.array(row.get(IMAGE_SCORES, []))
    theirs = np.array(other.get(IMAGE_SCORES, []))
    same_images = row["skipped"] == other["skipped"] and len(ours) == len(theirs)
    if len(ours) < 2 or not same_images:
        return {"difference": difference, "standard_error": None, "p": None, "verdict": None}
    is_right_or_wrong = np.isin([ours, theirs], (0, 100)).all()
    p = mcnemar_p(theirs > 0, ours > 0) if is_right_or_wrong else paired_t_p(ours - theirs)
    least_change = LEAST_MIOU_CHANGE if headline.key == "miou" else 0.0
    verdict = _VERDICTS[outcome_of(difference, p, _SIGNIFICANT, least_change)]
    return {"difference": difference, "standard_error": _standard_error(ours - theirs), "p": p, "verdict": verdict}
