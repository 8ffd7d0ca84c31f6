"""Teachers for a student with 13 bands."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch

import sslrun
from sslrun.commands.train.assembly import assemble
from sslrun.commands.train.plan import make_plan
from sslrun.data.sampler import StepSampler
from tests.support.bands import write_tile_splits
from tests.support.commands import SMALL, refused, train
from tests.support.methods import small
from tests.support.objects import config_of, precision_of
from tests.support.teachers import TEACHER_MEAN, TEACHER_STD, teacher_backbone

WHOLE_IMAGES = ["views.global_scale=[1,1]", "views.ratio=[1,1]", "views.flip_p=0", "data.size=24"]
STUDENT = [*SMALL, *WHOLE_IMAGES, "train.precision=fp64", "data.workers=0", "teacher.cache_dir=cache"]


def targets(*overrides):
    """The run's settled keys of `data`, a batch's files, and what the teacher makes of that batch."""
    plan = make_plan(config_of(*overrides), 1)
    assembly = assemble(plan, precision_of(plan.config), cores=1)
    loader = assembly.loaders[0]
    [batch] = loader.augmented(StepSampler(len(loader.source), 12, 0), [0], replace=True)
    assert batch.views[0].shape[1] == 13
    files = [loader.source.name(index) for index in batch.indices]
    return plan.config.data, files, assembly.learner.method.teacher(batch).features


@pytest.mark.parametrize("views", [0, 1])
def test_an_rgb_teacher_sees_the_rgb_bands(views):
    common = [*write_tile_splits("tiles", side=24), *small("distill"), *STUDENT, f"teacher.cache_views={views}"]
    data, files, features = targets(*common, "data.rgb_bands=[3,2,1]")
    values = np.stack([tifffile.imread(file) for file in files])
    rgb = ((values - data.low) / np.subtract(data.high, data.low))[..., [3, 2, 1]]
    images = torch.tensor((rgb - TEACHER_MEAN) / TEACHER_STD).permute(0, 3, 1, 2)
    torch.testing.assert_close(features, teacher_backbone().double()(images), atol=1e-5, rtol=0)


def test_an_rgb_teacher_needs_to_be_told_its_bands():
    assert "data.rgb_bands=[3,2,1]" in refused(*write_tile_splits("tiles"), *SMALL, *small("distill"))


def test_a_teacher_of_some_bands_keeps_the_scale_of_its_own_run(images):
    tiles = write_tile_splits("tiles", side=24)
    own_scale = ["data.channels=[7,9]", "data.low=0", "data.high=[5000,30]", "eval.every_steps=0"]
    train(*tiles, *SMALL, *small("simclr"), *own_scale, "data.size=24", "train.steps=2", "run.dir=teacher")
    student = ["loss=distill", "model.width=4", "teacher.weights=teacher", *STUDENT]
    _, files, features = targets(*tiles, *student)
    backbone, preprocess = sslrun.load("teacher")
    expected = backbone(torch.stack([preprocess(file) for file in files]))
    torch.testing.assert_close(features.float(), expected, atol=1e-5, rtol=0)
    assert "The teacher takes the bands [7, 9]" in refused(*images, *student)


def test_arrays_that_differ_only_below_8_bits_have_other_caches():
    arrays = list(np.random.default_rng(0).integers(0, 200, (12, 24, 24), np.uint16) * 257)
    common = [*small("distill"), *STUDENT, "teacher.cache_views=1", "data.low=0", "data.high=60000", "train.steps=1"]
    for offset in (0, 1):
        sslrun.train(
            *common, "eval.every_steps=0", f"run.dir=run{offset}", dataset=[array + offset for array in arrays]
        )
    assert len(list(Path("cache").glob("*/*-0"))) == 2 and len(list(Path("cache").iterdir())) == 1
