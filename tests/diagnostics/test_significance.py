import numpy as np
import pytest
from scipy import stats

from sslrun.diagnostics.significance import mcnemar_p, paired_t_p


@pytest.mark.parametrize(
    ("lost", "gained"), [(1, 0), (0, 5), (6, 0), (7, 7), (12, 3), (40, 61), (400, 20), (9_800, 10_200)]
)
def test_mcnemars_test_equals_scipys_binomial_test(lost, gained):
    before = np.array([True] * lost + [False] * gained + [True] * 30 + [False] * 9)
    now = np.array([False] * lost + [True] * gained + [True] * 30 + [False] * 9)
    assert mcnemar_p(before, now) == pytest.approx(stats.binomtest(lost, lost + gained).pvalue, rel=1e-8, abs=0)


@pytest.mark.parametrize("images", [2, 3, 4, 5, 10, 51, 2000])
@pytest.mark.parametrize("shift", [0, 0.1, -1])
def test_the_paired_t_test_equals_scipys(images, shift):
    before, noise = np.random.default_rng(images).normal(size=(2, images))
    now = before + noise + shift
    assert paired_t_p(now - before) == pytest.approx(stats.ttest_rel(now, before).pvalue, abs=1e-12)


def test_no_difference_and_a_lone_image_prove_nothing():
    assert mcnemar_p(np.ones(9, bool), np.ones(9, bool)) == 1
    assert paired_t_p(np.zeros(9)) == paired_t_p(np.ones(1)) == 1
    assert paired_t_p(np.ones(9)) == 0
