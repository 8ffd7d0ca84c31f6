"""`before_epoch`, and the methods that keep state for each image."""

import dataclasses
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from sslrun.data.loading.loader import Loader
from sslrun.data.sampler import StepSampler
from sslrun.data.splits import open_splits
from sslrun.diagnostics.validation import batch_losses
from sslrun.evaluation.batches import FixedBatches
from sslrun.evaluation.features import Encoder
from sslrun.methods.parts.memory_bank import MemoryBank
from sslrun.run_folder import RunFolder
from sslrun.training.epochs import begin_epoch
from tests.support.commands import SMALL, difference, metrics, refused, saved_state, status_of, train
from tests.support.images import write_classes
from tests.support.methods import full, small
from tests.support.objects import assert_same, config_of, started_learner, state_copy

WITH_A_BANK = ["npid", "pirl", "deepcluster_v2"]


def started(images, method, *overrides):
    config = config_of(*images, *SMALL, *small(method), "train.precision=fp64", *overrides)
    learner, [(_, progress)] = started_learner(config, 1)
    loader = Loader(open_splits(config.data).train, config.data, config.views, learner.engine.precision, 0)
    return config, learner, loader, progress


def test_the_whole_set_comes_shuffled_in_full_batches_of_the_current_stage_and_leaves_no_trace(images):
    config, learner, loader, progress = started(images, "npid", "views.stages=[8,12]", "train.micro_batch_size=4")
    before, seen, shapes = state_copy(learner), [], set()
    learner.method.before_epoch = lambda encode_set, _: seen.extend(outputs["indices"] for outputs in encode_set())
    learner.method.backbone.register_forward_pre_hook(lambda _, inputs: shapes.add(inputs[0].shape))
    late = dataclasses.replace(progress, step=5, total_steps=10)
    begin_epoch(learner, loader, StepSampler(66, 12, 0), config.train, late, lambda: None)
    indices = torch.stack(seen).flatten().tolist()
    assert len(indices) == 72 and sorted(indices[:66]) == list(range(66)) != indices[:66]
    assert shapes == {(4, 3, 12, 12)}
    assert_same(state_copy(learner), before)


@pytest.mark.parametrize("method", WITH_A_BANK)
def test_the_first_epoch_begins_with_every_row_encoded(images, method):
    config, learner, loader, progress = started(images, method)
    random_rows = learner.method.bank.storage.clone()
    begin_epoch(learner, loader, StepSampler(66, 12, 0), config.train, progress, lambda: None)
    assert len(random_rows) == 66 and (learner.method.bank.storage != random_rows).any(dim=1).all()


@pytest.mark.parametrize("method", WITH_A_BANK)
def test_validation_neither_reads_nor_writes_what_is_kept_for_the_training_images(images, method):
    config, learner, loader, progress = started(images, method)
    plan = FixedBatches(np.arange(12), 8, config.seed)

    def losses(pass_size):
        before = state_copy(learner)
        with learner.engine.evaluation():
            batches = batch_losses(learner.method, Encoder(learner.engine, pass_size), loader, plan, progress, list)
            totals = torch.stack([total for _, total, _ in batches])
        assert_same(state_copy(learner), before)
        return totals

    expected = losses(8)
    learner.method.bank.storage.random_()
    if method == "deepcluster_v2":
        learner.method.assignments.random_(11)
    assert (expected > 0).all()
    torch.testing.assert_close(losses(3), expected, atol=1e-10, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["deepcluster_v2", full("npid"), full("pirl")])
def test_a_run_that_stops_at_an_epochs_end_continues_bit_for_bit(images, method):
    common = [*images, *SMALL, *small(method), "train.steps=7"]
    train("run.dir=whole", *common)
    train("run.dir=broken", "train.stop_at=5", *common)
    at_the_end = saved_state("broken")
    train("run.dir=broken", *common)
    assert difference("broken", "whole") == 0 and metrics("broken", "train/loss") == metrics("whole", "train/loss")
    if method == "deepcluster_v2":
        assert not torch.equal(saved_state("whole")["model/centroids"], at_the_end["model/centroids"])


@pytest.mark.slow
def test_a_run_with_a_bank_is_not_told_to_accept_another_number_of_images(images):
    common = [*images, "run.dir=run", *SMALL, *small("npid"), "train.steps=2"]
    train(*common, "train.stop_at=1")
    message = refused(*common, "data.fraction=0.5")
    assert "(66 before, " in message and "a row for each image" in message and "accept_changes" not in message


def signal_during_the_first_write():
    write = MemoryBank.write

    def signalling_write(*arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        write(*arguments)

    MemoryBank.write = signalling_write


@pytest.mark.full
def test_a_signal_stops_the_encoding_and_the_run_begins_again(images):
    common = [*images, *SMALL, *small("deepcluster_v2"), "train.steps=2"]
    train("run.dir=whole", *common)
    train("run.dir=broken", *common, before=signal_during_the_first_write)
    assert status_of("broken") == {"state": "stopped", "step": 0, "reason": "SIGTERM"}
    train("run.dir=broken", *common)
    assert difference("broken", "whole") == 0


@pytest.mark.full
@pytest.mark.parametrize("method", WITH_A_BANK)
def test_images_that_replace_unreadable_ones_do_not_depend_on_the_ranks(method):
    """A batch holds all twelve images, so each replacement repeats an index."""
    write_classes(Path("images"), 12, seed=0)
    for path in sorted(Path("images").glob("*/*"))[::5]:
        path.write_bytes(path.read_bytes()[:60])
    common = ["data=folder", "data.path=images", "data.max_bad_fraction=0.5", *SMALL, *small(method)]
    common += ["train.steps=3", "train.precision=fp64"]
    train("run.dir=one", *common)
    train("run.dir=three", "distributed.nproc=3", *common)
    assert difference("one", "three") < 1e-9
    assert RunFolder("one").skipped.read_text().count(".png") == 3
