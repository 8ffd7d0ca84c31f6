"""Two jobs that start in one folder, of which the second gets the lock when the first has saved."""

import shutil

import pytest

from sslrun.commands.train import plan
from sslrun.run_folder import RunFolder
from tests.support.commands import TINY, Command, refused, train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [("seed=0", 0, "has already finished"), ("seed=1", 2, "seed"), ("data.fraction=0.5", 2, "not the same")],
)
def test_the_second_takes_over_only_its_own_training(images, change, status, words):
    keys = [*images[:2], *TINY, "train.steps=1", "run.dir=run"]
    train(*keys)

    def plan_as_before_the_first_has_saved():
        plan.newest_manifest = lambda folder: None
        plan._require_no_lost_run = lambda folder: None

    assert words in Command("train", *keys, change, before=plan_as_before_the_first_has_saved).wait(status)


@pytest.mark.parametrize(
    ("other", "words"),
    [("changed", "seed: 1 before, 0 now"), pytest.param("lost", "checkpoints are gone", marks=pytest.mark.full)],
)
def test_what_happens_between_the_plan_and_the_lock_is_noticed(images, other, words):
    keys = [*images[:2], *TINY, "train.steps=3", "train.precision=fp32", "eval.every_steps=0"]
    train(*keys, "train.stop_at=1", "run.dir=run")
    if other == "changed":
        shutil.copytree("run", "changed")
        train(*keys, "train.stop_at=2", "seed=1", "run.accept_changes=true", "run.dir=changed")

    def change_the_run_once_it_is_locked():
        def tidy(folder):
            shutil.rmtree("run/checkpoints")
            if other == "changed":
                shutil.copytree("changed/checkpoints", "run/checkpoints")

        RunFolder.tidy = tidy

    assert words in refused(*keys, "run.dir=run", before=change_the_run_once_it_is_locked)
