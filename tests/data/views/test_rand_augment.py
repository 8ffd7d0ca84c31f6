"""RandAugment and random erasing, against timm."""

import collections
import random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from timm.data import auto_augment
from timm.data.random_erasing import RandomErasing

from sslrun.data.views.erasing import erase_, erased_boxes
from sslrun.data.views.rand_augment import OPERATIONS, draw_steps, rand_augment_
from sslrun.seeding import derive
from tests.support.images import texture
from tests.support.objects import config_of, steps_of


def keys(count):
    return derive(7, np.arange(count))


@pytest.fixture
def timms_policy():
    hparams = {"img_mean": (124, 116, 104), "interpolation": Image.Resampling.BICUBIC}
    return auto_augment.rand_augment_transform("rand-m9-mstd0.5-inc1", hparams)


def as_in_timm(policy, monkeypatch, pixels, steps):
    """Apply timm's operations, with its draws replaced by ours."""
    operations = {op.name.removesuffix("Increasing").removesuffix("Rel").lower(): op for op in policy.ops}
    assert sorted(operations) == sorted(name.replace("_", "") for name in OPERATIONS)
    image = Image.fromarray(pixels)
    for name, strength, sign in steps:
        operation = operations[name.replace("_", "")]
        operation.prob, operation.magnitude_std, operation.magnitude = 1, 0, 10 * strength
        monkeypatch.setattr(random, "random", lambda sign=sign: float(sign < 0))
        image = operation(image)
    return np.asarray(image)


@pytest.mark.parametrize("magnitude", [0, 4, 9, 10])
def test_rand_augment_gives_timms_pixels(timms_policy, monkeypatch, magnitude):
    before = np.stack([texture(16, 16, seed) // 4 * 3 for seed in range(200)])
    after = before.copy()
    rand_augment_(after, keys(200), magnitude)
    all_steps = draw_steps(keys(200), magnitude)
    assert {step.name for steps in all_steps for step in steps} == set(OPERATIONS)
    for pixels, ours, steps in zip(before, after, all_steps, strict=True):
        assert np.array_equal(ours, as_in_timm(timms_policy, monkeypatch, pixels, steps)), steps


def test_rand_augment_draws_as_timm_does(timms_policy):
    all_steps = draw_steps(keys(6000), 9)
    names, strengths, signs = zip(*(step for steps in all_steps for step in steps), strict=True)
    operation = timms_policy.ops[0]
    expected = 6000 * stats.binom(timms_policy.num_layers, operation.prob).pmf([0, 1, 2])
    assert stats.chisquare(np.bincount([len(steps) for steps in all_steps]), expected).pvalue > 0.001
    assert stats.chisquare(list(collections.Counter(zip(names, signs, strict=True)).values())).pvalue > 0.001
    magnitudes = np.random.default_rng(0).normal(operation.magnitude, operation.magnitude_std, 6000).clip(0, 10)
    assert stats.ks_2samp(10 * np.array(strengths), magnitudes).pvalue > 0.001


def test_bands_are_moved_together_and_keep_their_values_otherwise():
    before = np.stack([texture(16, 16, seed)[..., :1] * np.float32([1, 300]) for seed in range(40)])
    after = before.copy()
    rand_augment_(after, keys(40), 9)
    geometric = ("rotate", "shear", "translate")
    moved = [any(step.name.startswith(geometric) for step in steps) for steps in draw_steps(keys(40), 9)]
    assert (after != before).any(axis=(1, 2, 3)).tolist() == moved and any(moved)
    np.testing.assert_allclose(after[..., 1], 300 * after[..., 0], atol=0.1)


def test_erasing_draws_timms_boxes():
    random.seed(0)
    erased = RandomErasing(0.25, mode="const", device="cpu")(torch.ones(6000, 1, 24, 24))[:, 0].numpy() == 0
    rows, columns = erased.any(axis=2), erased.any(axis=1)
    theirs = np.stack([rows.argmax(axis=1), columns.argmax(axis=1), rows.sum(axis=1), columns.sum(axis=1)], axis=1)
    ours = erased_boxes(keys(6000), 24, 0.25)
    ours, theirs = (boxes[boxes[:, 2] > 0] for boxes in (ours, theirs))
    assert stats.binomtest(len(ours), 6000, 0.25).pvalue > 0.001
    for our_values, their_values in zip(ours.T, theirs.T, strict=True):
        assert stats.ks_2samp(our_values, their_values).pvalue > 0.001


def test_erasing_fills_just_the_box_with_normal_noise_whatever_the_batch():
    views = torch.full((30, 3, 24, 24), 100.0).contiguous(memory_format=torch.channels_last)
    part = views[10:13].clone()
    erase_(views, keys(30), 0.7)
    erase_(part, keys(30)[10:13], 0.7)
    inside = torch.zeros_like(views, dtype=torch.bool)
    for row, (top, left, height, width) in enumerate(erased_boxes(keys(30), 24, 0.7)):
        inside[row, :, top : top + height, left : left + width] = True
    assert torch.equal(views != 100, inside) and torch.equal(part, views[10:13]) and inside[10:13].any()
    assert stats.kstest(views[inside], "norm").pvalue > 0.001


@pytest.mark.parametrize("key", ["views.rand_augment=9", "views.erase_p=0.5"])
def test_the_keys_reach_each_view_by_its_own_draw(images, key):
    common = [*images, "data.size=16", "train.batch_size=24"]
    ((plain, _),), ((changed, _),) = steps_of(config_of(*common), 1), steps_of(config_of(*common, key), 1)
    first, second = ((a != b).flatten(1).any(dim=1) for a, b in zip(plain.views, changed.views, strict=True))
    assert 0 < first.sum() < 24 and 0 < second.sum() < 24 and not torch.equal(first, second)
