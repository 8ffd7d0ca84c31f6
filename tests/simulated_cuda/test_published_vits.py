"""Rotary positions and a resized position embedding stay on the GPU, and never wait for it."""

import pytest

from tests.simulated_cuda.test_training import SCHEDULE, SHORT_VALIDATION, assert_finite_losses, train_without_waits
from tests.support import simulated_cuda
from tests.support.commands import SMALL
from tests.support.methods import full, small

pytestmark = [simulated_cuda.required, pytest.mark.slow]

DINOV3 = "model.rope_base=100 model.rope_rescale=2 model.swiglu=true model.qkv_bias=query_value model.heads=2"


@pytest.mark.parametrize(
    ("method", "keys"),
    [
        ("dinov2", DINOV3),
        full("mae", DINOV3),
        full("dinov2", "model.position_grid=7 model.position_antialias=false model.pooling=mean"),
    ],
)
def test_training_in_bf16(images, method, keys):
    common = [*images, *SMALL, *SCHEDULE, *SHORT_VALIDATION, "data.workers=0", *small(method)]
    train_without_waits(*common, *keys.split(), "train.precision=bf16", "run.dir=gpu")
    assert_finite_losses("gpu")
