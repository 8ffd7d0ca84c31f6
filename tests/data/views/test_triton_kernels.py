"""The GPU's augmentation kernels, without a GPU. tests/test_gpu.py runs them on one."""

import itertools
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from sslrun.data.config import DataConfig
from sslrun.data.views.augment import Augmenter, _triton_kernels, blur_radius
from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.parameters import draw
from sslrun.seeding import derive
from tests.support.commands import ROOT, with_sslrun
from tests.support.images import texture

triton = pytest.importorskip("triton")

VIEWS = ViewsConfig(jitter_p=0.9, contrast=0.8, hue=0.5, blur_p=[0.3], blur_sigma=[0.1, 1], solarize_p=[0.3])
INTERPRET = """
import torch
from sslrun.data.views.triton_kernels import augment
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
    monkeypatch.setitem(sys.modules, "sslrun.data.views.triton_kernels", None)
    augmenter, keys = Augmenter(DataConfig(), VIEWS, torch.device("cpu"), torch.float32), derive(np.arange(1))
    crops, table = torch.from_numpy(texture(8, 8))[None], torch.from_numpy(draw(VIEWS, 0, keys).table())
    assert torch.equal(augmenter(crops, 0, keys, table), augmenter(crops, 0, keys))
    assert "Triton does not work on" in caplog.text


class RecordingKernel:
    """Takes a kernel's place, and notes how Triton would specialise it for each launch."""

    def __init__(self, kernel, backend, sources):
        self._kernel = kernel
        self._backend = backend
        self._sources = sources

    def __getitem__(self, grid):
        return self._launch

    def _launch(self, *args, **kwargs):
        kernel = self._kernel
        bind = triton.runtime.jit.create_function_from_signature(kernel.signature, kernel.params, self._backend)
        arguments, specialization, options = bind(*args, **kwargs)
        _, *declaration = kernel._pack_args(self._backend, kwargs, arguments, specialization, options)
        self._sources[kernel.__name__, str(specialization)] = (kernel, *declaration)


def launched_kernels(backend, dtype, monkeypatch):
    """Return the arguments of an `ASTSource` for all that a loader launches, with blur and without."""
    from sslrun.data.views import triton_kernels

    sources = {}
    with monkeypatch.context() as patch:
        for name, value in vars(triton_kernels).items():
            if isinstance(value, triton.JITFunction):
                patch.setattr(triton_kernels, name, RecordingKernel(value, backend, sources))
        cpu = torch.device("cpu")
        _triton_kernels.cache_clear()
        # Triton specialises on integers that are 1 or multiples of 16.
        for views, side in itertools.product([VIEWS, ViewsConfig(blur_p=[0.0])], [2, 33, 224]):
            keys = derive(np.arange(2))
            table = torch.from_numpy(draw(views, 0, keys).table()).to(dtype)
            Augmenter(DataConfig(), views, cpu, dtype)(torch.zeros(2, side, side, 3, dtype=torch.uint8), 0, keys, table)
        _triton_kernels.cache_clear()
    return list(sources.values())


def kernels_in_the_source():
    """Return the name of each Triton function in sslrun that is given a grid anywhere."""
    text = "".join(path.read_text() for path in (ROOT / "sslrun").rglob("*.py"))
    functions = re.findall(r"@triton\.jit.*\ndef (\w+)", text)
    return {name for name in functions if re.search(rf"\b{name}\[", text)}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("capability", [80, 90, 100])
def test_every_launched_kernel_compiles(capability, dtype, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    sources = launched_kernels(triton.compiler.make_backend(target), dtype, monkeypatch)
    assert {kernel.__name__ for kernel, *_ in sources} == kernels_in_the_source()
    for source in sources:
        compiled = triton.compile(triton.compiler.ASTSource(*source), target=target)
        assert f".target sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]
