import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, jaccard_score
from sklearn.preprocessing import StandardScaler

from sslrun.evaluation.patches import iou
from sslrun.evaluation.patches.bank import Bank, class_counts
from sslrun.evaluation.patches.colours import principal_colours
from sslrun.evaluation.patches.linear import linear_head


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_the_scores_and_the_jackknife_equal_scikit_learns():
    """Class 3 occurs nowhere, 4 only in one prediction, 5 only on ignored pixels, and 6 is ignored."""
    generator = np.random.default_rng(0)
    truths = [generator.choice([0, 1, 2, 6], (9, 5 + n)) for n in range(5)]
    predictions = [np.where(generator.random(truth.shape) < 0.5, 0, truth.clip(max=5)) for truth in truths]
    predictions[2][truths[2] == 1] = 4
    counts = iou.PixelCounts(6)
    for image in (3, 0, 4, 1, 2):
        counts.add(image, torch.from_numpy(truths[image]), torch.from_numpy(predictions[image]))
    counts.add_other_ranks()

    def pixels(without=None):
        kept = [n for n in range(5) if n != without]
        return [np.concatenate([masks[n][truths[n] != 6] for n in kept]) for masks in (truths, predictions)]

    whole = 100 * jaccard_score(*pixels(), average="macro")
    assert counts.miou() == pytest.approx(whole, abs=1e-12)
    assert counts.pixel_accuracy() == pytest.approx(100 * accuracy_score(*pixels()), abs=1e-12)
    each = (100 * jaccard_score(*pixels(), average=None)).tolist()
    assert counts.class_iou() == pytest.approx([*each[:3], None, each[3], None])
    others = np.array([100 * jaccard_score(*pixels(without=n), average="macro") for n in range(5)])
    np.testing.assert_allclose(counts.pseudo_values(), 5 * whole - 4 * others)


def test_resizing_a_few_classes_at_a_time_changes_nothing(monkeypatch):
    scores = random(3, 4, 7)
    expected = F.interpolate(scores.permute(2, 0, 1)[None], (20, 31), mode="bilinear")[0].argmax(dim=0)
    monkeypatch.setattr(iou, "_SCORES_AT_ONCE", 2 * 20 * 31)
    assert torch.equal(iou.predicted_mask(scores, expected.shape), expected)


def test_ignored_pixels_have_no_share_and_every_patch_has_pixels():
    mask = torch.tensor([[0, 1, 2, 2], [1, 1, 2, 2]])
    assert class_counts(mask, 1, 2, classes=2).tolist() == [[1, 3], [0, 0]]
    assert class_counts(mask[:1, :2], 2, 4, classes=2).tolist() == [[1, 0], [1, 0], [0, 1], [0, 1]] * 2


def test_the_linear_head_equals_scikit_learns_logistic_regression():
    features = random(300, 6) * torch.arange(1, 7) + 5
    shares = (features @ random(6, 3, seed=1) / 4 + random(300, 3, seed=2)).softmax(dim=1)
    head = linear_head(Bank(features, F.pad(shares, (1, 0)), 1, 300), weight_decay=0.05)
    standardised = StandardScaler().fit_transform(features.double().numpy())
    # A patch counts once for each class, with that class's share as its weight.
    reference = LogisticRegression(C=1 / (0.05 * 300), tol=1e-9, max_iter=1000)
    reference.fit(standardised.repeat(3, axis=0), np.tile([0, 1, 2], 300), sample_weight=shares.flatten().numpy())
    expected = np.pad(reference.predict_proba(standardised), ((0, 0), (1, 0)))
    np.testing.assert_allclose(head(features).softmax(dim=1), expected, atol=1e-3)


@pytest.mark.parametrize("width", [8, 80])
def test_the_colours_are_the_first_three_principal_components(width):
    maps = random(2, width, 4, 6)
    expected = PCA(3, svd_solver="full").fit_transform(maps.permute(0, 2, 3, 1).flatten(0, 2).double().numpy())
    colours = principal_colours(maps).permute(0, 2, 3, 1).flatten(0, 2).numpy()
    for found, component in zip(colours.T, (expected / expected.std(axis=0)).T, strict=True):
        np.testing.assert_allclose(abs(found / 127.5 - 1), abs(component / 2).clip(max=1), atol=0.005)


def test_a_colour_keeps_its_meaning_when_components_swap_and_flip():
    patches = random(48, 3).double()
    components = torch.linalg.qr(patches - patches.mean(dim=0))[0].T.reshape(3, 2, 4, 6).transpose(0, 1)
    start = principal_colours(components * torch.tensor([3.0, 2, 1])[:, None, None])
    later = components * torch.tensor([-1.0, 3, -2])[:, None, None]
    assert not torch.equal(principal_colours(later), start)
    assert torch.equal(principal_colours(later, like=start), start)
    assert torch.equal(principal_colours(later, like=255 - start), 255 - start)


@pytest.mark.parametrize(
    "maps", [torch.full((2, 5, 3, 3), 0.1), torch.full((2, 5, 3, 3), torch.nan), random(1, 2, 1, 1)]
)
def test_features_without_components_are_grey(maps):
    assert principal_colours(maps).unique().tolist() == [128]
