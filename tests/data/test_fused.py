"""The GPU's augmentation kernels, without a GPU. tests/test_gpu.py runs them on one."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from sslrun.data.augment import Augmenter, blur_radius
from sslrun.data.config import DataConfig, ViewsConfig
from sslrun.data.draws import draw
from sslrun.seeding import derive
from tests.support.commands import with_sslrun
from tests.support.images import texture

pytest.importorskip("triton")

VIEWS = ViewsConfig(jitter_p=0.9, contrast=0.8, hue=0.5, blur_p=[0.3], blur_sigma=[0.1, 1], solarize_p=[0.3])
INTERPRET = """
import torch
from sslrun.data.fused import augment
torch.save([augment(*case) for case in torch.load("cases.pt", weights_only=True)], "views.pt")
"""


def test_the_interpreted_kernels_equal_torchs_operations():
    augmenter, cases, expected = Augmenter(DataConfig(), VIEWS, torch.device("cpu"), torch.float64), [], []
    for count, side in ((24, 6), (4, 33)):
        crops = torch.from_numpy(np.stack([texture(side, side, seed) for seed in range(count)]))
        crops[:, 0, :4] = torch.tensor([[0, 0, 0], [9, 9, 9], [255, 0, 0], [90, 5, 90]])
        draws = draw(VIEWS, 0, derive(np.arange(count)))
        assert 0 < np.count_nonzero(draws.sigma) < count
        table = torch.from_numpy(draws.table())
        cases.append((crops, table, augmenter._scale, augmenter._shift, blur_radius(VIEWS, side)))
        expected.append(augmenter.apply(crops, draws).permute(0, 2, 3, 1))
    torch.save(cases, "cases.pt")
    # Triton chooses its interpreter when it is imported.
    subprocess.run([sys.executable, "-c", INTERPRET], check=True, env=with_sslrun() | {"TRITON_INTERPRET": "1"})
    torch.testing.assert_close(torch.load("views.pt", weights_only=True), expected, atol=1e-12, rtol=0)


def test_where_triton_cannot_run_torch_does_the_work(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "sslrun.data.fused", None)
    augmenter, keys = Augmenter(DataConfig(), VIEWS, torch.device("cpu"), torch.float32), derive(np.arange(1))
    crops, table = torch.from_numpy(texture(8, 8))[None], torch.from_numpy(draw(VIEWS, 0, keys).table())
    assert torch.equal(augmenter(crops, 0, keys, table), augmenter(crops, 0, keys))
    assert "Triton does not work on" in caplog.text
