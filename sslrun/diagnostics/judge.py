"""Decides at each validation step whether the network is better or worse than it was at step 0."""

import logging
from dataclasses import dataclass, field

import numpy as np

from sslrun.diagnostics import wording
from sslrun.diagnostics.comparisons import compare_accuracy, compare_features, compare_miou
from sslrun.diagnostics.findings import ImageResults, paired
from sslrun.diagnostics.start_record import StartRecord
from sslrun.monitor.judgement import (
    BETTER,
    NO_CHANGE,
    UNKNOWN,
    WORSE,
    Comparison,
    Judgement,
    read_judgements,
    write_judgements,
)
from sslrun.monitor.metrics import KNN, MIOU, OUTCOME, TRAIN_KNN
from sslrun.run_folder import RunFolder

log = logging.getLogger(__name__)

FEATURES = "features"
"""Under this name, the results of a validation step hold the features of the sample of images."""

_TESTS = {KNN.key: compare_accuracy, TRAIN_KNN.key: compare_accuracy, MIOU.key: compare_miou}
_LEVEL = 0.05
"""The chance that a verdict reports a change where there is none. The metrics share it."""
_STOPPING_LEVEL = 0.01
"""The chance that a run without a change is ever called clearly worse. All its validation steps share it."""
_CLEAR_LOSS = 1.0
"""A loss of fewer points is no reason to stop, however sure it is."""
_OUTCOME_NUMBERS = {BETTER: 1, NO_CHANGE: 0, WORSE: -1}


@dataclass
class Judge:
    """Keeps its judgements in the run folder, where they outlive an interruption. Only rank 0 opens and calls it."""

    pretrained: bool
    """Whether the run starts from `model.weights`. Random features have no neighbourhoods worth keeping."""
    preprocessing: str
    """The size and normalisation of the images. Results compare only if these are equal."""
    advice: str
    """What a run that gets worse should change."""
    has_teacher: bool = False
    """The signs without labels measure how much of the start is left, and a teacher's student is meant to leave it."""
    caveat: str | None = None
    """This belongs beside every validation score, if validation images are also training images."""
    judgements: list[Judgement] = field(default_factory=list)
    start: StartRecord = field(init=False)

    def open(self, folder: RunFolder, step: int) -> None:
        """Read what the run has recorded up to this step, and drop the rest, since those steps will run again."""
        self._path = folder.verdict
        self.start = StartRecord(folder.start, self.preprocessing, step)
        self.judgements = read_judgements(self._path, step)
        write_judgements(self._path, self.judgements)

    @property
    def latest(self) -> Judgement | None:
        if not self.judgements:
            return None
        return self.judgements[-1]

    def __call__(self, step: int, results: dict[str, ImageResults], validations: int) -> dict[str, float]:
        """Judge this step, and return the metrics of that. The whole run has `validations` such steps."""
        if not self.pretrained:
            results = {name: found for name, found in results.items() if name != FEATURES}
        if step == 0:
            self.start.write(results)
            return {}
        judgement = self._judgement(step, results, validations)
        self.judgements = [earlier for earlier in self.judgements if earlier.step < step] + [judgement]
        write_judgements(self._path, self.judgements)
        metrics = {sign.metric: sign.now for sign in judgement.comparisons if sign.p_value is None}
        if judgement.outcome in _OUTCOME_NUMBERS:
            metrics[OUTCOME] = _OUTCOME_NUMBERS[judgement.outcome]
        return metrics

    def _judgement(self, step: int, results: dict[str, ImageResults], validations: int) -> Judgement:
        measured = [name for name in results if name in _TESTS or name == FEATURES]
        pairs = {}
        for name in measured:
            start = self.start.get(name, results[name].conditions)
            if start is not None:
                pairs[name] = paired(start, results[name])
        tests = _tests({name: pair for name, pair in pairs.items() if name in _TESTS and len(pair[0])})
        signs = []
        if FEATURES in pairs:
            signs = compare_features(*pairs[FEATURES])
        if tests:
            outcome = _combined(tests)
            clearly_worse = any(_is_clear_loss(test, _STOPPING_LEVEL / validations / len(tests)) for test in tests)
            summary = wording.with_labels(step, outcome, tests, signs, self.pretrained)
            if outcome == NO_CHANGE and _tests_miss_a_ruin(tests, signs):
                outcome = WORSE
                summary = wording.missed_ruin(step, tests, signs)
        elif signs:
            outcome = signs[0].outcome
            clearly_worse = outcome == WORSE and self._was_worse_before(step)
            summary = wording.without_labels(step, outcome, signs)
        else:
            outcome = UNKNOWN
            clearly_worse = False
            summary = wording.not_judged(
                self.pretrained, lacks_start=len(pairs) < len(measured), has_teacher=self.has_teacher
            )
        # From scratch, a healthy run may score below random features at first.
        return Judgement(step, outcome, clearly_worse and self.pretrained, tests + signs, summary, self.caveat)

    def _was_worse_before(self, step: int) -> bool:
        """Return whether the validation before this one found the same. Signs without labels have no p to go by."""
        earlier = [judgement for judgement in self.judgements if judgement.step < step]
        return bool(earlier) and earlier[-1].outcome == WORSE

    def warn_if_newly_worse(self) -> None:
        if not self.judgements or not self.judgements[-1].clearly_worse:
            return
        if len(self.judgements) == 1 or not self.judgements[-2].clearly_worse:
            log.warning(f"{self.judgements[-1].summary} {self.advice}")


def _tests(pairs: dict[str, tuple[np.ndarray, np.ndarray]]) -> list[Comparison]:
    return [_TESTS[metric](metric, *pair, _LEVEL / len(pairs)) for metric, pair in pairs.items()]


def _combined(tests: list[Comparison]) -> str:
    """Return the outcome of several metrics. A gain in one does not make up for a loss in another."""
    outcomes = {test.outcome for test in tests}
    return next(outcome for outcome in (WORSE, BETTER, NO_CHANGE) if outcome in outcomes)


def _tests_miss_a_ruin(tests: list[Comparison], signs: list[Comparison]) -> bool:
    """Return whether the signs show a ruin and a score fell. A few labelled images can miss even a large loss."""
    return bool(signs) and signs[0].outcome == WORSE and any(test.now < test.start for test in tests)


def _is_clear_loss(test: Comparison, level: float) -> bool:
    return test.p_value is not None and test.p_value < level and test.start - test.now >= _CLEAR_LOSS
