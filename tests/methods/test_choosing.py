"""`loss=NAME` as a user gives it."""

import math
from pathlib import Path

import pytest
import torch

from sslrun.methods.registry import METHODS
from tests.support.commands import SMALL, metrics, refused, train
from tests.support.images import write_image
from tests.support.methods import small, teacher_of
from tests.support.objects import config_of, started_learner

SHIPPED = [name for name in METHODS if name != "probe"]


@pytest.mark.parametrize("name", SHIPPED)
def test_the_defaults_take_a_step_on_the_demo(name):
    learner, [step] = started_learner(config_of(f"loss={name}", *teacher_of(name), "train.batch_size=8"), 1)
    result = learner.step(*step)
    assert math.isfinite(result.loss) and learner.is_finite()
    features = result.outputs["features"]
    assert features.shape == (8, learner.method.backbone.feature_dim) and not features.requires_grad
    with learner.engine.evaluation():  # The last validation batch may hold one image.
        assert learner.method.validation_loss(learner.engine(step[0][:1]), step[1]).isfinite()


@pytest.mark.parametrize("name", SHIPPED)
def test_mixed_precision_gives_nearly_the_same_loss_without_reading_the_device(name):
    losses = []
    for precision in ("fp32", "bf16"):
        learner, [step] = started_learner(config_of(*SMALL, *small(name), f"train.precision={precision}"), 1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            losses.append(learner.step(*step).loss)
        outermost = {e.name for e in profile.events() if not (e.cpu_parent and e.cpu_parent.name.startswith("aten::"))}
        assert not outermost & {"aten::item", "aten::is_nonzero", "aten::nonzero", "aten::masked_select"}
    torch.testing.assert_close(*losses, atol=0.02, rtol=0.05)


@pytest.mark.parametrize("name", ["mae", "dinov2", "ibot", "ijepa"])
def test_a_method_that_masks_patches_says_that_it_needs_a_vit(name):
    assert "needs one of sslrun's ViTs, and not model=resnet18" in refused(f"loss={name}", "model=resnet18")
    assert config_of(f"loss={name}").model.width == 128
    assert config_of("loss=dinov2", "model=vit_small").model.registers == 4


def test_views_that_a_method_would_ignore_are_refused():
    assert "loss=byol uses 2 of the 4 views" in refused("loss=byol", "views.local_count=2")
    assert "no submodule 'predicter'" in refused("loss=byol", "optim.constant_lr=[predicter]")
    assert "2 x 2 patches" in refused("loss=mae", "model.patch_size=14", "views.stages=[14,28]")


def test_a_queue_longer_than_the_data_is_reduced_and_the_run_resumes(images):
    common = [*images[:2], *SMALL, *small("moco_v2"), "loss.queue_length=1000", "train.steps=2", "run.dir=run"]
    assert "loss.queue_length=1000 is reduced to the 66 training images" in train(*common, "train.stop_at=1")
    train(*common)
    assert len(metrics("run", "train/loss")) == 2


def test_the_baseline_needs_labels():
    for number in range(12):
        write_image(Path(f"flat/{number}.png"))
    assert "needs labels" in refused("loss=supervised", "data=folder", "data.path=flat", *SMALL)
