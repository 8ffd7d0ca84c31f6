"""`sslrun train` on simulated GPUs. A device mix-up fails the command, and a wait in a quiet step fails the test."""

import json
import math
from pathlib import Path

import pytest

from sslrun.methods.registry import METHODS
from tests.support import simulated_cuda
from tests.support.commands import CONFIG_DIR, SMALL, TINY, difference, metrics, train
from tests.support.methods import small
from tests.support.ranks import ENGINES

pytestmark = simulated_cuda.required

STEPS = 6
SCHEDULE = [f"train.steps={STEPS}", "train.log_every=100", "monitor.alarm_every=2", "eval.every_steps=100"]
"""Steps 2 to 5 neither log, validate nor save. The alarm checks two of them, and an epoch ends with the last."""
SHORT_VALIDATION = ["eval.bank_size=8", "monitor.images=8", "eval.batch_size=12"]
TOLERANCE = 1e-9
TWO_RANK_SAMPLE = ("simclr", "moco_v2", "dinov2")
"""These cover gathered features, a queue and a teacher. `make test-full` runs the other methods too."""

slow = pytest.mark.slow


def train_without_waits(*overrides, gpus=1):
    """Train, and require that only the start and the steps that log wait for the GPU."""
    reports = simulated_cuda.run("train", *overrides, *CONFIG_DIR, gpus=gpus)
    assert len(reports) == gpus
    for report in reports:
        assert set(report.steps) - {1, STEPS} and report.operators.total() > 0
        # The last step of an invocation saves, even if it does not log.
        may_wait = {0, 1, report.steps[-1]}
        assert [wait for wait in report.waits if wait.step not in may_wait] == []


def assert_same_run(folder, reference):
    assert difference(folder, reference) < TOLERANCE
    for key in ("train/loss", "train/grad_norm", "val/loss", "val/knn_top1"):
        assert metrics(folder, key)
        assert dict(metrics(folder, key)) == pytest.approx(dict(metrics(reference, key)), abs=TOLERANCE, rel=0)


def assert_finite_losses(folder):
    losses = metrics(folder, "train/loss") + metrics(folder, "val/loss")
    assert len(losses) == 4 and all(math.isfinite(loss) for _, loss in losses)


@pytest.fixture
def common(images):
    return [*images, *SMALL, *SCHEDULE, *SHORT_VALIDATION, "data.workers=0"]


@slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_in_bf16(common, method):
    train_without_waits(*common, *small(method), "train.precision=bf16", "optim.clip_norm=1", "run.dir=gpu")
    assert_finite_losses("gpu")


@pytest.mark.parametrize(
    "method",
    [pytest.param(name, marks=slow if name in TWO_RANK_SAMPLE else pytest.mark.full) for name in METHODS],
)
def test_every_method_on_two_ranks_with_micro_batches_equals_the_cpu(common, method):
    engine = ENGINES[list(METHODS).index(method) % len(ENGINES)]
    overrides = [*common, *small(method), f"distributed={engine}", "distributed.nproc=2"]
    overrides += ["train.micro_batch_size=3", "train.precision=fp64"]
    train(*overrides, "run.dir=cpu", *CONFIG_DIR)
    train_without_waits(*overrides, "run.dir=gpu", gpus=2)
    assert_same_run("gpu", "cpu")


@pytest.mark.parametrize(
    "options",
    [
        "distributed=ddp data.workers=1",
        pytest.param("distributed=sharded_ddp train.activation_checkpointing=true", marks=slow),
        pytest.param("distributed=fsdp", marks=slow),
    ],
)
def test_each_engine_on_two_ranks_equals_one_cpu_process(common, options):
    overrides = [*common, *small("simclr"), "train.precision=fp64", "views.blur_p=0.5"]
    train(*overrides, "run.dir=cpu")
    train_without_waits(*overrides, *options.split(), "run.dir=gpu", gpus=2)
    assert_same_run("gpu", "cpu")
    rows = map(json.loads, Path("gpu/metrics.jsonl").read_text().splitlines())
    assert {2, 4} <= {row["step"] for row in rows if "health/alarm" in row}


@slow
def test_offloaded_shards_equal_one_cpu_process(common):
    """Its optimizer runs on the host, so every step waits for the gradients."""
    overrides = [*common, *small("simclr"), "train.precision=fp64"]
    train(*overrides, "run.dir=cpu")
    simulated_cuda.run("train", *overrides, "distributed=fsdp", "distributed.cpu_offload=true", "run.dir=gpu", gpus=2)
    assert_same_run("gpu", "cpu")


@pytest.mark.parametrize(
    ("precision", "engine", "gpus"),
    [
        ("fp16", "ddp", 1),
        pytest.param("fp32", "ddp", 1, marks=slow),
        pytest.param("fp16", "sharded_ddp", 2, marks=slow),
        pytest.param("auto", "fsdp", 2, marks=slow),
    ],
)
def test_each_precision_resumes_bit_for_bit(common, precision, engine, gpus):
    overrides = [*TINY, *common, f"train.precision={precision}", f"distributed={engine}"]
    train_without_waits(*overrides, "run.dir=whole", gpus=gpus)
    train_without_waits(*overrides, "run.dir=broken", "train.stop_at=3", gpus=gpus)
    train_without_waits(*overrides, "run.dir=broken", gpus=gpus)
    assert_finite_losses("whole")
    assert difference("broken", "whole") == 0


@slow
def test_a_run_moves_between_the_gpu_and_the_cpu(common):
    overrides = [*TINY, *common, "train.precision=fp64", "train.micro_batch_size=4"]
    train(*overrides, "run.dir=cpu")
    train_without_waits(*overrides, "run.dir=moved", "train.stop_at=3")
    train(*overrides, "run.dir=moved", "train.stop_at=4")
    train_without_waits(*overrides, "run.dir=moved")
    assert_same_run("moved", "cpu")


@slow
@pytest.mark.parametrize("gpus", [1, 2])
def test_the_peak_without_values_is_the_peak_with_them(common, gpus):
    overrides = ["train", *TINY, *common, "model.width=16", "train.steps=2", "train.precision=fp32"]
    with_values = simulated_cuda.run(*overrides, "run.dir=values", gpus=gpus)[0]
    without = simulated_cuda.run(*overrides, "run.dir=shapes", gpus=gpus, meta=True)[0]
    assert without.peak_bytes == pytest.approx(with_values.peak_bytes, rel=0.05)
