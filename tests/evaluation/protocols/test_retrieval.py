import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import normalize

from sslrun.evaluation import ranking
from sslrun.evaluation.accuracy import Labelled
from tests.support.features import blobs


@pytest.mark.parametrize("among_themselves", [False, True])
def test_retrieval_equals_a_full_ranking(monkeypatch, among_themselves):
    monkeypatch.setitem(ranking._SCORES_AT_ONCE, "cpu", 700)
    gallery, queries = blobs(61, 4, seed=0), blobs(35, 5, seed=1)
    gallery.labels[0] = 5
    asking = gallery if among_themselves else queries
    averages, first_hits = [], []
    for row, similarities in enumerate(normalize(asking.features) @ normalize(gallery.features).T):
        others = (np.arange(61) != row) | (not among_themselves)
        relevant = (gallery.labels == asking.labels[row]).numpy()[others]
        if relevant.any():
            averages.append(average_precision_score(relevant, similarities[others]))
            first_hits.append(relevant[np.argsort(-similarities[others])].argmax())
    recalls = {f"recall_at_{k}": 100 * np.mean(np.array(first_hits) < k) for k in (1, 3, 1000)}
    expected = {"top1": recalls["recall_at_1"], **recalls, "map": 100 * np.mean(averages), "queries": len(averages)}
    scores = ranking.retrieval_scores(gallery, None if among_themselves else queries, [1, 3, 1000])
    assert sorted(scores.pop("image_scores")) == pytest.approx(sorted(100 * np.array(averages)))
    assert scores == pytest.approx(expected) and scores["queries"] == (60 if among_themselves else 28)


def test_collapsed_features_retrieve_no_better_than_chance():
    scores = ranking.retrieval_scores(Labelled(torch.ones(40, 4), torch.arange(40) // 10), None, [1])
    assert scores["top1"] == 0 and scores["map"] == pytest.approx(100 * 9 / 39)
