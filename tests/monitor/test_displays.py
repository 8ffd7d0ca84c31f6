import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

from sslrun.data.loading.loader import Loader
from sslrun.monitor.profiler import gpu_shares
from sslrun.monitor.projector import Sample, neighbour_grid
from sslrun.runtime import comm
from tests.support.commands import TINY, metrics, train
from tests.support.faults import at_step


def test_the_grid_shows_scikit_learns_neighbours():
    features = torch.randn(50, 6, generator=torch.Generator().manual_seed(0))
    thumbnails = torch.arange(50, dtype=torch.uint8).view(50, 1, 1, 1).expand(50, 3, 1, 1)
    grid = neighbour_grid(Sample(np.arange(50), features, thumbnails, [], []))[0, 1::3].numpy()
    shown = np.stack([row[row != 255] for row in grid])
    expected = NearestNeighbors(n_neighbors=11, metric="cosine").fit(features).kneighbors(features[::7])[1]
    assert shown.tolist() == expected.tolist()


def delay_three_steps():
    """Make rank 0 wait for a batch in step 1, wait for rank 1 in step 3, and compute for longer in step 5."""
    augmented = Loader.augmented

    def late_batches(*arguments, **options):
        if comm.rank() == 0:
            time.sleep(0.5)
        yield from augmented(*arguments, **options)

    def compute():
        end = time.thread_time() + 0.5
        while time.thread_time() < end:
            pass

    Loader.augmented = late_batches
    at_step(2, lambda: time.sleep(1), rank=1)()
    at_step(4, compute, rank=0)()


def test_a_trace_holds_the_steps_asked_for_and_each_delay_counts_under_its_cause(images):
    options = ["train.steps=8", "train.profile=2", "distributed.nproc=2", "eval.every_steps=0", "run.dir=run"]
    output = train(*images[:2], *TINY, *options, before=delay_three_steps)
    (path,) = Path("run/profile").iterdir()
    names = {event.get("name", "") for event in json.loads(path.read_text())["traceEvents"]}
    assert {name for name in names if name.startswith("step ")} == {"step 6", "step 7"}
    assert "aten::convolution_backward" in names and "c10d::allreduce_" in names and path.name in output

    def seconds(share, step):
        return dict(metrics("run", f"speed/{share}"))[step] * 12 / dict(metrics("run", "speed/images_per_s"))[step]

    # These are lower bounds, because a delay lasts at least as long on a busy machine.
    assert seconds("data_wait", 1) > 0.45
    assert seconds("communication", 3) > 0.5
    assert seconds("compute", 5) > 0.45


def test_communication_that_computing_hides_does_not_count():
    kernels = [("gemm", 0, 4), ("conv", 1, 2), ("ncclDevKernel_AllReduce", 3, 7), ("adam", 8, 10)]
    assert gpu_shares(kernels) == pytest.approx(
        {"speed/gpu_compute": 0.6, "speed/gpu_communication": 0.3, "speed/gpu_idle": 0.1}
    )
