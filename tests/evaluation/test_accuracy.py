import pytest
import torch

from sslrun.evaluation.accuracy import accuracies, places_of


def test_a_class_without_a_score_is_never_right_and_few_classes_have_no_top5():
    labels, scores = torch.tensor([0, 1, 1, 3]), torch.tensor([[1, 1, 0], [1, 1, 0], [0, -torch.inf, 1], [0, 0, 1.0]])
    places = places_of(labels, scores)
    assert places[:2].tolist() == [0, 1] and (places[2:] > 5).all()
    scores = accuracies(places, labels, 3)
    assert scores.pop("image_scores") == [100 * int(place == 0) for place in places]
    assert scores == {"top1": 25, "top5": None, "mean_class_top1": pytest.approx(100 / 3)}
