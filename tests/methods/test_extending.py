"""docs/example, which sslrun knows only through Python's path and --config-dir."""

import sys

import numpy as np

from tests.support.commands import ROOT, SMALL, Command, difference, refused, train

EXAMPLE = ROOT / "docs" / "example"
CHOICE = ["loss=align_uniform", "model=patchnet", "model.width=8", "--config-dir", EXAMPLE / "configs"]


def findable():
    sys.path.append(str(EXAMPLE))


def test_a_users_method_and_backbone_train_resume_and_embed_on_any_engine(images):
    common = [*images, *SMALL, "train.steps=4", "train.precision=fp64", *CHOICE]
    assert "mylab.AlignUniform on mylab.PatchNet" in train("run.dir=one", *common, before=findable)
    train("run.dir=two", "distributed=fsdp", "distributed.nproc=2", "train.stop_at=2", *common, before=findable)
    train("run.dir=two", "distributed=sharded_ddp", "distributed.nproc=3", *common, before=findable)
    assert difference("one", "two") < 1e-9
    Command("embed", "run.dir=two", "out=features.npz", before=findable).wait()
    assert np.load("features.npz")["features"].shape[1] == 8


def test_a_class_that_cannot_be_found_is_refused_by_name():
    assert "No module named 'mylab'" in refused(*CHOICE)
    assert "no subclass of Method called PatchNet" in refused("loss.name=mylab.PatchNet", *CHOICE, before=findable)
    assert "loss.uniformity_weight=-1.0 is out of range" in refused(
        "loss.uniformity_weight=-1", *CHOICE, before=findable
    )
