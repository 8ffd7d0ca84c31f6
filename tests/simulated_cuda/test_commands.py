"""`sslrun evaluate`, `embed` and `check` on simulated GPUs, against the CPU."""

import json
from pathlib import Path

import numpy as np
import pytest

from sslrun.evaluation.protocols.registry import PROTOCOLS
from tests.support import simulated_cuda
from tests.support.commands import TINY, Command
from tests.support.masks import write_scenes

pytestmark = simulated_cuda.required

NETWORK = ["model=convnet", "model.width=4", "data.size=16", "data.workers=0", "train.precision=fp64"]
SHORTER = {
    "linear": "eval.epochs=3",
    "low_shot": "eval.shots=[2] eval.seeds=1",
    "finetune": "train.batch_size=12 train.steps=3",
}
VARIANTS = [
    "eval=linear eval.augment=true eval.epochs=2 eval.probe_batch_size=20",
    "eval=low_shot eval.classifier=svm eval.costs=[1] eval.shots=[2] eval.seeds=1",
    "eval=segmentation eval.head=linear",
]


def scores(path):
    found = []
    json.loads(Path(path).read_text(), parse_float=lambda text: found.append(float(text)))
    return found


def assert_used_the_gpus(reports, count):
    assert [report.operators["convolution"] > 0 for report in reports] == [True] * count


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("protocol", [f"eval={name} {SHORTER.get(name, '')}".strip() for name in PROTOCOLS] + VARIANTS)
def test_every_protocol_agrees_with_the_cpu(images, protocol, gpus):
    if "segmentation" in protocol:
        images = write_scenes("scenes")
    common = ["evaluate", *images, *NETWORK, *protocol.split(), "eval.batch_size=16"]
    Command(*common, "out=cpu.json").wait()
    assert_used_the_gpus(simulated_cuda.run(*common, "out=gpu.json", gpus=gpus), gpus)
    assert scores("cpu.json")
    assert scores("gpu.json") == pytest.approx(scores("cpu.json"), rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("features", ["image", pytest.param("patches", marks=pytest.mark.slow)])
def test_embed_agrees_with_the_cpu(images, features):
    common = ["embed", *images, *NETWORK, f"eval.features={features}", "eval.batch_size=16"]
    Command(*common, "out=cpu.npz").wait()
    assert_used_the_gpus(simulated_cuda.run(*common, "out=gpu.npz", gpus=2), 2)
    np.testing.assert_allclose(np.load("gpu.npz")["features"], np.load("cpu.npz")["features"], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 2])
def test_check_tries_the_gpus(images, gpus):
    command = Command("check", *images, *TINY, "check.seconds=0", before=simulated_cuda.installer(gpus))
    assert f"{gpus} x cuda" in command.wait()
