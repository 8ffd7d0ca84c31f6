"""The scores and the classifiers for several labels an image, against scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, precision_recall_curve
from sklearn.neighbors import KNeighborsRegressor
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import LinearSVC

from sslrun.evaluation.accuracy import Labelled
from sslrun.evaluation.average_precision import mean_precisions
from sslrun.evaluation.few_shot_multi_label import ClassDraws, multi_label_scores
from sslrun.evaluation.headline import IMAGE_SCORES
from sslrun.evaluation.linear_probe import linear_scores
from sslrun.evaluation.neighbours import multi_label_knn_scores
from sslrun.evaluation.protocols.linear import LinearConfig


def scenes(count, seed, ignored=0.1):
    """Four classes, from common to rare, each of which shifts one feature."""
    random = np.random.default_rng(seed)
    present = random.random((count, 4)) < [0.5, 0.3, 0.2, 0.1]
    features = random.normal(size=(count, 6)) + 1.5 * present @ np.eye(4, 6) + 0.5
    targets = np.where(random.random(present.shape) < ignored, -1, present).astype(np.int8)
    return Labelled(torch.from_numpy(features), torch.from_numpy(targets))


def interpolated_precision(truth, scores):
    precision, recall, _ = precision_recall_curve(truth, scores)
    return (np.maximum.accumulate(precision)[:-1] * -np.diff(recall)).sum()


def by_class(measure, scores, targets):
    """In percent, without the ignored entries."""
    columns = zip(np.asarray(scores).T, np.asarray(targets).T, strict=True)
    return np.array([100 * measure(truth[truth >= 0], values[truth >= 0]) for values, truth in columns])


def one_fit_a_class(classifier, features, targets, queries):
    fits = (classifier.fit(features[truth >= 0], truth[truth >= 0]) for truth in np.asarray(targets).T)
    return np.stack([fit.decision_function(queries) for fit in fits], axis=1)


@pytest.mark.parametrize("decimals", [0, 1, 9])
def test_average_precision_equals_scikit_learns_with_ties_and_ignored_entries(decimals):
    features, targets = scenes(300, seed=decimals)
    scores = features[:, :4].round(decimals=decimals)
    ours = mean_precisions(scores, targets)
    interpolated = by_class(interpolated_precision, scores, targets)
    assert ours["class_ap"] == pytest.approx(interpolated) and ours["map"] == pytest.approx(interpolated.mean())
    assert ours["map_uninterpolated"] == pytest.approx(by_class(average_precision_score, scores, targets).mean())
    for group in (0, 13):
        kept = np.arange(300) % 20 != group
        without = by_class(interpolated_precision, scores[kept], targets[kept]).mean()
        assert ours[IMAGE_SCORES][group] == pytest.approx(20 * ours["map"] - 19 * without)


def test_collapsed_features_score_the_share_of_the_class_and_an_absent_class_is_left_out():
    targets = torch.tensor([[1, 0, 1], [1, 0, 0], [0, -1, -1], [0, 0, 0], [0, 0, 0]], dtype=torch.int8)
    scores = mean_precisions(torch.zeros(5, 3), targets)
    assert scores["class_ap"] == [40, None, 25] and scores["map"] == scores["map_uninterpolated"] == 32.5


def test_the_jackknife_finds_the_spread_between_validation_sets():
    results = [mean_precisions(images.features[:, :4], images.labels) for images in (scenes(400, n) for n in range(60))]
    errors = [np.std(result[IMAGE_SCORES], ddof=1) / 20**0.5 for result in results]
    assert np.mean(errors) == pytest.approx(np.std([result["map"] for result in results]), rel=0.25)


def test_knn_equals_scikit_learns():
    train, test = scenes(200, 0, ignored=0), scenes(100, 1)
    peer = KNeighborsRegressor(60, metric="cosine", weights=lambda distance: np.exp(-distance / 0.2))
    shares = peer.fit(train.features, train.labels).predict(test.features)
    expected = by_class(average_precision_score, shares, test.labels).mean()
    assert multi_label_knn_scores(train, test, 60, 0.2)["map_uninterpolated"] == pytest.approx(expected)


def test_the_linear_probe_equals_a_logistic_regression_for_each_class():
    train, test = scenes(300, 0, ignored=0.3), scenes(300, 1)
    scaler = StandardScaler().fit(train.features)
    known, asked = scaler.transform(train.features), scaler.transform(test.features)
    logits = one_fit_a_class(LogisticRegression(tol=1e-9), known, train.labels, asked)
    scores = linear_scores(train, test, LinearConfig(lrs=[1.0]))
    assert scores["class_ap"] == pytest.approx(by_class(interpolated_precision, logits, test.labels), abs=0.05)
    assert "top1" not in scores


def test_the_validation_images_choose_neither_rate_nor_cost():
    train, test = scenes(200, 0), scenes(100, 1)
    wrong = Labelled(-test.features, test.labels)
    good, bad = (linear_scores(train, images, LinearConfig(epochs=30)) for images in (test, wrong))
    assert (good["lr"], good["rates"]) == (bad["lr"], bad["rates"]) and good["map"] > bad["map"] + 20
    draws = ClassDraws.of(train.labels.numpy(), 1, seed=0, chooses_cost=True)
    good, bad = (multi_label_scores(train, draws, images, [8], "svm", [1e-3, 1.0]) for images in (test, wrong))
    for scores in (good, bad):
        (row,) = scores["by_shots"]
        assert [entry["held_out_map"] for entry in row["by_cost"]] == [
            entry["held_out_map"] for entry in good["by_shots"][0]["by_cost"]
        ]
        assert row["held_out_map"] == max(entry["held_out_map"] for entry in row["by_cost"])
        assert scores["map"] == row["map"]


def test_each_class_draws_vissls_numbers_of_images_and_needs_no_others():
    targets = scenes(400, 0).labels.numpy()
    draws = ClassDraws.of(targets, 3, seed=0, chooses_cost=True)
    needed = draws.needed(5)
    assert 30 < draws.held_out.sum() < 50 and needed.sum() < 250
    for spare in (False, True):
        all_drawn = list(draws.drawn(4, spare))
        assert len({drawn.tobytes() for drawn in all_drawn}) == 3
        for drawn, of_needed in zip(all_drawn, draws.take(needed).drawn(4, spare), strict=True):
            assert (drawn == 1).sum(axis=0).tolist() == [4] * 4 and (drawn == 0).sum(axis=0).tolist() == [12] * 4
            assert (drawn == targets)[drawn >= 0].all() and np.array_equal(drawn[needed], of_needed)
            assert not spare or (drawn[draws.held_out] == -1).all()


@pytest.mark.parametrize("kind", ["svm", "logistic"])
def test_low_shot_equals_scikit_learns_classifier_for_each_class(kind):
    train, test = scenes(200, 0), scenes(200, 1)
    draws = ClassDraws.of(train.labels.numpy(), 1, seed=0, chooses_cost=False)
    (drawn,) = draws.drawn(6)
    peer, origin = LinearSVC(C=2, class_weight={1: 2, 0: 1}, tol=1e-9, dual=False), 0
    if kind == "logistic":
        peer, origin = LogisticRegression(C=2, tol=1e-9), train.features[(drawn >= 0).any(axis=1)].mean(dim=0)
    margins = one_fit_a_class(peer, normalize(train.features - origin), drawn, normalize(test.features - origin))
    scores = multi_label_scores(train, draws, test, [6], kind, [2.0])
    assert scores["class_ap"] == pytest.approx(by_class(interpolated_precision, margins, test.labels), abs=0.05)
