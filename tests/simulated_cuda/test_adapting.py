"""Adaptation on simulated GPUs: no device mix-up, no wait in a quiet step, and the CPU's result."""

import pytest

from tests.simulated_cuda.test_training import SCHEDULE, SHORT_VALIDATION, assert_same_run, train_without_waits
from tests.support import simulated_cuda
from tests.support.commands import SMALL, difference, train
from tests.support.methods import full
from tests.support.starts import start

pytestmark = simulated_cuda.required

KEYS = [*SMALL, *SCHEDULE, *SHORT_VALIDATION, "data.workers=0", "adapt.head_warmup_fraction=0.5", "optim.eps=1e-4"]
KEYS += ["views.vertical_flip_p=0.5", "views.quarter_turn_p=0.5"]


@pytest.mark.parametrize(
    ("network", "mode", "engine"),
    [
        pytest.param("vit", "lora", "fsdp", marks=pytest.mark.slow),
        full("vit", "last_blocks", "sharded_ddp"),
        full("convnet", "full", "ddp"),
    ],
)
def test_two_gpus_equal_the_cpu(images, network, mode, engine):
    common = [*images, *start(network, "dino"), *KEYS, f"adapt={mode}", "train.precision=fp64"]
    train(*common, "run.dir=cpu")
    train_without_waits(*common, f"distributed={engine}", "run.dir=gpu", gpus=2)
    assert_same_run("gpu", "cpu")


@pytest.mark.parametrize("precision", [pytest.param("bf16", marks=pytest.mark.slow), full("fp16")])
def test_half_precision(images, precision):
    train_without_waits(*images, *start("vit"), *KEYS, f"train.precision={precision}", "run.dir=gpu")


@pytest.mark.full
def test_a_teacher_follows_offloaded_adapters(images):
    common = [*images, *start("vit", "byol"), *KEYS, "adapt=lora", "train.precision=fp64"]
    train(*common, "run.dir=cpu")
    simulated_cuda.run("train", *common, "distributed=fsdp", "distributed.cpu_offload=true", "run.dir=gpu", gpus=2)
    assert difference("gpu", "cpu") < 1e-9
