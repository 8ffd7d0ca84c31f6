import numpy as np
import pytest
import torch
from scipy.stats import entropy
from sklearn.decomposition import PCA

from sslrun.evaluation.health import health, spectrum


@pytest.mark.parametrize("shape", [(9000, 24), (20, 50)])
def test_the_figures_equal_scipys_and_scikit_learns(shape):
    random = np.random.default_rng(0)
    features = (random.normal(size=shape) * np.geomspace(1, 0.01, shape[1]) + 0.2).astype(np.float32)
    exact = features.astype(float)
    units = exact / np.linalg.norm(exact, axis=1, keepdims=True)
    assert health(torch.from_numpy(features)) == pytest.approx(
        {
            "rankme": np.exp(entropy(np.linalg.svd(exact, compute_uv=False))),
            "spread": np.sqrt(units.var(axis=0).sum()),
            "directions": PCA(0.9, svd_solver="full").fit(exact).n_components_,
        }
    )
    expected = PCA(svd_solver="full").fit(exact).explained_variance_ratio_
    assert spectrum(torch.from_numpy(features)).numpy() == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("row", [torch.zeros(8), torch.linspace(-1, 3, 8)])
@pytest.mark.parametrize("images", [1, 5, 100])
def test_constant_features_have_rank_one_and_no_spread(row, images):
    assert health(row.expand(images, 8)) == pytest.approx({"rankme": 1, "spread": 0, "directions": 0}, abs=1e-7)


def test_orthogonal_features_have_full_rank():
    features = torch.cat([torch.eye(16), -torch.eye(16)])
    assert health(features) == pytest.approx({"rankme": 16, "spread": 1, "directions": 15})
