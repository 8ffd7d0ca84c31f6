"""`train.micro_batch_size` bounds the memory of every method, and `check` predicts the peak."""

import dataclasses
import re

import numpy as np
import pytest
import torch

import sslrun.commands.check.ranks
from sslrun.data.loading.loader import Loader
from sslrun.data.splits import open_splits
from sslrun.diagnostics.validation import batch_losses
from sslrun.evaluation.batches import FixedBatches
from sslrun.evaluation.features import Encoder
from sslrun.methods.parts import blocks, contrastive
from sslrun.methods.registry import METHODS
from sslrun.training.learner import Learner
from tests.support import simulated_cuda
from tests.support.commands import SMALL, Command
from tests.support.methods import small
from tests.support.objects import config_of, started_learner

SHIPPED = [name for name in METHODS if name != "probe"]
WIDE = {"prototypes": 16384, "directions": 2048, "queue_length": 16384}
MICRO_BATCH = 8
SIZES = (16, 32)


def with_wide_layers(method):
    keys = [field.name for field in dataclasses.fields(METHODS[method].Config) if field.name in WIDE]
    depth = ["loss.decoder_depth=1"] * (method == "mae")
    sizes = ["data.size=64", "model.patch_size=16", "model.depth=1", f"train.micro_batch_size={MICRO_BATCH}"]
    return [*small(method, vit=True), *(f"loss.{key}={WIDE[key]}" for key in keys), *depth, *sizes]


def peak_of(function):
    """Return the most bytes that `function` holds on top of those that are allocated before it."""
    before = simulated_cuda.counters.allocated_bytes
    simulated_cuda.counters.reset_peak()
    function()
    return simulated_cuda.counters.peak_bytes - before


def growth_for_an_image(config):
    """Return the bytes that one more image adds to a step's peak, besides its views, and to a validation batch's."""
    learner, [(batch, progress)] = started_learner(config, 1, simulated_cuda.device())
    learner.step(batch[: SIZES[0]], progress)
    loader = Loader(open_splits(config.data).train, config.data, config.views, learner.engine.precision, 0)
    encoder = Encoder(learner.engine, config.train.micro_batch_size)

    def step(size):
        learner.engine.zero_grad()
        return peak_of(lambda: learner.step(batch[:size], progress))

    def validation(size):
        plan = FixedBatches(np.arange(size), size, config.seed)
        with learner.engine.evaluation():
            return peak_of(lambda: list(batch_losses(learner.method, encoder, loader, plan, progress, lambda: None)))

    return [(peak(SIZES[1]) - peak(SIZES[0])) / (SIZES[1] - SIZES[0]) for peak in (step, validation)]


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=[pytest.mark.slow] * (name != "dinov2")) for name in SHIPPED]
)
def test_an_image_beyond_the_micro_batch_adds_only_its_embeddings(method, monkeypatch):
    """One view takes 48 KiB here, and one row of scores or angles 64 KiB."""
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 2**18)
    monkeypatch.setattr(contrastive, "BLOCK_ELEMENTS", 2**18)
    config = config_of(*with_wide_layers(method), f"train.batch_size={SIZES[1]}", "train.precision=fp32")
    [(step, validation)] = simulated_cuda.on_gpus(1, growth_for_an_image, config)
    # The centres of DINO and iBOT are updated from the teacher's scores, which exist twice while they are joined.
    scores = 2 * config.views.global_count * WIDE["prototypes"] * 4 * (method in ("dino", "ibot"))
    assert step < 24 * 2**10 + scores
    assert validation < 24 * 2**10


@pytest.mark.parametrize("method", ["dinov2", "dino", "swav", "lejepa", "mae"])
def test_the_validation_loss_is_that_of_whole_batches(method, monkeypatch):
    config = config_of(*SMALL, *small(method), "train.precision=fp64")
    learner, [(_, progress)] = started_learner(config, 1)
    loader = Loader(open_splits(config.data).train, config.data, config.views, learner.engine.precision, 0)
    plan = FixedBatches(np.arange(12), 8, config.seed)
    with learner.engine.evaluation():
        batches = loader.augmented(plan, range(2), replace=False)
        expected = [learner.method.loss(learner.engine(batch), progress) * len(batch) for batch in batches]
        monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 100)
        losses = list(batch_losses(learner.method, Encoder(learner.engine, 3), loader, plan, progress, lambda: None))
    assert [(number, count) for number, _, count in losses] == [(0, 8), (1, 4)]
    torch.testing.assert_close([total for _, total, _ in losses], expected, atol=1e-10, rtol=0)


def test_the_alarm_gets_the_scores_of_dinov2s_teacher():
    config = config_of(*SMALL, *small("dinov2"), "loss.prototypes=2100", "train.precision=fp64")
    learner, [(batch, _)] = started_learner(config, 1)
    outputs = learner.method(batch)
    scores = learner.method.teacher["head"](outputs["features"])
    torch.testing.assert_close(outputs[learner.method.embedding], scores[:, :2048])


def checked(*overrides):
    """Return the report of `check` on a simulated GPU, and the bytes that it predicts."""
    output = Command("check", *overrides, "check.seconds=0", "out=null", before=simulated_cuda.installer()).wait()
    text = " ".join(output.split())
    return text, int(re.search(r" ddp: (\d+) MiB", text)[1]) * 2**20


# In each of these, validation needs far more memory than a step.
VALIDATION_HEAVY = {
    "dino": ["eval.batch_size=2000", "eval.bank_size=4000"],  # The similarities with kNN's bank.
    "dinov2": ["loss.prototypes=1024", "eval.batch_size=1000"],  # A large block of scores.
    "simclr": ["eval.batch_size=1000"],  # The similarities of a large batch.
}


@pytest.mark.slow
@pytest.mark.parametrize("method", VALIDATION_HEAVY)
def test_check_predicts_a_peak_that_validation_sets(method, monkeypatch):
    common = [*small(method, vit=True), "model.depth=1", "model.patch_size=16", "data.size=32", "views.local_size=16"]
    common += ["train.batch_size=128", "train.micro_batch_size=64", "train.steps=2", "eval.bank_size=64"]
    common += ["data.workers=0", "monitor.images=64", "monitor.projector=false", *VALIDATION_HEAVY[method]]

    [report] = simulated_cuda.run("train", *common, "run.dir=run")
    monkeypatch.setattr(sslrun.commands.check.ranks, "memory_capacity", lambda *_: int(1.1 * report.peak_bytes))
    text, predicted = checked(*common)
    assert predicted == pytest.approx(report.peak_bytes, rel=0.25)
    assert "Memory is tight. Validation needs more than a step." in text
    _, without_validation = checked(*common, "eval.every_steps=0")
    assert without_validation < 0.75 * report.peak_bytes


@pytest.mark.slow
def test_check_leaves_out_a_workspace_that_only_the_first_step_tries(monkeypatch):
    step = Learner.step

    def searching_step(learner, batch, progress):
        if progress.step == 0:
            torch.empty(2**28, dtype=torch.uint8, device=simulated_cuda.device())
        return step(learner, batch, progress)

    monkeypatch.setattr(Learner, "step", searching_step)
    _, predicted = checked(*SMALL, *small("simclr", vit=True), "data.workers=0", "eval.every_steps=0")
    assert 0 < predicted < 2**26
