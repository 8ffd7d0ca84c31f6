"""The judge's decisions, on results that are made up so that the right answer is known."""

import numpy as np
import pytest
import torch
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import NearestNeighbors

from sslrun.diagnostics import judge as judge_module
from sslrun.diagnostics.findings import ImageResults
from sslrun.diagnostics.judge import FEATURES, Judge
from sslrun.diagnostics.leave_one_out import labelled_sample, leave_one_out_predictions, nearest_others
from sslrun.diagnostics.likeness import directions_kept, neighbours_kept
from sslrun.run_folder import RunFolder
from tests.diagnostics.test_validation import scikit_learn

KNN = "val/knn_top1"


def results(values, name=KNN, conditions="same"):
    return {name: ImageResults(np.arange(len(values)), np.asarray(values), conditions)}


def started(start, pretrained=True):
    judge = Judge(pretrained, "", "")
    judge.open(RunFolder("."), 0)
    judge(0, start, 5)
    return judge


def judged(start, now, validations=5, pretrained=True):
    judge = started(start, pretrained)
    judge(1, now, validations)
    return judge.latest


def hits(lost, gained, images=1000):
    """Return the results of step 0 and of a later step."""
    both = [True] * (images - lost - gained)
    return results([True] * lost + [False] * gained + both), results([False] * lost + [True] * gained + both)


@pytest.mark.parametrize(
    ("lost", "gained", "images", "outcome", "clearly_worse"),
    [
        (5, 0, 1000, "no_change", False),
        (6, 0, 1000, "worse", False),
        (0, 6, 1000, "better", False),
        (110, 90, 1000, "no_change", False),
        (20, 0, 1000, "worse", True),
        (20, 0, 10_000, "worse", False),
    ],
)
def test_the_outcome_follows_the_images_that_changed(lost, gained, images, outcome, clearly_worse):
    judgement = judged(*hits(lost, gained, images))
    assert (judgement.outcome, judgement.clearly_worse) == (outcome, clearly_worse)


def test_a_run_from_scratch_can_be_worse_but_is_never_stopped():
    judgement = judged(*hits(200, 0), pretrained=False)
    assert judgement.summary.startswith("Worse than the untrained network") and not judgement.clearly_worse


@pytest.mark.slow
def test_looking_again_and_again_stops_few_runs_that_have_not_changed(monkeypatch):
    monkeypatch.setattr(judge_module, "write_judgements", lambda *_: None)
    random = np.random.default_rng(0)
    called_worse = stopped = 0
    for _ in range(200):
        judge = started(results(random.random(200) < 0.8))
        for step in range(1, 26):
            judge(step, results(random.random(200) < 0.8), 25)
        called_worse += any(judgement.outcome == "worse" for judgement in judge.judgements)
        stopped += any(judgement.clearly_worse for judgement in judge.judgements)
    assert called_worse > 20 and stopped <= 2


def test_only_images_that_were_read_both_times_are_paired():
    start = {KNN: ImageResults(np.array([0, 1, 3, 4]), np.array([False, True, True, False]), "")}
    now = {KNN: ImageResults(np.array([1, 2, 3]), np.array([True, False, True]), "")}
    (comparison,) = judged(start, now).comparisons
    assert (comparison.images, comparison.start, comparison.now) == (2, 100, 100)


def test_results_under_other_conditions_are_not_compared():
    judgement = judged(results([True] * 50), results([False] * 50, conditions="other"))
    assert judgement.outcome == "unknown" and "no record of step 0" in judgement.summary


def clusters(seed):
    random = np.random.default_rng(seed)
    return np.random.default_rng(0).normal(size=(20, 32)).repeat(10, axis=0) + 0.3 * random.normal(size=(200, 32))


def test_without_labels_other_neighbours_within_a_cluster_are_no_ruin_and_lost_clusters_are():
    start = results(clusters(1), FEATURES)
    assert judged(start, results(clusters(2), FEATURES)).outcome == "unknown"
    judge = started(start)
    for step, ruined in enumerate([np.random.default_rng(3).permutation(clusters(1)), np.full((200, 32), np.nan)], 1):
        judge(step, results(ruined, FEATURES), 5)
        assert (judge.latest.outcome, judge.latest.clearly_worse) == ("worse", step == 2)
    assert judged(start, results(ruined, FEATURES), pretrained=False).comparisons == []


def test_copies_of_one_image_count_once():
    def with_copies(seed):
        rounding = 1e-9 * np.random.default_rng(seed).normal(size=(800, 32))
        return results(np.concatenate([clusters(1), 1 + rounding]), FEATURES)

    _, neighbours = judged(with_copies(1), with_copies(2)).comparisons
    assert (neighbours.images, neighbours.now) == (201, 1)


def test_labels_overrule_the_signs_but_a_few_do_not_hide_them():
    start = results(clusters(1), FEATURES)
    now = results(np.ones((200, 32)), FEATURES)
    wrong, right = hits(0, 50)
    assert judged(start | wrong, now | right).outcome == "better"
    few = judged(start | results([True] * 4), now | results([False] * 4))
    assert few.outcome == "worse" and few.summary.startswith("Probably worse") and not few.clearly_worse
    same = judged(start | results([True] * 4), now | results([True] * 4))
    assert same.outcome == "no_change" and "as in runs that were ruined" in same.summary


def test_the_signs_equal_those_from_scikit_learn_and_numpy():
    start = clusters(1)
    now = clusters(2)[:, :3]
    before = NearestNeighbors(n_neighbors=4, metric="cosine").fit(start).kneighbors()[1]
    after = NearestNeighbors(n_neighbors=20, metric="cosine").fit(now).kneighbors()[1]
    expected = np.mean([np.isin(old, new).mean() for old, new in zip(before, after, strict=True)])
    assert neighbours_kept(torch.tensor(start), torch.tensor(now)) == pytest.approx(expected) and expected < 0.9

    def directions(features):
        shares = np.linalg.eigvalsh(np.cov(features.T)) / features.var(axis=0, ddof=1).sum()
        return np.exp(-(shares * np.log(shares)).sum())

    expected = directions(now) / directions(start)
    assert directions_kept(torch.tensor(start), torch.tensor(now)) == pytest.approx(expected)


def test_leave_one_out_equals_scikit_learns():
    torch.manual_seed(0)
    features = torch.randn(60, 8).double()
    labels = 10 * torch.randint(4, (60,))
    expected = cross_val_predict(scikit_learn(features, labels, 7), features.numpy(), labels.numpy(), cv=LeaveOneOut())
    assert leave_one_out_predictions(features, labels, 7, 0.07).tolist() == expected.tolist()


@pytest.mark.parametrize("k", [2, 20])
def test_an_image_is_never_its_own_neighbour_even_among_duplicates(k):
    _, rows = nearest_others(torch.ones(10, 3), k)
    assert rows.shape == (10, min(k, 9)) and not (rows == torch.arange(10)[:, None]).any()


def test_the_sample_is_bounded_and_its_images_have_others_of_their_class():
    labels = np.concatenate([np.arange(100_000) // 10, np.full(500, -1), np.arange(20_000, 30_000)])
    chosen = labelled_sample(labels, 400, seed=0)
    assert len(chosen) == 400 and chosen.max() < 100_000 and len(np.unique(labels[chosen])) == 50
    assert len(labelled_sample(np.array([0, 0, 0, -1, 1]), 400, 0)) == len(labelled_sample(labels, 0, 0)) == 0
