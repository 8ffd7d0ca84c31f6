"""The CUDA and NCCL paths, each in a new interpreter."""

import functools
import os
import subprocess
import sys

import pytest

from tests.support.commands import ROOT, TINY, difference, metrics, train

ENGINES = ["ddp", "sharded_ddp", "fsdp"]
pytestmark = pytest.mark.gpu


def python(*arguments):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": os.environ["SSLRUN_TEST_GPUS"], "PYTHONPATH": str(ROOT)}
    if env["CUDA_VISIBLE_DEVICES"] == "all":
        del env["CUDA_VISIBLE_DEVICES"]
    result = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@functools.cache
def gpu_count():
    return int(python("-c", "import torch; print(torch.cuda.device_count())"))


@pytest.fixture
def on_gpus(images):
    if not gpu_count():
        pytest.skip("needs a GPU")
    ranks = f"distributed.nproc={min(2, gpu_count())}"
    return functools.partial(python, "-m", "sslrun", "train", *images, *TINY, "train.steps=6", ranks)


@pytest.mark.parametrize("engine", [*ENGINES, "fsdp distributed.cpu_offload=true"])
def test_gpus_equal_the_cpu_in_fp64(images, on_gpus, engine):
    train(*images, *TINY, "train.steps=6", "train.precision=fp64", "run.dir=cpu")
    assert "cuda" in on_gpus("train.precision=fp64", *f"distributed={engine}".split(), "run.dir=gpu")
    assert difference("gpu", "cpu") < 1e-9
    assert metrics("gpu", "val/knn_top1") == metrics("cpu", "val/knn_top1")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_deterministic_run_resumes_bit_for_bit(on_gpus, engine, precision):
    common = [f"distributed={engine}", f"train.precision={precision}", "train.deterministic=true"]
    on_gpus(*common, "run.dir=whole")
    on_gpus(*common, "run.dir=broken", "train.stop_at=3")
    on_gpus(*common, "run.dir=broken")
    assert difference("broken", "whole") == 0


STEPS = """
import sys, torch, torch.distributed as dist
from tests.support.objects import config_of, started_learner
dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
learner, steps = started_learner(config_of("views.blur_p=0.5", *sys.argv[1:]), 3, "cuda")
learner.step(*steps[0])
"""


def test_a_ddp_step_never_waits_for_the_gpu(on_gpus):
    python("-c", STEPS + "torch.cuda.set_sync_debug_mode('error')\nlearner.step(*steps[1])", "optim.clip_norm=1")


def test_offloaded_shards_return_to_the_cpu(on_gpus):
    check = """
def places(): return {weight.to_local().device.type for weight in learner.method.parameters()}
assert places() == {"cpu"}
with learner.engine.evaluation():
    assert learner.engine(steps[1][0])["projections"].is_cuda
assert places() == {"cpu"}
"""
    python("-c", STEPS + check, "distributed=fsdp", "distributed.cpu_offload=true")
