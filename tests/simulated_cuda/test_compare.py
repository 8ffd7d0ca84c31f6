"""`sslrun compare` on a simulated GPU, against the CPU."""

import json
from pathlib import Path

import pytest

from tests.support import simulated_cuda
from tests.support.commands import Command

pytestmark = simulated_cuda.required


@pytest.mark.slow
def test_compare_agrees_with_the_cpu(images):
    models = "compare.models=[{name:convnet,width:4},{name:vit_tiny,depth:1}]"
    common = [
        "compare",
        models,
        *images,
        "data.size=16",
        "data.workers=0",
        "train.precision=fp64",
        "eval.batch_size=16",
    ]
    Command(*common, "out=cpu.json").wait()
    assert "2 x cuda" in Command(*common, "out=gpu.json", before=simulated_cuda.installer(2)).wait()
    cpu, gpu = (json.loads(Path(name).read_text())["rows"] for name in ("cpu.json", "gpu.json"))
    for on_cpu, on_gpu in zip(cpu, gpu, strict=True):
        assert (on_gpu["top1"], on_gpu["standard_error"]) == (on_cpu["top1"], on_cpu["standard_error"])
        assert on_gpu["images_per_second"] > 0
