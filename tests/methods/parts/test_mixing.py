"""Mixup and CutMix against timm, and one process against several ranks."""

import numpy as np
import pytest
import torch
from scipy import stats
from timm.data import mixup as timm_mixup
from timm.loss import SoftTargetCrossEntropy

from sslrun.data.views.noise import keyed_beta
from sslrun.methods.parts.mixing import draw_mixes, partners
from sslrun.runtime import comm
from sslrun.seeding import derive
from tests.support.objects import config_of, started_learner
from tests.support.ranks import on_ranks

KEYS = derive(3, np.arange(5000))


@pytest.mark.parametrize("alpha", [0.2, 0.8, 1, 5])
def test_the_weights_follow_the_beta_distribution(alpha):
    assert stats.kstest(keyed_beta(KEYS, "test", alpha), stats.beta(alpha, alpha).cdf).pvalue > 0.001


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.8, 1.0), (0.2, 0), (0, 1.0)])
def test_the_draws_follow_timms(mixup, cutmix):
    np.random.seed(0)
    shares, cuts = timm_mixup.Mixup(mixup, cutmix, mode="elem")._params_per_elem(len(KEYS))
    corners = np.array([timm_mixup.rand_bbox((20, 20), share) for share in shares]) * cuts[:, None]
    their_sides = corners[:, [1, 3]] - corners[:, [0, 2]]
    weights, boxes = draw_mixes(KEYS, 20, mixup, cutmix)
    theirs = [np.where(cuts, 1, shares), their_sides.prod(axis=1), corners[:, 0] * (their_sides[:, 0] > 0)]
    ours = [weights.astype(np.float32), boxes[:, 2] * boxes[:, 3], boxes[:, 0] * (boxes[:, 2] > 0)]
    for our_values, their_values in zip(ours, theirs, strict=True):
        assert stats.ks_2samp(our_values, their_values, method="asymp").pvalue > 0.001


def test_with_the_same_draws_the_images_and_the_loss_are_timms(images, monkeypatch):
    keys = ["loss=supervised", "loss.mixup_alpha=0.8", "loss.cutmix_alpha=1", "loss.label_smoothing=0.1"]
    config = config_of(*images, *keys, "model.width=4", "data.size=16", "train.batch_size=12", "train.precision=fp64")
    learner, ((batch, progress),) = started_learner(config, 1)
    weights, boxes = draw_mixes(batch.keys, 16, 0.8, 1)
    cuts = weights == 1
    assert 0 < cuts.sum() < 12
    corners = iter((top, top + height, left, left + width) for top, left, height, width in boxes[cuts])
    peer = timm_mixup.Mixup(0.8, 1, mode="elem", label_smoothing=0.1, num_classes=3)
    monkeypatch.setattr(peer, "_params_per_elem", lambda _: (np.where(cuts, 0.5, weights), cuts))
    monkeypatch.setattr(timm_mixup, "rand_bbox", lambda *_, **__: next(corners))
    mixed, targets = peer(batch.views[0].clone(), batch.labels)

    method = learner.method
    torch.testing.assert_close(method.before_step(batch).views[0], mixed, rtol=0, atol=1e-12)
    expected = SoftTargetCrossEntropy()(method.head(method.backbone(mixed)), targets).item()
    assert learner.step(batch, progress).loss.item() == pytest.approx(expected, rel=1e-6)


def test_partners_are_the_reversed_global_batch_on_three_ranks():
    batch = torch.arange(24).view(12, 2)
    shares = on_ranks(3, lambda: partners(comm.own_rows(batch)))
    assert torch.equal(torch.stack(shares, dim=1).flatten(0, 1), batch.flip(0))
