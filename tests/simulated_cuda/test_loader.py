"""Batches on their way to the simulated GPU."""

import gc
import time

import numpy as np
import pytest
import torch

from sslrun.data.bands.settle import settle_bands
from sslrun.data.config import DataConfig
from sslrun.data.loading.loader import Loader
from sslrun.data.loading.workers import in_workers
from sslrun.data.sampler import samples_at
from sslrun.data.sources.arrays import ArraySource
from sslrun.data.views.config import ViewsConfig
from sslrun.errors import UserError
from sslrun.runtime.precision import Precision
from tests.support import simulated_cuda
from tests.support.bands import HeldSource
from tests.support.simulated_cuda import counters, device, on_gpus

pytestmark = simulated_cuda.required

IMAGES = np.random.default_rng(0).integers(0, 256, (400, 16, 16, 3), np.uint8)


def loader_on(where, workers):
    source = ArraySource("noise", IMAGES, np.arange(400), [])
    return Loader(source, DataConfig(size=16), ViewsConfig(), Precision("fp32", where), workers)


def plan_of(boundaries):
    return [samples_at(part, 0, 0) for part in np.split(np.arange(400), boundaries)]


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_batches_of_any_size_arrive_whole_and_without_a_wait(workers):
    plan = plan_of([3, 4, 200, *range(205, 400, 30)])

    def load(where):
        batches = list(loader_on(where, workers).augmented(plan, range(len(plan)), replace=True))
        return [[*batch.views, batch.labels] for batch in batches]

    def load_with_slow_copies():
        pin_memory = torch.Tensor.pin_memory

        def pin_late(tensor):
            if tensor.dtype == torch.uint8:
                time.sleep(0.02)  # This gives the workers time to overwrite whatever they may.
            return pin_memory(tensor)

        torch.Tensor.pin_memory = pin_late
        return load(device()), dict(counters.waits_by_line())

    ((batches, waits),) = on_gpus(1, load_with_slow_copies)
    assert waits == {}
    torch.testing.assert_close(batches, load(torch.device("cpu")))


def test_one_batch_is_uploaded_ahead_as_bytes():
    def bytes_beside_the_first_view():
        loader = loader_on(device(), workers=0)
        before = torch.cuda.memory_allocated()
        batches = loader.centered(plan_of([100, 200, 300]), range(4))
        batch = next(batches)
        batches.close()  # This waits for the upload that has begun.
        return torch.cuda.max_memory_allocated() - before - batch.views[0].nbytes

    (extra_bytes,) = on_gpus(1, bytes_beside_the_first_view)
    assert extra_bytes == pytest.approx(2 * IMAGES[:100].nbytes, rel=0.05)


def test_an_error_in_the_batch_ahead_waits_for_its_turn():
    class Plan:
        def __getitem__(self, number):
            if number == 2:
                raise UserError("Unreadable.")
            return samples_at(np.arange(4), 0, 0)

    def load():
        batches = loader_on(device(), workers=0).centered(Plan(), range(4))
        sizes = [len(next(batches)), len(next(batches))]
        with pytest.raises(UserError, match="Unreadable"):
            next(batches)
        return sizes

    assert on_gpus(1, load) == [[4, 4]]


class CollectsGarbage(torch.utils.data.Dataset):
    def __getitem__(self, number):
        gc.collect()
        return gc.isenabled()


def test_a_worker_leaves_its_ranks_garbage_alone():
    def start_a_worker_beside_garbage():
        garbage = [torch.ones(3, device=device())]
        garbage.append(garbage)
        gc.collect()  # It is now in the oldest generation, where garbage stays for long.
        del garbage
        return list(in_workers(CollectsGarbage(), [0], workers=1)), gc.isenabled()

    assert on_gpus(1, start_a_worker_beside_garbage) == [([True], True)]


def test_views_of_many_bands_equal_the_cpus_without_a_wait():
    source = HeldSource(np.random.default_rng(0).integers(0, 4096, (12, 20, 20, 5), np.uint16))
    data = settle_bands(DataConfig(size=16), source, None, has_rgb_weights=False).data
    views = ViewsConfig(blur_p=[0.5], vertical_flip_p=0.5, quarter_turn_p=0.5)
    plan = [samples_at(part, 0, 0) for part in np.split(np.arange(12), 2)]

    def load(where):
        loader = Loader(source, data, views, Precision("fp32", where), workers=1)
        batches = [*loader.augmented(plan, range(2), replace=True), *loader.centered(plan, range(2))]
        return [batch.views for batch in batches]

    ((batches, waits),) = on_gpus(1, lambda: (load(device()), dict(counters.waits_by_line())))
    assert waits == {}
    torch.testing.assert_close(batches, load(torch.device("cpu")))
