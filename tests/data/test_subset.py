import numpy as np

from sslrun.data.config import DataConfig
from sslrun.data.splits import open_splits
from sslrun.data.subset import stratified

LABELS = np.random.default_rng(0).permutation(np.repeat([-1, 0, 1, 2], [50, 200, 30, 2]))


def test_each_class_keeps_its_share_and_at_least_one_image():
    chosen = stratified(LABELS, 0.1, seed=0)
    assert np.bincount(LABELS[chosen] + 1).tolist() == [5, 20, 3, 1]
    assert set(chosen) < set(stratified(LABELS, 0.5, seed=0))
    assert set(chosen) != set(stratified(LABELS, 0.1, seed=1))
    assert stratified(LABELS, 1, seed=0).tolist() == list(range(len(LABELS)))


def test_a_fraction_keeps_names_labels_and_pixels_together_and_leaves_validation_whole():
    whole, part = open_splits(DataConfig()), open_splits(DataConfig(fraction=0.01))
    assert abs(len(part.train) - 100) <= 5 and len(part.val) == len(whole.val)
    for index in range(len(part.train)):
        original = int(part.train.name(index).rpartition("/")[2])
        assert part.train.labels[index] == whole.train.labels[original]
        assert np.array_equal(part.train.open(index).pixels(), whole.train.open(original).pixels())
