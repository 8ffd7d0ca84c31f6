"""Whatever judges a run against its start, on simulated GPUs."""

import pytest

from tests.simulated_cuda.test_training import SCHEDULE, train_without_waits
from tests.support import simulated_cuda
from tests.support.commands import metrics, train
from tests.support.ruin import RUINOUS, judgements, write_ruinable, write_ruinable_scenes

pytestmark = simulated_cuda.required


@pytest.mark.parametrize(
    ("data", "gpus"),
    [
        pytest.param("labelled", 1, marks=pytest.mark.slow),
        pytest.param("masks", 2, marks=pytest.mark.slow),
        pytest.param("validated", 2, marks=pytest.mark.full),
    ],
)
def test_a_ruined_run_is_judged_as_on_the_cpu_and_no_quiet_step_waits(tmp_path, data, gpus):
    if data == "masks":
        start = write_ruinable_scenes(tmp_path)
    else:
        start = getattr(write_ruinable(tmp_path), data)
    overrides = [*start, RUINOUS, *SCHEDULE, "monitor.worse=stop"]
    train(*overrides, "run.dir=cpu")
    train_without_waits(*overrides, "distributed=fsdp", "run.dir=gpu", gpus=gpus)
    assert judgements("gpu") == judgements("cpu") and metrics("gpu", "verdict/outcome") == [(6, -1)]
