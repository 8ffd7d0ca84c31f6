"""Puts a judgement into words."""

from sslrun.diagnostics.comparisons import LEAST_MIOU_CHANGE
from sslrun.diagnostics.likeness import FEWEST_IMAGES
from sslrun.monitor.judgement import BETTER, NO_CHANGE, WORSE, Comparison
from sslrun.monitor.metrics import BEST_CHOICES, MIOU, TRAIN_KNN

_OPENINGS = {BETTER: "Better than", WORSE: "Worse than", NO_CHANGE: "No measurable change from"}


def with_labels(step: int, outcome: str, tests: list[Comparison], signs: list[Comparison], pretrained: bool) -> str:
    deciding_first = sorted(tests, key=lambda test: test.outcome != outcome)
    text = f"{_OPENINGS[outcome]} {_start(pretrained)} at step {step}: {'; '.join(map(_test, deciding_first))}."
    if outcome == NO_CHANGE and signs and signs[0].outcome == WORSE:
        text += f" But {_signs(signs)}, as in runs that were ruined."
    return text


def missed_ruin(step: int, tests: list[Comparison], signs: list[Comparison]) -> str:
    return (
        f"Probably worse than the starting weights at step {step}: {_signs(signs)}, as in runs that were ruined. "
        f"The labels can neither confirm nor refute it: {'; '.join(map(_test, tests))}."
    )


def without_labels(step: int, outcome: str, signs: list[Comparison]) -> str:
    if outcome == WORSE:
        return (
            f"Probably worse than the starting weights at step {step}: {_signs(signs)}. Without labels that proves "
            "little, since useful features can differ from the start too. A few hundred labelled images would tell."
        )
    return (
        f"No sign of ruin at step {step}: {_signs(signs)}. Without labels that proves little: it shows no gain, and "
        "misses a loss of several points. A few hundred labelled images would tell."
    )


def not_judged(pretrained: bool, lacks_start: bool, has_teacher: bool) -> str:
    if lacks_start:
        cause = "the run has no record of step 0 with these images and settings. `sslrun compare` can score both"
    elif pretrained and not has_teacher:
        cause = f"that takes labels, or monitor.health=true and at least {FEWEST_IMAGES} different images in its sample"
    else:
        cause = "that takes labelled validation images, or training labels and monitor.knn_images above 0"
    return f"Not tested against {_start(pretrained)}: {cause}."


def _start(pretrained: bool) -> str:
    if pretrained:
        return "the starting weights"
    return "the untrained network"


def _test(test: Comparison) -> str:
    assert test.p_value is not None
    metric = BEST_CHOICES[test.metric]
    split = "validation"
    if metric is TRAIN_KNN:
        split = "training"
    chance = f"p = {test.p_value:.2g}"
    if test.p_value < 0.001:
        chance = "p < 0.001"
    if metric is MIOU and abs(test.now - test.start) < LEAST_MIOU_CHANGE:
        chance += f"; less than {LEAST_MIOU_CHANGE:g} point does not count"
    change = f"{metric.label} went from {metric.format(test.start)} to {metric.format(test.now)}"
    return f"{change} on {test.images:,} {split} images (paired test, {chance})"


def _signs(signs: list[Comparison]) -> str:
    directions, neighbours = signs
    return (
        f"the features vary in {directions.now:.0%} as many directions as at the start, "
        f"and {neighbours.now:.0%} of each image's nearest neighbours are still near"
    )
